"""One link of a chain of ratios: the ratio of two waymarks between p and q.

A waymark at the angle t is cos t · x + sin t · y, for pairs of a row of x and a row of y. In a
column of few values it is y's value with the chance sin² t, and otherwise x's.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.kernels.kernel_fit import drawn_rows, laid_out
from jaxbreg.core.kernels.problem import KernelProblem
from jaxbreg.core.kernels.search import search
from jaxbreg.core.models.kernel import KernelRatio
from jaxbreg.core.numerics.linalg import gram, matmul
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Logistic
from jaxbreg.core.status import succeeded

CENTRES = 64
FAR = 1e6  # standard deviations, at which a point is held so that its square stays finite


class Normal(NamedTuple):
    """exp(level − ‖whitening (x − mean)‖² / 2)."""

    mean: Array
    whitening: Array
    level: Array

    @classmethod
    def of(cls, points: Array, weights: Array, padding: Array) -> "Normal":
        """With the moments of weighted points (n, d), and `padding` added to the covariance."""
        mean = weights @ points
        centred = (points - mean[None]).T
        covariance = gram(centred, centred, weights) + padding
        # Columns may differ in scale by far more than eigenvalues can.
        scales = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 1e-28))
        variances, axes = jnp.linalg.eigh(covariance / jnp.outer(scales, scales))
        deviations = jnp.sqrt(jnp.maximum(variances, 1e-14))
        whitening = axes.T / jnp.outer(deviations, scales)
        return cls(mean, whitening, -jnp.log(deviations).sum() - jnp.log(scales).sum())

    def unbiased(self, size: float) -> "Normal":
        """So that its log has no bias at new points, if it came from this many normal rows."""
        d = len(self.mean)
        deficit = sum(math.log((size - j - 2) / size) for j in range(d))
        factor = math.sqrt((size - d - 2) / size)
        return Normal(self.mean, self.whitening * factor, self.level + (deficit + d / size) / 2)

    def whiten(self, points: Array) -> Array:
        return jnp.clip(matmul(points - self.mean[None], self.whitening.T), -FAR, FAR)

    def log(self, points: Array) -> Array:
        return self.level - jnp.square(self.whiten(points)) @ jnp.ones_like(self.mean) / 2


class Correction(NamedTuple):
    """A sum of kernels, in the coordinates that `frame` whitens."""

    frame: Normal
    centres: Array
    width: Array
    offset: Array
    weights: Array

    def __call__(self, points: Array) -> Array:
        kernels = KernelRatio(self.centres, self.width).kernels(self.frame.whiten(points))
        return self.offset + kernels @ self.weights


class Pairs(NamedTuple):
    """Rows of x (n, d) with partners from y. Pairs that share a row share a fold."""

    x: Array
    y: Array
    weights: Array
    chances: Array  # uniform draws, which decide the columns of few values
    folds: Array

    def waymark(self, angle: Array, discrete: Array) -> Array:
        chosen = jnp.where(self.chances[:, None] < jnp.sin(angle) ** 2, self.y, self.x)
        return jnp.where(discrete[None], chosen, jnp.cos(angle) * self.x + jnp.sin(angle) * self.y)


def fit_link(
    pairs: Pairs, angles: Array, normals: list[Normal], discrete: Array, padding: Array, key: Array
) -> tuple[Correction, Array]:
    """What the ratio of two waymarks has beyond that of their `normals`, and if it is significant.

    Each waymark is weighted by the chance, under the normals, that its row came from the other.
    The ratio of those weighted samples is the correction, and the weights are bounded.
    """
    rows = [pairs.waymark(angle, discrete) for angle in angles]
    logs = [normals[0].log(own) - normals[1].log(own) for own in rows]
    weights = [pairs.weights * sigmoid(-logs[0]), pairs.weights * sigmoid(logs[1])]
    both = jnp.concatenate(weights)
    frame = Normal.of(jnp.concatenate(rows), both / both.sum(), padding)
    samples = [
        Sample(frame.whiten(own).astype(jnp.float32), (w / w.max()).astype(jnp.float32))
        for own, w in zip(rows, weights, strict=True)
    ]
    tiles, sizes = laid_out(samples)
    side, row = drawn_rows(tiles.weights, key, CENTRES)
    centres, folds = tiles.points[side, :, row], jnp.stack(2 * [pairs.folds])
    spread = jnp.ones_like(centres[0])
    best = search(KernelProblem.of(Logistic(), tiles, sizes, centres, spread, False, folds))
    theta = best.model.natural(best.theta)
    offset = theta["offset"] + jnp.log(weights[0].sum() / weights[1].sum())
    found = Correction(frame, centres, best.model.width, offset, theta["weights"])
    return found, (best.rank > 0) & succeeded(best.solution.status)
