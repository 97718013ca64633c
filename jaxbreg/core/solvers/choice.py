"""The solver for a fit."""

from collections.abc import Sequence
from typing import Any

from jaxbreg.core.arguments import theta_template
from jaxbreg.core.models.base import Model
from jaxbreg.core.sample import Sample
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.solvers.gradient import Optax
from jaxbreg.core.solvers.minibatch import Minibatch
from jaxbreg.core.solvers.newton import Newton

MAX_PARAMETERS = 5000
MAX_PENALISED_PARAMETERS = 200_000


def checked_solver(given: Any, model: Model, samples: Sequence[Sample], penalty: Any) -> Solver:
    """The solver to use. The checks of size catch replicates or rows taken for columns."""
    hint = "Rows are observations; for many replicates use fit_batch."
    for name, sample in zip("xy", samples, strict=False):
        *_, n, d = sample.points.shape
        if n <= d and penalty is None:
            raise ValueError(
                f"{name} has {n} rows of {d} columns and needs {d + 1} rows, or a penalty. {hint}"
            )
    theta = theta_template(model, samples)
    count = model.parameter_count(theta)
    most = MAX_PARAMETERS if penalty is None else MAX_PENALISED_PARAMETERS
    if count > most and not model.flexible:
        raise ValueError(
            f"{model} has {count} parameters on {d} columns; the limit is {MAX_PARAMETERS}, or "
            f"{MAX_PENALISED_PARAMETERS} with a penalty. {hint}"
        )
    overfits, solver = model.flexible and penalty is None, given
    if given is None:
        solver = Minibatch() if overfits else Newton(1000) if model.flexible else Newton()
    elif not isinstance(given, Solver):
        solver = Minibatch(given) if overfits else Optax(given)
    return solver.checked(model, theta)
