"""How far a weighted source's moments are from a target's, and a tilt that brings them there.

A fitted ratio is shrunk, and omits what is not significant, so it leaves the means apart. The tilt
is fitted under the KL score, whose minimum matches moments, as in entropy balancing (Hainmueller,
2012). A ridge says how closely.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import KullbackLeibler
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import CACHED_WIDTH, Tiles, padded_length
from jaxbreg.core.values import Positive
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import FITTED_ROWS
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.fitted import LARGEST_LOG, evaluate
from jaxbreg.estimators.padded import fit_linear, in_float64, rounded_up

COMMON_CATEGORIES = 30  # Rarer categories have too few rows for their shares to be matched.
# Each matched mean adds its sampling variance to that of the weights. Means are matched exactly
# while they add at most `ADDED_VARIANCE`. Then a ridge grows, up to a prior of `MEAN_SLOPE`.
ADDED_VARIANCE, MEAN_SLOPE = 0.17, 0.1
# Below both this effective size and these rows, a source lacks the target's tails, and matching
# the means exactly would pile weight on its last few rows.
SCARCE_SIZE, SCARCE_ROWS = 80, 400
CURVATURE = 0.5  # This is the prior norm of the squares' coefficients, and of the products'.
FEWEST_PRODUCTS = 6  # Fewer coefficients than this get no wider a prior each.
CURVATURE_NOISE = 0.01  # Squares depend on the tails, so their prior shrinks fast past this noise.
PRODUCT_COLUMNS = 16  # The products of this many columns fill about half of the most moments.
MOST_MOMENTS = 255
LEAST_BOUND = 5.0  # A row is wild beyond this many deviations, and twice the target's farthest.
FACTOR_BOUND = 2.0  # A product's factors are clipped here against tails. Saved files assume it.
RIDGE_FLOORS = 1e-4, 1e-2, 0.1, 1.0  # The ridge takes the first of these floors
KEPT_SIZE = 0.4  # that keeps this share of the effective size.


class Margin(NamedTuple):
    """An encoded column, or the indicator of one category in it, with the target's mean of it.

    `spread` is the target's standard deviation or, where that is 0, the source's.
    """

    field: str
    column: int
    category: float  # This is the category's code, or NaN for the column itself.
    mean: float = 0.0
    spread: float = 1.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        column = points[:, self.column]
        values = column if np.isnan(self.category) else column == self.category
        with np.errstate(over="ignore"):
            return (values / 2 - self.mean / 2) / self.spread * 2


def varying_margins(encoding: Encoding, source: Data, target: Data) -> Iterator[Margin]:
    """The values, flags and common categories that vary."""
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        if field.kind == "text":
            codes = [*list(field.codes.values())[:COMMON_CATEGORIES], field.fill]
            margins = [Margin(field.name, places[0], code) for code in codes]
        else:
            margins = [Margin(field.name, j, np.nan) for j in places]
        for margin in margins:
            x, y = margin(source.points) / 2, margin(target.points) / 2  # Halves cannot overflow.
            x, y = x - (middle := np.median(y)), y - middle
            # In units of the largest value, no square can overflow.
            if unit := max(np.abs(x).max(), np.abs(y).max()):
                x, y = x / unit, y / unit
                spread = _deviation(y, target.weights) or _deviation(x, source.weights) or 1
                mean = middle + unit * (target.weights * y).sum()
                yield margin._replace(mean=2 * mean, spread=2 * spread * unit)


def _deviation(values: np.ndarray, weights: np.ndarray) -> float:
    centred = values - (weights * values).sum()
    return float(np.sqrt((weights * centred**2).sum())) if np.ptp(values) else 0.0


def balance(
    encoding: Encoding, source: Data, target: Data, ratios: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Each field's largest standardised mean difference, before and after. The largest is first."""
    largest = {name: np.zeros(2) for name in encoding.places}
    for margin in varying_margins(encoding, source, target):
        values = source.weights * margin(source.points)
        gaps = np.abs([values.sum(), (values * ratios).sum()])
        largest[margin.field] = np.maximum(largest[margin.field], gaps)
    names = sorted(largest, key=lambda name: -largest[name][0])
    return {name: (float(largest[name][0]), float(largest[name][1])) for name in names}


def reweighted_size(source: Data, ratios: np.ndarray) -> float:
    """The effective size of the source once its weights are multiplied by these ratios."""
    weights = ratios * source.weights
    if source.are_counts:  # Each of a row's observations has the row's ratio.
        return float(source.size * weights.sum() ** 2 / (weights * ratios).sum())
    return source.size_with(weights)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Tilt:
    """The logarithm of a factor for each row, which new rows cannot take beyond `limits`.

    It is linear in features: the standardised margins, clipped at ± `bounds`, and then the products
    of the pairs of them that `left` and `right` number.
    """

    columns: np.ndarray
    categories: np.ndarray
    scaling: Scaling
    bounds: np.ndarray
    left: np.ndarray
    right: np.ndarray
    theta: np.ndarray
    limits: np.ndarray
    if_wild: float  # This is added for a row with a number beyond the bounds.

    @classmethod
    def flat(cls, margins: list[Margin], target: Data) -> "Tilt":
        """The tilt that only takes the weight off wild rows.

        Clipped, such a row would seem to help a mean that it in fact ruins.
        """
        _, columns, categories, means, spreads = map(np.array, zip(*margins, strict=True))
        farthest = np.array([np.abs(margin(target.points)).max() for margin in margins])
        scaling, bounds = Scaling(means, spreads), np.maximum(2 * farthest, LEAST_BOUND)
        numeric = np.flatnonzero(np.isnan(categories))
        products = numeric[np.array(np.triu_indices(min(len(numeric), PRODUCT_COLUMNS), 1))]
        left, right = (np.append(numeric, factors) for factors in products)
        theta, limits = np.zeros(len(margins) + len(left)), np.array([-np.inf, np.inf])
        return cls(columns, categories, scaling, bounds, left, right, theta, limits, -LARGEST_LOG)

    def describe(self, names: Sequence[str]) -> str:
        return "tilted to the target's moments"

    def __call__(self, points: Array) -> Array:
        is_beyond = jnp.abs(self._standardised(points)) > self.bounds[None]
        is_wild = (is_beyond & jnp.isnan(self.categories)[None]).any(1)
        return jnp.clip(self.features(points) @ self.theta, *self.limits) + self.if_wild * is_wild

    def features(self, points: Array) -> Array:
        z = self._standardised(points)
        factors = jnp.clip(z, -FACTOR_BOUND, FACTOR_BOUND)
        products = factors[:, self.left] * factors[:, self.right]
        return jnp.hstack([jnp.clip(z, -self.bounds[None], self.bounds[None]), products])

    def _standardised(self, points: Array) -> Array:
        values, codes = points[:, self.columns], self.categories[None]
        return self.scaling(jnp.where(jnp.isnan(codes), values, values == codes))


def fit_tilt(
    encoding: Encoding,
    source: Data,
    target: Data,
    ratios: np.ndarray,
    uncapped_size: float,
    rng: np.random.Generator,
) -> tuple[Tilt | None, np.ndarray]:
    """The tilt of the source times `ratios`, if any keeps enough effective rows, and its values."""
    untilted = None, np.zeros(len(ratios))
    margins = varying_margins(encoding, source, target)
    reachable = [margin for margin in margins if _is_reachable(margin(source.points))]
    if not reachable:
        return untilted
    flat = Tilt.flat(reachable, target)
    wild_logs = evaluate(flat, source.points)
    weights = source.weights * ratios * np.exp(wild_logs)
    weighted = source._replace(weights=weights / weights.sum())
    gaps = _feature_means(flat, target) - _feature_means(flat, weighted)
    # If there are too many features, margins go before products, and large gaps before small.
    is_product = np.arange(len(gaps)) >= len(reachable)
    chosen = np.sort(np.lexsort([-np.abs(gaps), is_product])[:MOST_MOMENTS])
    _, drawn = weighted.thinned(FITTED_ROWS, rng)
    features = evaluate(Partial(Tilt.features, flat), drawn.points)[:, chosen]
    # Once they are centred, the drawn rows have the whole source's gaps.
    features -= np.einsum("n,nk->k", drawn.weights, features)
    tiles, slopes = _as_tiles(gaps[chosen], features, drawn.weights), slice(1, len(chosen) + 1)

    size = reweighted_size(source, ratios)
    ridges = _ridges(flat, size, source, target)[chosen]
    # The tilt may undo the cap's gain in size, unless the size was tiny before the cap.
    least_size = KEPT_SIZE * max(uncapped_size, KEPT_SIZE * size)
    for floor in RIDGE_FLOORS:
        penalty = np.ones(tiles.points.shape[1])
        penalty[0], penalty[slopes] = 0, ridges + floor
        with in_float64():
            fit, _ = jax.device_get(
                fit_linear(KullbackLeibler(), Positive, tiles, penalty, 0 * penalty)
            )
        if fit.status > Status.RIDGE:
            continue
        tilt = dataclasses.replace(flat, theta=np.bincount(chosen, fit.theta[slopes], len(gaps)))
        logs = evaluate(tilt, source.points)
        if reweighted_size(source, ratios * np.exp(logs - logs.max())) >= least_size:
            linear = logs - wild_logs
            return dataclasses.replace(tilt, limits=np.array([linear.min(), linear.max()])), logs
    return untilted


def _feature_means(tilt: Tilt, sample: Data) -> np.ndarray:
    """The features' means, a few tiles at a time, since a long sample's features may not fit."""
    means, features = np.zeros(len(tilt.theta)), Partial(Tilt.features, tilt)
    for first in range(0, len(sample.points), FITTED_ROWS):
        rows = slice(first, first + FITTED_ROWS)
        means += np.einsum("n,nk->k", sample.weights[rows], evaluate(features, sample.points[rows]))
    return means


def _ridges(tilt: Tilt, size: float, source: Data, target: Data) -> np.ndarray:
    """Each feature's ridge, for a reweighted source of this effective size."""
    count = len(tilt.columns)
    noise = 1 / size + 1 / target.size  # This is the sampling variance of a gap between means.
    of_means = np.clip(count * noise / ADDED_VARIANCE - 1, 0, noise / MEAN_SLOPE**2)
    scarcity = min(SCARCE_SIZE / size, SCARCE_ROWS / source.size)
    is_square = tilt.left == tilt.right
    # A square has twice the variance of a product.
    sharing = np.where(is_square, 2 * is_square.sum(), (~is_square).sum())
    of_products = np.maximum(sharing, FEWEST_PRODUCTS) * noise / CURVATURE**2
    of_products *= max(noise / CURVATURE_NOISE, 1) ** 2
    return np.append(np.full(count, max(of_means, scarcity - 1)), of_products)


def _as_tiles(target: np.ndarray, source: np.ndarray, shares: np.ndarray) -> Tiles:
    """The target's mean features (k,) as one row, and the source's (n, k), after a constant."""
    n, k = source.shape
    width, length = rounded_up(k + 1, 8), padded_length(n, coarse=True)
    points, weights = np.zeros((2, width, length)), np.zeros((2, length))
    points[0, : k + 1, 0], weights[0, 0] = np.append(1, target), 1
    points[1, : k + 1, :n], weights[1, :n] = np.c_[np.ones(n), source].T, shares
    counts = np.array([1, -(-n // CACHED_WIDTH)], np.int32)
    with in_float64():
        arrays: tuple[Array, Array, Array] = jax.device_put((points, weights, counts))
    return Tiles(*arrays, CACHED_WIDTH)


def _is_reachable(values: np.ndarray) -> bool:
    """Whether some weights can bring the mean of these to 0."""
    return bool(values.min() <= 0 <= values.max() and np.ptp(values))
