"""Estimators that take more than one call of `fit`, and a score that lets them share a program."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import call
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf, erfinv
from jax.typing import ArrayLike

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, map_batch
from jaxbreg.batch.uncertainty import uncertainty
from jaxbreg.core.arguments import checked_method, checked_share, checked_solver, require_match
from jaxbreg.core.fit import fit
from jaxbreg.core.inference.sandwich import normal_quantile
from jaxbreg.core.models import quadratic
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.compiling import expecting_nans, is_eager, is_traced, jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample, SampleLike
from jaxbreg.core.scores import DensityPower, Logistic, PseudoSpherical, Score, Tsallis
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.status import succeeded
from jaxbreg.core.tiles import Tiles, pad
from jaxbreg.core.values import Values

# A row is set aside this far beyond √d standard deviations, as one normal row in 2,000 is.
ASIDE_SDS = 2.5


def two_stage(
    score: DensityPower | Tsallis,
    model: Model,
    x: Sample | ArrayLike,
    y: Sample | ArrayLike | None = None,
    **options: Any,
) -> Fit:
    """Theorem 3's route to the density-power fit of `Scaled(model)`: shape first, then scale.

    The shape minimises the pseudo-spherical score of the same α, and the scale is A / N.
    `x`, `y` and the `options` are as for `fit`, and apply to the shape.

    >>> fit = jb.two_stage(jb.DensityPower(1), jb.GaussianDifference(), x, y)
    >>> print(f"{fit.l1:.1f}")
    0.8
    """
    if not isinstance(score, DensityPower | Tsallis):
        raise TypeError(f"Theorem 3 is about the density-power score, not {score!r}.")
    require_match(score, model)
    if model.target.by_row:
        raise ValueError(f"Theorem 3 needs one N for all rows. Fit jb.Scaled({model}) directly.")
    shape = fit(PseudoSpherical(score.alpha), model, x, y, **options)
    known, _, _, samples = checked_method(score, None, model, x, y)
    rows = pad(samples) if is_eager(samples) else samples
    return _with_scale(known, shape.named_after(None), rows).named_after(x)


@jit
def _with_scale(score: Score, shape: Fit, samples: Sequence[Sample]) -> Fit:
    def scaled(score: Score, shape: Fit, samples: Sequence[Sample]) -> Fit:
        tiles, theta = Tiles.of([Rows.of(sample) for sample in samples]), shape.standard_theta
        data, base = Problem(score, None, shape.model, shape.frame, tiles).integrals(theta)
        theta = theta | {"scale": data / base}
        return Fit.of(Scaled(shape.model), shape.frame, tiles, theta, shape.status, shape.steps)

    return Fit.derived(scaled, shape.status, score, shape, samples)


def two_step(p: Fit, q: Fit) -> Fit:
    """The difference of two separately fitted normal densities, or of two batches of them.

    It fails, with the same status, wherever either fit did.

    >>> p, q = (jb.fit(jb.DensityPower(1), jb.Gaussian(), sample) for sample in (x, y))
    >>> print(f"{jb.two_step(p, q).l1:.1f}")
    0.8
    """
    if not all(isinstance(given, Fit) and given.model == Gaussian() for given in (p, q)):
        raise TypeError("two_step takes two fits of jb.Gaussian(), the first to x.")
    if p.frame.centre.shape != q.frame.centre.shape:
        raise ValueError(
            "Both fits need the same (replicates, columns), "
            f"not {p.frame.centre.shape} and {q.frame.centre.shape}."
        )
    if p.columns != q.columns and set(p.columns) & set(q.columns):
        raise ValueError(f"Both fits need one order of columns, not {p.columns} and {q.columns}.")
    return (map_batch(_two_step, p, q) if p.status.ndim else _two_step(p, q)).named_after(p)


@jit
def _two_step(p: Fit, q: Fit) -> Fit:
    status = jnp.maximum(p.status, q.status)

    def joined(p: Fit, q: Fit) -> Fit:
        model = GaussianDifference()
        (first,), (second,) = (Gaussian().normals(fit.standard_theta) for fit in (p, q))
        theta = model.start([first, q.frame.seen_from(p.frame).after(second)])
        return Fit.of(model, p.frame, None, theta, status, p.steps + q.steps)

    return Fit.derived(joined, status, p, q)


def corrected_l1(l1: ArrayLike, contamination: ArrayLike) -> Array:
    """Undo the shrinkage of a scale model's L1 by far outliers: l1 / (1 − ε), at most 2.

    Args:
        l1: estimates, of any shape.
        contamination: ε, the share of outliers among all the rows of each sample. It must be
            the same in both samples.

    >>> print(f"{jb.corrected_l1(0.7, contamination=100 / 1100):.2f}")
    0.77
    """
    return jnp.minimum(jnp.asarray(l1) / (1 - checked_share(contamination)), 2)


class RobustFit(NamedTuple):
    """An estimate of L1 between two clean distributions. A batch adds a leading axis.

    Attributes:
        l1: the estimate; NaN unless `converged`.
        status: a `Status` code.
        contamination: the share of x and of y that was set aside, shape (2,).
        fit: the fitted difference or ratio of the clean distributions.
        l1_stderr: the standard error of `l1`.
        l1_interval: its lower and upper confidence limits, shape (2,).
    """

    l1: Array
    status: Array
    contamination: Array
    fit: Fit
    l1_stderr: Array
    l1_interval: Array

    @property
    def converged(self) -> Array:
        return succeeded(self.status)


def difference_auto(
    x: SampleLike,
    y: SampleLike,
    *,
    alpha: int = 1,
    level: float = 0.95,
    batched: bool = False,
    strategy: Strategy = "auto",
) -> RobustFit:
    """The density-power difference of two normals, fitted to the rows near each sample's bulk.

    In several columns a difference says too little about where its normals lie, and would be biased
    low. So each normal is fitted to its own sample, and `l1` is the fit's less its noise.

    Args:
        x, y: as for `fit`, or if `batched`, as for `fit_batch`.
        alpha: the score's. Each normal of d columns gets α / d, which keeps it efficient.
        level: that of the interval.
        strategy: for a batch, as for `fit_batch`.

    >>> spoilt = np.where(np.arange(1000) < 100, 50.0, x)
    >>> print(jb.difference_auto(spoilt, y).contamination.round(1))
    [0.1 0. ]
    """
    score, model = DensityPower(alpha), GaussianDifference()
    inliers, shares = _inliers(score, model, x, y, batched, strategy)
    if (d := inliers[0].points.shape[-1]) == 1:
        found = _fit_to(inliers, shares, score, model, level, strategy)
    else:
        fitter = partial(fit_batch, strategy=strategy) if batched else fit
        joined = two_step(*(fitter(DensityPower(alpha / d), Gaussian(), rows) for rows in inliers))
        errors = _normals_less_noise(joined.l1, inliers, alpha / d, normal_quantile(level))
        l1, stderr, interval = errors
        found = RobustFit(l1, joined.status, shares, joined, stderr, interval)
    return found._replace(fit=found.fit.named_after(x))


def ratio_robust(
    x: SampleLike,
    y: SampleLike,
    *,
    level: float = 0.95,
    batched: bool = False,
    strategy: Strategy = "auto",
) -> RobustFit:
    """An exp-quadratic density ratio that survives outliers.

    It fits the logistic score to the rows near each sample's bulk. `l1` is the fit's, less
    what the ratio has learnt of the noise. The arguments are as for `difference_auto`.

    >>> spoilt = np.where(np.arange(1000) < 100, -50.0, y)
    >>> found = jb.ratio_robust(x, spoilt)
    >>> print(f"{found.l1:.1f} {found.l1_stderr:.2f}")
    0.8 0.03
    """
    score, model = Logistic(), ExpQuadraticRatio()
    inliers, shares = _inliers(score, model, x, y, batched, strategy)
    found = _fit_to(inliers, shares, score, model, level, strategy)
    with expecting_nans():
        l1, stderr, interval = _for_each(batched, strategy)(_ratio_less_noise, found, inliers)
    return RobustFit(l1, found.status, shares, found.fit.named_after(x), stderr, interval)


def _for_each(batched: bool, strategy: Strategy) -> Callable:
    return partial(map_batch, strategy=strategy) if batched else call


def _inliers(
    score: Score, model: Model, x: SampleLike, y: SampleLike, batched: bool, strategy: Strategy
) -> tuple[Sequence[Sample], Array]:
    """The checked samples less their far rows, and the share that each has lost."""
    *_, samples = checked_method(score, None, model, x, y, batched)
    checked_solver(None, model, samples, None)  # It must count the rows before they are padded.
    if is_eager(samples) and not batched:
        samples = pad(samples, coarse=False)
    return _for_each(batched, strategy)(_without_far_rows, samples)


def _fit_to(
    inliers: Sequence[Sample],
    shares: Array,
    score: Score,
    model: Model,
    level: float,
    strategy: Strategy,
) -> RobustFit:
    fitter = partial(fit_batch, strategy=strategy) if shares.ndim > 1 else fit
    clean = fitter(score, model, *inliers)
    # So few clean rows lie near the cut that the choice of rows adds nothing to the error.
    errors = uncertainty(
        score, model, lax.stop_gradient(clean), *lax.stop_gradient(inliers), level=level
    )
    return RobustFit(clean.l1, clean.status, shares, clean, errors.l1_stderr, errors.l1_interval)


@jit
def _without_far_rows(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Array]:
    """The samples with weight 0 on their far rows, and the share that each has lost."""
    rows = [Rows.of(sample) for sample in samples]
    inliers, shares = [], []
    for sample, (points, weights), bulk in zip(
        samples, rows, bulks_of(Tiles.of(rows)), strict=True
    ):
        # Non-finite rows stay, so that the fit reports them.
        far = bulk.is_far(points, ASIDE_SDS) & jnp.isfinite(points).all(1)
        shares.append(jnp.where(far, weights, 0).sum())
        size = None if sample.given_size is None else sample.given_size * (1 - shares[-1])
        inliers.append(Sample(points, jnp.where(far, 0, weights), size))
    return tuple(inliers), jnp.stack(shares)


@jit
def _ratio_less_noise(found: RobustFit, samples: Sequence[Sample]) -> tuple[Array, Array, Array]:
    """A ratio's L1, its standard error and its interval, less the part that is overfitting.

    If log r has a variance s² from the laws and v from noise, the fit separates its own rows in
    proportion to s² + v, and new rows to s². L1 grows as the square root of that.
    """
    fitted, held_out = _separations(found.fit, samples)
    noise = found.l1**2 * jnp.clip(1 - held_out / jnp.where(fitted > 0, fitted, 1), 0, 1)

    def corrected(l1: Array) -> Array:
        return _root(l1**2 - noise)

    l1 = corrected(found.l1)
    return l1, corrected(found.l1 + found.l1_stderr) - l1, corrected(found.l1_interval)


def _root(square: Array) -> Array:
    """The square root, or 0 below 0, with a finite derivative."""
    return jnp.where(square <= 0, 0, jnp.sqrt(jnp.where(square <= 0, 1, square)))


@jit
def _normals_less_noise(
    l1: Array, samples: Sequence[Sample], alpha: float, quantile: float
) -> tuple[Array, Array, Array]:
    """The same for the L1 between two normals, each fitted to its sample under this α.

    It works with the gap δ between two unit normals of that L1. The noise in each parameter adds
    to δ², which is then a noncentral chi-square, as Mahalanobis's D² is.
    """
    d, scale = samples[0].points.shape[-1], 2 * 2**0.5
    # The score's variance is this multiple of maximum likelihood's (Basu and others, 1998).
    growth = (1 + alpha**2 / (1 + 2 * alpha)) ** (d / 2 + 2)
    variance = (growth * sum(1 / sample.size for sample in samples)).astype(l1.dtype)
    noise = variance * d * (d + 3) / 2
    square = jnp.square(scale * erfinv(jnp.minimum(l1 / 2, 1 - jnp.finfo(l1.dtype).eps))) - noise

    def to_l1(errors: float) -> Array:
        """The L1 whose δ² is this many of its own standard deviations from the estimate."""
        slope = 4 * variance * (1 + jnp.maximum(square, 0) / 8)  # Hedges and Olkin's (1985)
        shift = errors * slope / 2
        spread = _root(shift**2 + slope * jnp.maximum(square, 0) + 2 * variance * noise)
        return 2 * erf(_root(square + errors * (shift + spread)) / scale)

    return to_l1(0), (to_l1(1) - to_l1(-1)) / 2, jnp.stack([to_l1(-quantile), to_l1(quantile)], -1)


def _separations(ratio: Fit, samples: Sequence[Sample]) -> Array:
    """The mean of (r − 1) / (r + 1) under x less that under y: as fitted, and leaving each row out.

    One Newton step stands in for each refit (Pregibon, 1981).
    """
    tiles = Tiles.of_samples(samples)

    def at_rows(points: Array) -> tuple[Array, Array, Array]:
        z = ratio.frame.standardise(points)
        log = ExpQuadraticRatio().evaluate(ratio.standard_theta, z).log
        return log, sigmoid(log) * sigmoid(-log), quadratic.features(z.T)

    def hessian(points: Array, weights: Array) -> Array:
        _, curvature, features = at_rows(points)
        return linalg.gram(features, features, weights * curvature)

    inverse = linalg.pseudo_inverse(tiles.sums(hessian).sum(0))

    def means(sample: Sample, sign: int, points: Array, weights: Array) -> Array:
        log, curvature, features = at_rows(points)
        size = sample.given_size  # A counted row loses only one of its observations.
        observation = weights if size is None else 1 / jnp.asarray(size, weights.dtype)
        leverage = observation * (features * linalg.matmul(inverse, features)).sum(0)
        pull = sigmoid(-sign * log) * leverage / jnp.maximum(1 - curvature * leverage, 1e-3)
        return jnp.tanh(jnp.stack([sign * log, sign * log - pull]) / 2) @ weights

    return tiles.sums([partial(means, samples[0], 1), partial(means, samples[1], -1)]).sum(0)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class OneOf(Score):
    """`scores[index]`, among power scores.

    A difference's α is static, and compiling a solver for each α takes longer than Table 1's fits.
    """

    scores: tuple[Score, ...] = dataclasses.field(metadata={"static": True})
    index: int | Array

    def data_term(self, g: Values) -> Array:
        return self._choose(lambda score: score.data_term(g))

    def base_term(self, g: Values) -> Array:
        return self._choose(lambda score: score.base_term(g))

    def combine(self, data: Array, base: Array) -> Array:
        return self._choose(lambda score: score.combine(data, base))

    def closed_base(self, power_integral: Callable[..., Array]) -> Array:
        once = cache(power_integral)
        return self._choose(lambda score: score.closed_base(once))

    @property
    def degree(self) -> Array:
        return self._choose(lambda score: jnp.asarray(score.degree, float))

    @property
    def sees_scale(self) -> Array | bool:
        # A fit tests this in Python, so it must stay concrete unless the index is traced.
        answers = [score.sees_scale for score in self.scores]
        return jnp.asarray(answers)[self.index] if is_traced(self.index) else answers[self.index]

    def require_signed(self) -> None:
        for score in self.scores:
            score.require_signed()

    def _choose(self, of: Callable[[Any], Array]) -> Array:
        chosen = of(self.scores[0])
        for index, score in enumerate(self.scores[1:], 1):
            chosen = jnp.where(self.index == index, of(score), chosen)
        return chosen
