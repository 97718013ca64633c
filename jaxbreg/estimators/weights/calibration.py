"""An exponential tilt that brings a weighted source to a target's moments.

A fitted ratio is shrunk, and omits what is not significant, so it leaves the means apart. The tilt
is fitted under the KL score, whose minimum matches moments; a ridge says how closely.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import KullbackLeibler
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import CACHED_WIDTH, Tiles, padded_length
from jaxbreg.core.values import Positive
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.pool import FITTED_ROWS
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.linear_fit import fit_linear
from jaxbreg.estimators.padded import TILE, in_float64
from jaxbreg.estimators.weights.balance import Margin, margins, reweighted_size

# Each matched mean adds its sampling variance to that of the weights. Up to this much in all,
# means are matched exactly. Past it the ridge grows, at most to that of slopes of about `SLOPE`.
ADDED_VARIANCE, SLOPE = 0.17, 0.1
# Below both this effective size and these rows, a source lacks the target's tails, and matching
# the means exactly would pile weight on its last few rows.
SCARCE_SIZE, SCARCE_ROWS = 80, 400
# The prior norm of the coefficients of all squares, and of all products, as if there were at least
# `FEWEST_PRODUCTS`. They depend on the tails most, so it shrinks fast past `CURVATURE_NOISE`.
CURVATURE, FEWEST_PRODUCTS, CURVATURE_NOISE = 0.5, 6, 0.01
PRODUCT_COLUMNS = 16
WIDTHS = 8, 32, 64, 128, 256  # that the moments and a constant are padded to
# In standard deviations. So that one wild row cannot move a mean, values are clipped at twice the
# target's range or `LEAST_BOUND`, and at `FACTOR_BOUND` in products.
LEAST_BOUND, FACTOR_BOUND = 5.0, 2.0
# The ridge takes the first of these floors that keeps this share of the effective size. Where
# that was tiny before the ratio was capped, it counts as this share of the size after.
RIDGE_FLOORS, KEPT_SIZE = (1e-4, 1e-2, 0.1, 1.0), 0.4


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """Standardised margins, and then the products of those that `left` and `right` number."""

    columns: Any
    categories: Any
    scaling: Scaling
    bounds: Any
    left: Any
    right: Any

    @classmethod
    def of(cls, found: list[Margin], target: Data) -> "Moments":
        _, columns, categories, means, spreads = map(np.array, zip(*found, strict=True))
        bounds = [max(2 * np.abs(margin(target.points)).max(), LEAST_BOUND) for margin in found]
        numeric = np.flatnonzero(np.isnan(categories))
        products = numeric[np.array(np.triu_indices(min(len(numeric), PRODUCT_COLUMNS), 1))]
        left, right = (np.append(numeric, own) for own in products)
        return cls(columns, categories, Scaling(means, spreads), np.array(bounds), left, right)

    def standardised(self, points: Array) -> Array:
        values, codes = points[:, self.columns], self.categories[None]
        return self.scaling(jnp.where(jnp.isnan(codes), values, values == codes))

    def is_wild(self, points: Array) -> Array:
        """Whether a row has a number far beyond all of the target's."""
        is_beyond = jnp.abs(self.standardised(points)) > self.bounds[None]
        return (is_beyond & jnp.isnan(self.categories)[None]).any(1)

    def __call__(self, points: Array) -> Array:
        z = self.standardised(points)
        factors = jnp.clip(z, -FACTOR_BOUND, FACTOR_BOUND)
        products = factors[:, self.left] * factors[:, self.right]
        return jnp.hstack([jnp.clip(z, -self.bounds[None], self.bounds[None]), products])

    def means(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        tiles = (slice(first, first + 8 * TILE) for first in range(0, len(points), 8 * TILE))
        sums = [np.einsum("n,nk->k", weights[own], evaluate(self, points[own])) for own in tiles]
        return np.sum(sums, 0) / weights.sum()

    def ridges(self, source: Data, target: Data, ratios: np.ndarray) -> np.ndarray:
        size, count = reweighted_size(source, ratios), len(self.columns)
        noise = 1 / size + 1 / target.size  # the sampling variance of a gap between means
        of_means = np.clip(count * noise / ADDED_VARIANCE - 1, 0, noise / SLOPE**2)
        scarcity = min(SCARCE_SIZE / size, SCARCE_ROWS / source.size)
        is_square = self.left == self.right
        # A square has twice the variance of a product.
        shared = np.where(is_square, 2 * is_square.sum(), (~is_square).sum())
        of_products = np.maximum(shared, FEWEST_PRODUCTS) * noise / CURVATURE**2
        of_products *= max(noise / CURVATURE_NOISE, 1) ** 2
        return np.append(np.full(count, max(of_means, scarcity - 1)), of_products)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Tilt:
    """The logarithm of a factor for each row, which new rows cannot take beyond `limits`."""

    moments: Moments
    theta: Any
    limits: Any
    of_wild_rows: Any = 0.0  # is added for a row beyond the moments' bounds

    def describe(self, names: Sequence[str]) -> str:
        return "tilted to the target's moments"

    def __call__(self, points: Array) -> Array:
        logs = jnp.clip(self.moments(points) @ self.theta, *self.limits)
        return logs + self.of_wild_rows * self.moments.is_wild(points)


def fit_tilt(
    encoding: Encoding,
    source: Data,
    target: Data,
    ratios: np.ndarray,
    size: float,
    rng: np.random.Generator,
) -> tuple[Tilt | None, np.ndarray]:
    """The tilt of the source times `ratios`, if any keeps enough of `size`, and its values."""
    untilted = None, np.zeros(len(ratios))
    found = [one for one in margins(encoding, source, target) if _is_reachable(one(source.points))]
    if not found:
        return untilted
    moments = Moments.of(found, target)
    # A wild row gets no weight. Clipped, it would seem to help a mean that it in fact ruins.
    zeros = np.zeros(len(found) + len(moments.left))
    flat = Tilt(moments, zeros, np.r_[-np.inf, np.inf], -LARGEST_LOG)
    of_wild_rows = evaluate(flat, source.points)
    weights = source.weights * ratios * np.exp(of_wild_rows)
    means = moments.means(source.points, weights)
    gaps = moments.means(target.points, target.weights) - means
    ridges = moments.ridges(source, target, ratios)
    is_product = np.arange(len(gaps)) >= len(found)
    chosen = np.sort(np.lexsort([-np.abs(gaps), is_product])[: WIDTHS[-1] - 1])
    _, drawn = source._replace(weights=weights / weights.sum()).thinned(FITTED_ROWS, rng)
    features, shares = evaluate(moments, drawn.points)[:, chosen], drawn.weights
    # Centred, the drawn rows have the whole source's gaps. One row stands for the target.
    features -= np.einsum("n,nk->k", shares, features)
    tiles, k = _laid_out(gaps[chosen], features, shares), len(chosen)
    least_size = KEPT_SIZE * max(size, KEPT_SIZE * reweighted_size(source, ratios))
    for floor in RIDGE_FLOORS:
        penalty: Any = np.ones(tiles.points.shape[1])
        penalty[: k + 1] = np.append(0, ridges[chosen] + floor)
        with in_float64():
            fit = jax.device_get(
                fit_linear(KullbackLeibler(), Positive, tiles, penalty, 0 * penalty)
            )
        if fit.status > Status.RIDGE:
            continue
        theta = np.bincount(chosen, fit.theta[1 : k + 1], len(gaps))
        logs = evaluate(dataclasses.replace(flat, theta=theta), source.points)
        if reweighted_size(source, ratios * np.exp(logs - logs.max())) >= least_size:
            limits = np.quantile(logs - of_wild_rows, [0, 1])
            return dataclasses.replace(flat, theta=theta, limits=limits), logs
    return untilted


def _laid_out(target: np.ndarray, source: np.ndarray, shares: np.ndarray) -> Tiles:
    """The target's one row of features (k,) and the source's (n, k), each after a constant."""
    n, k = source.shape
    width, length = next(width for width in WIDTHS if width > k), padded_length(n, coarse=True)
    points: Any = np.zeros((2, width, length))
    weights: Any = np.zeros((2, length))
    points[0, : k + 1, 0], weights[0, 0] = np.append(1, target), 1
    points[1, : k + 1, :n], weights[1, :n] = np.c_[np.ones(n), source].T, shares
    counts: Any = np.array([1, -(-n // CACHED_WIDTH)], np.int32)
    return Tiles(points, weights, counts, CACHED_WIDTH)


def _is_reachable(values: np.ndarray) -> bool:
    """Whether some weights can bring the mean of these to 0."""
    return bool(values.min() <= 0 <= values.max() and np.ptp(values))
