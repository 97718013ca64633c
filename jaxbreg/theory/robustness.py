"""Eager studies of an influence function: its extremes, and a check of a formula for it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxbreg.core.arguments import Penalty, checked_solver, checked_theta
from jaxbreg.core.fit import fit_values
from jaxbreg.core.inference.influence import checked_outliers, influence_at
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import expecting_nans, jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit, moments_at
from jaxbreg.core.sample import Sample, host_weights
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.standardise import Affine
from jaxbreg.core.status import require_minimum
from jaxbreg.core.tiles import pad
from jaxbreg.theory.populations import mixture

# Rays reach about 10,000 standard deviations from the data, and then have one point this far out.
# Influence that is still larger there is unbounded, and otherwise its value there is its limit.
LIMIT_RADIUS = 1e8
RANDOM_RAYS = 24  # These join the axes, in several columns.
RAY_POINTS, LEAST_RAY_POINTS = (
    600,
    48,
)  # The rays share the first, but each has at least the second.

REFIT_MOVE = 2e-3  # The first refit's contamination moves θ by this share of θ's size.
MOST_HALVINGS = 22
LOOSEST_TOLERANCE = 0.01  # A check that rounding would limit to more than this says nothing.
REFIT_NOISE = 3e-11  # A difference of refits errs by this much times the condition number.

_exact_fit = jit(partial(fit_values, exact=True), serial=True)

#: The position of an outlier in each sample. None leaves that sample clean.
OutlierPair = tuple[ArrayLike | None, ...]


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
    others = np.random.default_rng(0).normal(size=(0 if d == 1 else RANDOM_RAYS, d))
    directions = np.concatenate([np.eye(d), others / np.linalg.norm(others, axis=1, keepdims=True)])
    even = np.linspace(0, 3, max(RAY_POINTS // len(directions), LEAST_RAY_POINTS))
    radii = np.append(np.sinh(np.sinh(even)), LIMIT_RADIUS)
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
    within, _ = _largest([change[radii < LIMIT_RADIUS] for change in changes])
    return size if size <= 1.1 * within else math.inf, worst


def _largest(changes: Sequence[np.ndarray]) -> tuple[float, Sequence[int]]:
    """The largest norm of a sum of one row from each array, and which rows. Overflow gives inf."""
    first = changes[0]
    second = changes[1] if len(changes) > 1 else np.zeros_like(first[:1])
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.add.outer((first**2).sum(1), (second**2).sum(1)) + 2 * first @ second.T
    if not np.isfinite(squares).all():
        return math.inf, ()
    rows = [int(index) for index in np.unravel_index(squares.argmax(), squares.shape)]
    return float(np.linalg.norm(first[rows[0]] + second[rows[1]])), rows[: len(changes)]


class InfluenceCheck(NamedTuple):
    """One influence function, computed three ways.

    Attributes:
        outliers: the (z_p, z_q) pairs that were tried.
        autodiff, formula, refit: the flattened influence on θ at each, shape (pairs, k).
        tolerance: the relative error allowed.
        refit_tolerance: the same for the refits, or more if the Hessian's condition limits them.
        negligible: the least size that an error is measured against.
    """

    outliers: list[OutlierPair]
    autodiff: np.ndarray
    formula: np.ndarray
    refit: np.ndarray
    tolerance: float
    refit_tolerance: float
    negligible: float

    @property
    def formula_error(self) -> float:
        return relative_error(self.formula, self.autodiff, self.negligible)

    @property
    def refit_error(self) -> float:
        return relative_error(self.refit, self.autodiff, self.negligible)

    @property
    def passed(self) -> bool:
        return self.formula_error <= self.tolerance and self.refit_error <= self.refit_tolerance

    def __repr__(self) -> str:
        return (
            f"InfluenceCheck(passed={self.passed}, formula_error={self.formula_error:.2g}, "
            f"refit_error={self.refit_error:.2g}, tolerance={self.tolerance:g})"
        )


def check_influence(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: Sample | ArrayLike,
    q: Sample | ArrayLike | None = None,
    z_p: Sequence[ArrayLike] | None = None,
    z_q: Sequence[ArrayLike] | None = None,
    *,
    formula: Callable[..., PyTree],
    tolerance: float = 1e-5,
    penalty: Penalty = None,
) -> InfluenceCheck:
    """Compare a formula with `influence`, and both with refits under a small contamination.

    Runs eagerly, in float64.

    Args:
        theta, p, q: as for `influence`.
        z_p, z_q: lists of outlier positions; every pair is tried. None leaves a sample clean.
        formula: maps (z_p, z_q) to the influence on θ, as a pytree like θ or flattened.

    >>> score, model, truth = jb.KullbackLeibler(), jb.Gaussian(), {"mu": 0.0, "sigma": 1.0}
    >>> jb.check_influence(
    ...     score, model, truth, jb.populations.normal(), z_p=[-1.0, 0.5, 3.0],
    ...     formula=lambda z, _: {"mu": z, "sigma": (z**2 - 1) / 2},
    ... ).passed
    True
    """
    if isinstance(theta, Fit) and theta.frame.centre.dtype != np.float64:
        theta = theta.theta
    pairs = list(
        itertools.product(*([None] if z is None else np.array(z, ndmin=1) for z in (z_p, z_q)))
    )
    if not pairs:
        raise ValueError("z_p and z_q must each be None or list at least one position.")

    with jax.enable_x64(True):
        arguments = Arguments.checked(score, model, theta, p, q, penalty)
        linear, samples = Linearised.of(arguments.padded()), arguments.samples
        require_minimum(linear.status)
        theta = theta.theta if isinstance(theta, Fit) else theta
        refit = refitter(arguments, theta)

        def by_autodiff(outliers: Sequence[ArrayLike | None]) -> np.ndarray:
            return flat(influence_at(linear, outliers).theta)

        def refitted(outliers: Sequence[ArrayLike | None], share: float) -> np.ndarray:
            return flat(refit(*map(partial(contaminated, share=share), samples, outliers)).theta)

        influences, size = [], np.abs(flat(theta)).max() or 1
        for pair in pairs:
            outliers = jax.device_get(checked_outliers(arguments, *pair))
            for name, sample, z in zip(("z_p", "z_q"), samples, outliers, strict=False):
                arguments.model.known_support.require(contaminated(sample, z, REFIT_MOVE), name)
            autodiff, conjecture = by_autodiff(outliers), flat(formula(*pair))
            if conjecture.shape != autodiff.shape:
                raise ValueError(f"formula gave {conjecture.size} numbers; θ has {autodiff.size}.")
            share = REFIT_MOVE / np.fmax(np.abs(autodiff).max() / size, 1)
            slope = _derivative(partial(refitted, outliers), share, tolerance / 100)
            influences.append((autodiff, conjecture, slope))
        at_usual_rows = list(map(by_autodiff, _usual_rows(samples, outliers)))
    negligible = 1e-3 * min(float(np.linalg.norm(at_usual_rows, axis=1).max()) or 1, 1)
    autodiff, conjecture, slopes = np.stack(influences, 1)
    resolution = max(tolerance, min(REFIT_NOISE * float(linear.condition), LOOSEST_TOLERANCE))
    return InfluenceCheck(pairs, autodiff, conjecture, slopes, tolerance, resolution, negligible)


def refitter(arguments: Arguments, init: Theta) -> Callable[..., Fit]:
    """An exact fit from `init` to samples like these, without `fit`'s slow checks of arguments."""
    score, model, penalty, _, like = arguments
    method = score, penalty, model, checked_solver(Newton(tolerance=1e-10), model, like, penalty)
    init = checked_theta(model, init, like)
    return lambda *samples: _exact_fit(*method, pad(samples, coarse=not model.flexible), init)


def _derivative(fn: Callable[[float], np.ndarray], step: float, precision: float) -> np.ndarray:
    """fn′(0) by five-point differences, with the step halved until they stop changing."""
    steps = step * 2.0 ** np.arange(1, -MOST_HALVINGS, -1)
    central = ((fn(h) - fn(-h)) / (2 * h) for h in steps)
    estimates = ((4 * near - far) / 3 for far, near in itertools.pairwise(central))
    best, least = None, np.inf
    for earlier, later in itertools.pairwise(estimates):
        change, size = float(np.linalg.norm(later - earlier)), np.linalg.norm(earlier)
        rounding_took_over = change > least and least < 1e-4 * size
        if change < least:
            best, least = earlier, change
        if rounding_took_over or change <= precision * size:
            break
    return np.nan * later if best is None else best


def _usual_rows(
    samples: Sequence[Sample], like: Sequence[object]
) -> Iterator[list[ArrayLike | None]]:
    """Two pairs of ordinary rows. The influence there sets the scale of a negligible error."""
    for share in 0.2, 0.9:
        rows = [np.asarray(s.points)[np.argmax(host_weights(s).cumsum() > share)] for s in samples]
        yield [None if z is None else row[None] for z, row in itertools.zip_longest(like, rows)]


def contaminated(sample: Sample, outlier: ArrayLike | None, share: float) -> Sample:
    """(1 − share) sample + share δ(outlier). With no outlier, the added row has weight 0."""
    first = np.asarray(sample.points[:1], float)
    point, share = (first, 0) if outlier is None else (np.asarray(outlier, float), share)
    return mixture([sample, point.reshape(first.shape)], [1 - share, share])


def relative_error(actual: np.ndarray, expected: np.ndarray, negligible: float) -> float:
    """The largest relative error of a row. A row near zero is measured against a typical row."""
    sizes = np.linalg.norm(expected, axis=1)
    floor = max(min(sizes.max(), 1), negligible)
    return float((np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, floor)).max())


def flat(tree: PyTree) -> np.ndarray:
    """A pytree's numbers as one vector on the host."""
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
