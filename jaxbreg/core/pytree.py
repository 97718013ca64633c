"""Pytree helpers, and the base class that makes scores and models into pytrees."""

import contextlib
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def select(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def stack(trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree: Any) -> list[Any]:
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda leaf, index=index: leaf[index], tree) for index in range(count)]


@jax.tree_util.register_static
class Frozen:
    """A leaf that JAX passes over. It can still be called, so a fitted module can be too."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = _key(value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.value(*arguments, **options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Frozen({self.value!r})"


def _key(value: Any) -> Any:
    """Something hashable that is equal for equal values. Other objects go by their identity."""
    if isinstance(value, list | tuple):
        return type(value), *map(_key, value)
    if isinstance(value, dict):
        return dict, *map(_key, value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if type(value).__hash__ is None or isinstance(value, Array):
        return id(value)
    return type(value), value


class Node:
    """A class whose instances can cross `jit`, and are equal if their attributes are.

    Unless a decorator has registered the class, attributes that hold JAX arrays or other nodes
    are its children, and the rest are static.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Not when the class is defined, because a decorator comes after that.
        _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _key(vars(self)) == _key(vars(other))

    def __hash__(self) -> int:
        return hash((type(self), _key(vars(self))))

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in vars(self).items() if isinstance(v, int | float | str))
        return f"{type(self).__name__}({', '.join(shown)})"


_CHILDREN = "_children"  # their names, kept because JAX may replace their values with placeholders


@functools.cache
def _register(cls: type) -> None:
    with contextlib.suppress(ValueError):  # it is registered already
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))


def _flatten(node: Node) -> tuple[list[Any], Any]:
    def is_child(value: Any) -> bool:
        leaves = jax.tree.leaves(value, lambda leaf: isinstance(leaf, Node))
        return bool(leaves) and all(isinstance(leaf, Array | Node) for leaf in leaves)

    rest = dict(vars(node))
    names = rest.pop(_CHILDREN, None) or tuple(k for k, v in rest.items() if is_child(v))
    return [rest.pop(name) for name in names], (names, Frozen(rest))


def _unflatten(cls: type, static: Any, children: Any) -> Any:
    node: Any = object.__new__(cls)
    names, rest = static
    vars(node).update(rest.value, **dict(zip(names, children, strict=True)))
    if names:
        vars(node)[_CHILDREN] = names
    return node
