"""Pytrees that hold more than parameters, as neural network modules do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_static
class Frozen:
    """A leaf that JAX passes over. It can still be called, so a fitted module can be too."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = id(value) if type(value).__hash__ is None or hasattr(value, "dtype") else value

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.value(*arguments, **options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Frozen({self.value!r})"


def freeze(tree: Any) -> Any:
    """Hide the leaves that are not parameters: functions, flags, keys, and a module's integers."""

    def is_parameter(path: Any, leaf: Any) -> bool:
        if not isinstance(leaf, int | float | np.number | np.ndarray | jax.Array):
            return False
        dtype = getattr(leaf, "dtype", np.dtype(type(leaf)))
        plain = all(
            isinstance(key, jax.tree_util.DictKey | jax.tree_util.SequenceKey) for key in path
        )
        return jnp.issubdtype(dtype, jnp.floating) or (plain and jnp.issubdtype(dtype, jnp.integer))

    return jax.tree.map_with_path(
        lambda at, leaf: leaf if is_parameter(at, leaf) else Frozen(leaf), tree
    )


def thaw(tree: Any) -> Any:
    def is_frozen(node: Any) -> bool:
        return isinstance(node, Frozen)

    return jax.tree.map(
        lambda leaf: leaf.value if is_frozen(leaf) else leaf, tree, is_leaf=is_frozen
    )
