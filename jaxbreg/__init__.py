"""Density differences, density ratios and distances between samples, by Bregman scores in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxbreg._api import *  # noqa: F403
else:
    # The names load on first use, so that `jaxbreg --help` does not wait for JAX.

    def __getattr__(name: str) -> Any:
        api = importlib.import_module("jaxbreg._api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'jaxbreg' has no attribute {name!r}")
        return globals().setdefault(name, getattr(api, name))

    def __dir__() -> list[str]:
        return __getattr__("__all__")
