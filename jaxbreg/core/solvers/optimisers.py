"""Checks on optax optimisers, and their equality."""

import functools
from typing import Any

import jax
import optax

from jaxbreg.core.compiling import at_top_level


def require_optimiser(given: Any) -> None:
    if not all(callable(getattr(given, name, None)) for name in ("init", "update")):
        raise TypeError(
            "solver must be jb.Newton(), jb.BFGS() or an optax optimiser such as "
            f"optax.adam(0.05), not {given!r}."
        )


def canonical(given: Any, parameters: Any, seen_as: str) -> optax.GradientTransformationExtraArgs:
    """An optimiser that acts as `given` does on these shapes, and is the same one for equal ones.

    Each call of `optax.adam` makes new functions, which `jit` would compile for again.
    """
    leaves, structure = jax.tree.flatten(parameters)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    takes_extras = not isinstance(given, optax.GradientTransformation)  # as `MultiSteps` does
    if takes_extras:
        given = optax.GradientTransformationExtraArgs(given.init, given.update)
    return _canonical(given, structure, shapes, seen_as, at_top_level())


@functools.lru_cache(64)
def _canonical(given: Any, structure: Any, shapes: Any, seen_as: str, eager: bool) -> Any:
    optimiser = optax.with_extra_args_support(given)

    def loss(theta: Any) -> Any:
        return sum((leaf * leaf).sum() for leaf in jax.tree.leaves(theta))

    def step(theta: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(theta)
        first = optimiser.init(theta)

        # In a loop, so that the update is traced for any state, and must keep its types.
        def update(_: int, carry: Any) -> Any:
            extras = {"value": value, "grad": gradient, "value_fn": loss}
            updates, state = optimiser.update(gradient, carry[1], carry[0], **extras)
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 2, update, (theta, first))

    parameters = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*one) for one in shapes])
    try:
        traced = jax.jit(step).trace(parameters)
    except Exception as error:
        raise ValueError(
            f"This optimiser cannot work on θ as {seen_as}, given its gradient and the score's "
            f"value. It raised {type(error).__name__}: {error}"
        ) from error
    if not eager:  # it may hold a tracer, such as a learning rate
        return optimiser
    program = traced.lower().as_text()  # it shows constants in full, but not a callback's code
    return optimiser if "callback" in program else _first_with(program).setdefault(0, optimiser)


@functools.lru_cache(64)
def _first_with(program: str) -> dict[int, optax.GradientTransformationExtraArgs]:
    """A slot for the first optimiser seen with this program."""
    return {}
