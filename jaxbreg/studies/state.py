"""What a user's function may keep from one call to the next. Threads would race for that."""

import contextlib
import hashlib
import inspect
import pickle
import random
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

TRIES = 3  # Another thread, such as one of Dask's, may draw a random number during a call.

_JITTED = type(jax.jit(lambda: None))
_INSTALLED = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
_LIBRARIES = *map(Path, _INSTALLED), Path(__file__).parents[1]


def random_state() -> bytes:
    """The state of NumPy's and Python's global random numbers."""
    return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002


def without_random_numbers(call: Callable[[], T]) -> T | None:
    """The result of `call`, or None if it moves the global generators on."""
    for _ in range(TRIES):
        before, result = random_state(), call()
        if random_state() == before:
            return result
    return None


@contextlib.contextmanager
def spare_random_numbers() -> Iterator[None]:
    """Seed the global generators afresh, and restore them afterwards.

    Any use of them then changes their state, even one that seeds them and so always ends alike.
    """
    numpy_state, python_state = pickle.loads(random_state())
    np.random.seed()  # noqa: NPY002
    random.seed()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def own_state(functions: object) -> bytes | None:
    """A digest of all that the user's code among these can reach, or None if some is opaque."""
    digest = hashlib.sha256()
    try:
        _StateReader(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL).dump(functions)
    except Exception:  # An open file or a lock cannot be read, and an object may raise anything.
        return None
    return digest.digest()


class _StateReader(pickle.Pickler):
    """It writes the variables of a function, class or module, where `pickle` writes the name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _JITTED):
            return int, (id(value),), inspect.unwrap(value)
        # These reductions call `int`, which must keep its plain form.
        if value is int or not isinstance(value, FunctionType | type | ModuleType):
            return NotImplemented
        return int, (id(value),), _variables(value)


def _variables(code: FunctionType | type | ModuleType) -> object:
    """A library's own variables are left out, but its function may close over the user's."""
    if isinstance(code, FunctionType):
        cells = [cell.cell_contents for cell in code.__closure__ or ()]
        if _is_library(code.__globals__):
            return [cell for cell in cells if callable(cell)]
        named = [code.__globals__.get(name) for name in _names(code.__code__)]
        return cells, named, code.__defaults__, code.__kwdefaults__, vars(code)
    module = sys.modules.get(code.__module__) if isinstance(code, type) else code
    if module is not None and _is_library(vars(module)):
        return None
    # A static or class method keeps its function in `__func__`.
    members = {name: getattr(item, "__func__", item) for name, item in vars(code).items()}
    return getattr(code, "__bases__", ()), [
        item
        for name, item in members.items()
        if inspect.isfunction(item)
        or not (name.startswith(("__", "_abc_")) or hasattr(type(item), "__get__"))
    ]


def _is_library(variables: dict[str, Any]) -> bool:
    """Whether these are the globals of an installed module, or of one that is built in."""
    if (path := variables.get("__file__")) is None:
        return variables.get("__name__") != "__main__" and variables.get("__spec__") is not None
    return any(map(Path(path).is_relative_to, _LIBRARIES))


def _names(code: CodeType) -> Iterator[str]:
    """Every global that the code may use, also in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
