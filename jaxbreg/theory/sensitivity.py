"""The worst that an outlier can do, found by searching along rays out from the data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import expecting_nans, jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit, moments_at
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.status import require_minimum

# These are distances from the data, in its standard deviations. Influence that still grows
# between the two is unbounded, and its value at the second is its limit.
TAIL_RADIUS, LIMIT_RADIUS = 1e4, 1e8


class Sensitivity(NamedTuple):
    """Extremes of the influence function over all outlier positions.

    Attributes:
        gross_error: the largest Euclidean norm of θ's influence; inf if that is unbounded.
        limit: the largest such norm as the outliers go to infinity.
        l1: the largest absolute influence on L1; inf if unbounded, NaN for a single density.
        worst: the outlier positions, one for each sample, that attain a finite `gross_error`. A
            regression's is one row, with y last.
    """

    gross_error: float
    limit: float
    l1: float
    worst: tuple[np.ndarray, ...] | None

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.gross_error)

    @property
    def redescends(self) -> bool:
        """Whether the influence fades to nothing as the outliers go to infinity."""
        return self.bounded and self.limit <= 1e-5 * self.gross_error

    def __repr__(self) -> str:
        size = f"{self.gross_error:.4g}" if self.bounded else "unbounded"
        on_l1 = "unbounded" if math.isinf(self.l1) else f"{self.l1:.4g}"
        return f"Sensitivity(gross_error={size}, redescends={self.redescends}, l1={on_l1})"


@expecting_nans()
def sensitivity(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: Sample | ArrayLike,
    q: Sample | ArrayLike | None = None,
    *,
    of: Callable[[Theta], PyTree] = lambda theta: theta,
    penalty: Penalty = None,
) -> Sensitivity:
    """The gross-error sensitivity, and whether the estimator redescends. Runs eagerly.

    `of` picks the part of θ to measure. The other arguments are as for `influence`. In more than
    one dimension the search follows a finite set of rays, so it can fall short of the extreme.

    >>> p, q = jb.populations.normal(0, 1), jb.populations.normal(1, 1)
    >>> truth = {"t0": 0.5, "t1": -1.0, "t2": 0.0}
    >>> jb.sensitivity(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), truth, p, q)
    Sensitivity(gross_error=unbounded, redescends=False, l1=unbounded)
    """
    arguments = Arguments.checked(score, model, theta, p, q, penalty).padded()
    z, radii = _rays(arguments.samples[0].points.shape[1])
    status, *effects = _along_rays(Linearised.of(arguments), arguments.bulks(), z)
    require_minimum(status)
    points, thetas, l1 = jax.tree.map(lambda part: np.asarray(part, float), effects)
    radii = np.tile(radii, len(points) // len(radii))
    measured = jax.vmap(lambda theta: ravel_pytree(of(theta))[0])
    changes = [np.asarray(measured(theta), float) for theta in thetas]
    if np.isnan(changes[0]).all():
        raise ValueError("θ has no influence function: the score's Hessian is singular there.")

    gross_error, worst = _extreme(changes, radii)
    return Sensitivity(
        gross_error,
        _largest([change[radii == LIMIT_RADIUS] for change in changes])[0],
        math.nan if np.isnan(l1[0]).all() else _extreme([row[:, None] for row in l1], radii)[0],
        tuple(points[index].squeeze() for index in worst) if math.isfinite(gross_error) else None,
    )


def _rays(d: int) -> tuple[np.ndarray, np.ndarray]:
    """Standardised points, and their distances from the origin."""
    others = np.random.default_rng(0).normal(size=(0 if d == 1 else 24, d))
    directions = np.concatenate([np.eye(d), others / np.linalg.norm(others, axis=1, keepdims=True)])
    near = np.sinh(np.linspace(0, 3, max(400 // len(directions), 28)))
    radii = np.concatenate(
        [near, np.geomspace(12, TAIL_RADIUS, 40 if d == 1 else 8), [LIMIT_RADIUS]]
    )
    z = radii[:, None, None] * np.concatenate([directions, -directions])
    return z.reshape(-1, d), np.repeat(radii, z.shape[1])


@partial(jit, serial=True)
def _along_rays(
    linear: Linearised, bulks: Sequence[Affine], z: Array
) -> tuple[Array, Array, list[Theta], list[Array]]:
    points = jnp.concatenate([bulk.place(z.astype(bulk.centre.dtype)) for bulk in bulks])
    _, _, model, frame, *_ = linear.minimum.problem
    if model.target.has_response:
        # Rays miss the rows that do the most harm, whose x is far and whose y is nearly as fitted.
        assert frame is not None
        mean, sd = moments_at(model, frame, linear.minimum.theta, points)
        points = jnp.concatenate([points, points.at[:, -1].set(mean + sd)])
    points = model.known_support.nearest(points)
    effects = [linear.effect(index, points) for index in range(len(bulks))]
    thetas = [linear.in_natural_units(step) for step, _ in effects]
    return linear.status, points, thetas, [l1 * linear.l1_validity for _, l1 in effects]


def _extreme(changes: Sequence[np.ndarray], radii: np.ndarray) -> tuple[float, Sequence[int]]:
    """As `_largest`, but inf if the norm still grows in the tails."""
    size, worst = _largest(changes)
    within, _ = _largest([change[radii <= TAIL_RADIUS] for change in changes])
    return size if size <= 1.1 * within else math.inf, worst


def _largest(changes: Sequence[np.ndarray]) -> tuple[float, Sequence[int]]:
    """The largest norm of a sum of one row from each array, and which rows. Overflow gives inf."""
    if not all((np.abs(change) < 1e150).all() for change in changes):
        return math.inf, ()
    first = changes[0]
    second = changes[1] if len(changes) > 1 else np.zeros_like(first[:1])
    squares = np.add.outer((first**2).sum(1), (second**2).sum(1)) + 2 * first @ second.T
    rows = [int(index) for index in np.unravel_index(squares.argmax(), squares.shape)]
    return float(np.linalg.norm(first[rows[0]] + second[rows[1]])), rows[: len(changes)]
