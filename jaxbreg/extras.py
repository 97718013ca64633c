"""Packages that only some features need."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """Its message has the command that installs the package."""


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.split(".")[0]
        raise MissingExtraError(f"{purpose} needs {package}. Run: pip install {package}") from None
