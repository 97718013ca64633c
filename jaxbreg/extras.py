"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """The module, or an error with the command that installs its package."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.split(".")[0]
        message = f"{purpose} needs {package}. Run: pip install {package}"
        raise ModuleNotFoundError(message) from None
