"""Check a conjectured influence function against autodiff and against refitting."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbreg.core.arguments import Penalty, checked_solver, checked_theta
from jaxbreg.core.fit import fit_values
from jaxbreg.core.inference.influence import checked_outliers, influence_at
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.status import require_minimum
from jaxbreg.core.tiles import pad

REFIT_MOVE = 2e-3  # The first refit's contamination moves θ by this share of θ's size.
MOST_HALVINGS = 22
REFIT_NOISE = 3e-11  # A difference of refits errs by this much times the condition number.

_exact_fit = jit(fit_values, serial=True)

#: The position of an outlier in each sample. None leaves that sample clean.
OutlierPair = tuple[ArrayLike | None, ...]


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

        def exact(outliers: Sequence[ArrayLike | None]) -> np.ndarray:
            return flat(influence_at(linear, outliers).theta)

        def refitted(outliers: Sequence[ArrayLike | None], share: float) -> np.ndarray:
            return flat(refit(*map(partial(contaminated, share=share), samples, outliers)).theta)

        influences, size = [], np.abs(flat(theta)).max() or 1
        for pair in pairs:
            outliers = jax.device_get(checked_outliers(arguments, *pair))
            for name, sample, z in zip(("z_p", "z_q"), samples, outliers, strict=False):
                arguments.model.known_support.require(contaminated(sample, z, REFIT_MOVE), name)
            autodiff, conjecture = exact(outliers), flat(formula(*pair))
            if conjecture.shape != autodiff.shape:
                raise ValueError(f"formula gave {conjecture.size} numbers; θ has {autodiff.size}.")
            share = REFIT_MOVE / np.fmax(np.abs(autodiff).max() / size, 1)
            slope = _derivative(partial(refitted, outliers), share, tolerance / 100)
            influences.append((autodiff, conjecture, slope))
        usual = max(float(np.linalg.norm(exact(rows))) for rows in _usual_rows(samples, outliers))
    negligible = 1e-3 * min(usual or 1, 1)
    autodiff, conjecture, slopes = np.stack(influences, 1)
    resolution = max(tolerance, min(REFIT_NOISE * float(linear.condition), 0.01))
    return InfluenceCheck(pairs, autodiff, conjecture, slopes, tolerance, resolution, negligible)


def refitter(arguments: Arguments, init: Theta) -> Callable[..., Fit]:
    """An exact fit from `init` to samples like these. Checks would take most of each one's time."""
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
        rows = [np.asarray(s.points)[np.argmax(_weights(s).cumsum() > share)] for s in samples]
        yield [None if z is None else row[None] for z, row in itertools.zip_longest(like, rows)]


def contaminated(sample: Sample, outlier: ArrayLike | None, share: float) -> Sample:
    """(1 − share) sample + share δ(outlier). With no outlier, the added row has weight 0."""
    points, weights = np.asarray(sample.points, float), _weights(sample)
    point, share = (points[0], 0) if outlier is None else (outlier, share)
    point = np.reshape(point, points[:1].shape)
    return Sample(np.concatenate([points, point]), np.append((1 - share) * weights, share))


def _weights(sample: Sample) -> np.ndarray:
    given = sample.given_weights
    weights = np.ones(len(sample.points)) if given is None else np.asarray(given, float)
    return weights / weights.sum()


def relative_error(actual: np.ndarray, expected: np.ndarray, negligible: float) -> float:
    """The largest relative error of a row. A row near zero is measured against a typical row."""
    sizes = np.linalg.norm(expected, axis=1)
    floor = max(min(sizes.max(), 1), negligible)
    return float((np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, floor)).max())


def flat(tree: PyTree) -> np.ndarray:
    """A pytree's numbers as one vector on the host."""
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
