"""Checks on optax optimisers, and their equality."""

from functools import partial
from typing import Any

import jax
import optax

from jaxbreg.core.numerics.pytree import Frozen
from jaxbreg.core.numerics.tracing import Trace, on_copies


def require_optimiser(given: Any) -> None:
    if not all(callable(getattr(given, name, None)) for name in ("init", "update")):
        raise TypeError(
            "solver must be jb.Newton(), jb.BFGS() or an optax optimiser such as "
            f"optax.adam(0.05), not {given!r}."
        )


def canonical(given: Any, parameters: Any, seen_as: str) -> optax.GradientTransformationExtraArgs:
    """An optimiser that acts as `given` does, and equals any with the same trace on these shapes.

    Each call of `optax.adam` makes new functions, which `jit` would compile for again. A line
    search takes the loss as a function, so the trace is not replayed, and is only compared.
    """
    if not isinstance(given, optax.GradientTransformation):  # as `MultiSteps` is not
        given = optax.GradientTransformationExtraArgs(given.init, given.update)
    optimiser = optax.with_extra_args_support(given)

    def loss(theta: Any) -> Any:
        return sum((leaf * leaf).sum() for leaf in jax.tree.leaves(theta)) / 2

    def step(theta: Any) -> Any:
        value, gradient = loss(theta), theta
        first = optimiser.init(theta)

        # In a loop, so that the update is traced for any state, and must keep its types.
        def update(_: int, carry: Any) -> Any:
            extras = {"value": value, "grad": gradient, "value_fn": loss}
            updates, state = optimiser.update(gradient, carry[1], carry[0], **extras)
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 2, update, (theta, first))

    try:
        trace = Trace(step, parameters)
    except Exception as error:
        raise ValueError(
            f"This optimiser cannot work on θ as {seen_as}, given its gradient and the score's "
            f"value. It raised {type(error).__name__}: {error}"
        ) from error
    init, update = (Frozen(partial(on_copies, fn), trace) for fn in optimiser)
    return optax.GradientTransformationExtraArgs(init, update)
