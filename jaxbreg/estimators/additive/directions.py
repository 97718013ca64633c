"""Projection pursuit: directions, other than the columns, along which the samples differ."""

import numpy as np

STARTS, FREQUENCIES, PASSES = 24, (1.0, 1.7, 2.6), 14
SEARCHED_ROWS = 4000


def find_directions(
    white: np.ndarray, residual: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], float]:
    """Up to two unit vectors w at which |Σ residual · exp(iω w·z)|² peaks, and its height."""
    _, by_spread = np.linalg.eigh((white.T * residual) @ white)
    ways = rng.standard_normal((len(FREQUENCIES), STARTS, white.shape[1]))
    ways[:, :3] = [residual @ white, *by_spread.T[[0, -1]]]
    ways, frequencies = ways.reshape(-1, white.shape[1]), np.repeat(FREQUENCIES, STARTS)
    rows = rng.permutation(len(white))[:SEARCHED_ROWS]
    ways, heights = _climb(white[rows], residual[rows], ways, frequencies, PASSES)
    best = heights.argmax()
    second = np.where(np.abs(ways @ ways[best]) < 0.8, heights, -1).argmax()
    found = [best] if second == best else [best, second]
    ways, heights = _climb(white, residual, ways[found], frequencies[found], 4)
    return list(ways.astype(float)), float(heights.max())


def _climb(
    white: np.ndarray, residual: np.ndarray, ways: np.ndarray, frequencies: np.ndarray, passes: int
) -> tuple[np.ndarray, np.ndarray]:
    """FastICA's fixed-point step, which is exact if the other directions hold normal noise."""
    z, residual, omega, ways = (  # float32 has fast sines
        part.astype(np.float32) for part in (white, residual, frequencies[:, None], ways)
    )
    weighted = z * residual[:, None]
    for _ in range(passes):
        ways = _unit(ways)
        angles = (omega * ways) @ z.T
        cosines, sines = np.cos(angles), np.sin(angles)
        real, imaginary = (cosines @ residual)[:, None], (sines @ residual)[:, None]
        heights = real**2 + imaginary**2
        step = _unit(
            imaginary * (cosines @ weighted) - real * (sines @ weighted) + omega * heights * ways
        )
        # Damping stops the step from swinging between two points.
        ways = step + 0.3 * np.sign((step * ways).sum(1, keepdims=True)) * ways
    return _unit(ways), heights[:, 0]


def _unit(ways: np.ndarray) -> np.ndarray:
    ways = ways + 1e-15
    return ways / np.linalg.norm(ways, axis=1, keepdims=True)
