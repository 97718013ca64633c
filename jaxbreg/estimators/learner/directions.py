"""Projection pursuit: directions, other than the columns, along which the samples differ."""

import numpy as np

from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.rows import TiledPool, each, single, total
from jaxbreg.estimators.learner.view import FADED

STARTS, FREQUENCIES, PASSES = 24, (1.0, 1.7, 2.6), 14
SEARCHED_TILES = 2


def find_directions(
    rows: TiledPool, residuals: list[sums.Residuals], rng: np.random.Generator
) -> tuple[list[np.ndarray], float]:
    """Up to two whitened unit vectors w at which |Σ slope · exp(iω w·z)|² peaks, and its height."""
    own = slice(1, len(rows.columns) + 1)
    lifted = [view.lifted for view in rows.views]
    moments = total(each(sums.products, lifted, np.int32(FADED), residuals))[0]
    _, by_spread = np.linalg.eigh(moments[own, own])
    directions = rng.standard_normal((len(FREQUENCIES), STARTS, len(by_spread)))
    directions[:, :3] = [moments[0, own], *by_spread.T[[0, -1]]]
    directions = _unit(directions.reshape(-1, len(by_spread)))
    omega, frequencies = (
        np.repeat(FREQUENCIES, STARTS)[:, None],
        np.zeros((len(directions), rows.slots)),
    )
    for turn in range(PASSES + 2 * (len(residuals) > SEARCHED_TILES)):
        # FastICA's fixed-point step, which is exact if the other directions hold normal noise.
        frequencies[:, own] = omega * directions
        some = residuals[:SEARCHED_TILES] if turn < PASSES else residuals
        cosines, sines = total(each(sums.waves, rows.views, single(frequencies), some))
        real, imaginary = cosines[:, :1], sines[:, :1]
        heights = real**2 + imaginary**2
        step = _unit(
            imaginary * cosines[:, own] - real * sines[:, own] + omega * heights * directions
        )
        # Damping stops the step from swinging between two points.
        directions = _unit(step + 0.3 * np.sign((step * directions).sum(1))[:, None] * directions)
    best = heights.argmax()
    second = np.where(np.abs(directions @ directions[best]) < 0.8, heights[:, 0], -1).argmax()
    return list(directions[[best] if second == best else [best, second]]), float(heights.max())


def _unit(directions: np.ndarray) -> np.ndarray:
    directions = directions + 1e-15
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
