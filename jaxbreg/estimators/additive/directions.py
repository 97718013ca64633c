"""Projection pursuit: directions, other than the columns, along which the samples differ."""

import numpy as np

STARTS, FREQUENCIES, PASSES = 24, (1.0, 1.7, 2.6), 14
SEARCHED_ROWS = 4000


def find_directions(
    white: np.ndarray, residual: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], float]:
    """Up to two unit vectors w at which |Σ residual · exp(iω w·z)|² peaks, and its height."""
    _, by_spread = np.linalg.eigh((white.T * residual) @ white)
    directions = rng.standard_normal((len(FREQUENCIES), STARTS, white.shape[1]))
    directions[:, :3] = [residual @ white, *by_spread.T[[0, -1]]]
    directions, frequencies = directions.reshape(-1, white.shape[1]), np.repeat(FREQUENCIES, STARTS)
    rows = rng.permutation(len(white))[:SEARCHED_ROWS]
    directions, heights = _climb(white[rows], residual[rows], directions, frequencies, PASSES)
    best = heights.argmax()
    second = np.where(np.abs(directions @ directions[best]) < 0.8, heights, -1).argmax()
    found = [best] if second == best else [best, second]
    directions, heights = _climb(white, residual, directions[found], frequencies[found], 4)
    return list(directions.astype(float)), float(heights.max())


def _climb(
    white: np.ndarray,
    residual: np.ndarray,
    directions: np.ndarray,
    frequencies: np.ndarray,
    passes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """FastICA's fixed-point step, which is exact if the other directions hold normal noise."""
    z, residual, omega, directions = (  # float32 has fast sines
        part.astype(np.float32) for part in (white, residual, frequencies[:, None], directions)
    )
    weighted = z * residual[:, None]
    for _ in range(passes):
        directions = _unit(directions)
        angles = (omega * directions) @ z.T
        cosines, sines = np.cos(angles), np.sin(angles)
        real, imaginary = (cosines @ residual)[:, None], (sines @ residual)[:, None]
        heights = real**2 + imaginary**2
        step = _unit(
            imaginary * (cosines @ weighted)
            - real * (sines @ weighted)
            + omega * heights * directions
        )
        # Damping stops the step from swinging between two points.
        directions = step + 0.3 * np.sign((step * directions).sum(1, keepdims=True)) * directions
    return _unit(directions), heights[:, 0]


def _unit(directions: np.ndarray) -> np.ndarray:
    directions = directions + 1e-15
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
