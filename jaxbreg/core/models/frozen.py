"""Pytrees that hold more than parameters, as neural network modules do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath, SequenceKey

from jaxbreg.core.numerics.pytree import Frozen, PyTree


def is_frozen(node: object) -> bool:
    return isinstance(node, Frozen)


def freeze(tree: PyTree) -> PyTree:
    """The tree with all but its parameters hidden from JAX.

    In a dict or a list every number is a parameter. In a module only the float arrays are.
    """
    has_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))

    def is_parameter(path: KeyPath, leaf: object) -> bool:
        if not isinstance(leaf, int | float | np.number | np.ndarray | jax.Array):
            return False
        dtype = getattr(leaf, "dtype", np.dtype(type(leaf)))
        if all(isinstance(key, DictKey | SequenceKey) for key in path):
            return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        return jnp.issubdtype(dtype, jnp.floating) and not (has_arrays and type(leaf) is float)

    return jax.tree.map_with_path(
        lambda path, leaf: leaf if is_parameter(path, leaf) else Frozen(leaf),
        tree,
        is_leaf=_is_state,
    )


def _is_state(node: object) -> bool:
    """Whether it is a Flax variable other than a `Param`, such as a running mean."""
    kinds = {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith("flax")}
    return "Variable" in kinds and "Param" not in kinds


def thaw(theta: PyTree) -> PyTree:
    """A fitted θ as the module that it came from, with all that was not trained put back.

    >>> model = jb.RatioModel(lambda t, x: t["f"](t["a"]) * (x - 0.5), {"a": 0.0, "f": jax.lax.neg})
    >>> jb.thaw(jb.fit(jb.Logistic(), model, x, y).theta)["f"] is jax.lax.neg
    True
    """
    return jax.tree.map(
        lambda leaf: leaf.value if is_frozen(leaf) else leaf, theta, is_leaf=is_frozen
    )


def call_thawed(fn: Callable[..., PyTree], theta: PyTree, *arguments: PyTree) -> PyTree:
    """Call a user's function of θ."""
    return fn(thaw(theta), *arguments)
