"""Kernel centres, widths and ridges taken from the data, and the choice among them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxbreg.core.linear import LinearFit
from jaxbreg.core.models.kernel import KernelRatio
from jaxbreg.core.status import Status
from jaxbreg.estimators.padded import in_tiles
from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.scaling import Scaling

CENTRES = 100
WIDTHS = np.geomspace(2, 0.03, 10)  # times the median distance between centres
RIDGES = np.geomspace(100, 1e-5, 8)  # times the features' mean square

_kernels = jax.jit(KernelRatio.kernels)


def kernels(centres: np.ndarray, width: float, tile: np.ndarray) -> np.ndarray:
    return np.asarray(_kernels(KernelRatio(centres, np.float64(width)), tile))


class Candidate(NamedTuple):
    width: float
    ridge: float
    fit: LinearFit
    scores: np.ndarray  # each row's part of the leave-one-out score, less that of no difference
    log_unit: float = 0.0


class Grid(NamedTuple):
    rows: np.ndarray
    part: Pool
    scaling: Scaling
    centres: np.ndarray
    widths: np.ndarray

    @classmethod
    def of(cls, pool: Pool, rng: np.random.Generator) -> "Grid":
        rows, part = pool.thinned(rng)
        scaling = Scaling.of(part.points, part.mixture)
        # Few rows are drawn with replacement, so that there is one shape to compile.
        chosen = rng.choice(len(rows), CENTRES, len(rows) < CENTRES, part.mixture)
        centres = scaling(part.points[chosen])
        distances = np.linalg.norm(centres[:, None] - centres, axis=-1)
        typical = np.median(distances[distances > 0]) if distances.any() else 1
        return cls(rows, part, scaling, centres, typical * WIDTHS)

    def kernels(self, width: float) -> np.ndarray:
        return in_tiles(lambda z: kernels(self.centres, width, z), self.scaling(self.part.points))

    def best(self, path: Callable[[float], Iterator[Candidate]]) -> tuple[Candidate, bool]:
        """The best fit, and whether it beats no difference. `path` goes down `RIDGES`.

        The least of many noisy scores wins by luck. So a fit must gain two standard errors to
        count, and is ranked after paying one half.
        """
        first, best, top = None, None, -np.inf
        for width in self.widths:
            peak = -np.inf
            for candidate in path(width):
                means = candidate.scores / (self.part.p + self.part.q)
                if candidate.fit.status > Status.RIDGE or not np.abs(means).max() < 1e50:
                    break
                first = first or candidate
                score, error = self.part.difference(means, -means)
                if -score + 2 * error < peak:  # weaker ridges are worse still
                    break
                peak, gain = max(peak, -score), -score - error / 2
                if score + 2 * error < -1e-12 and np.log(gain) + candidate.log_unit > top:
                    best, top = candidate, np.log(gain) + candidate.log_unit
        if first is None:
            raise ValueError(f"No kernel fit converged: {Status.DIVERGED.message}.")
        return best or first, best is not None
