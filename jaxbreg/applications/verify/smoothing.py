"""The claim that a kernel density estimate minimises a penalised Tsallis score."""

from collections.abc import Iterator

import numpy as np

import jaxbreg as jb
from jaxbreg.applications.verify.finding import Finding
from jaxbreg.core.values import Signed
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.penalised import GridProblem

BANDWIDTH = 0.6
COARSE, FINE = np.linspace(-12, 12, 121), np.linspace(-12, 12, 241)
DATA = np.array([-2.2, -1.0, -0.8, -0.8, 0.0, 0.4, 1.6, 3.0])  # on the nodes of both grids


def kde_minimises_tsallis() -> Iterator[Finding]:
    """Newton's method on two grids. Richardson's step removes their error of second order."""
    for order, kernel in (1, "laplace"), (2, "second_derivative"):
        # The score of order 2 is twice ½∫f² − E f, so its penalty is doubled too.
        coarse, fine = (
            GridProblem(jb.Tsallis(2), Signed, nodes, Data.of(DATA, "data"), order, len(nodes))
            .solve(2 * BANDWIDTH ** (2 * order))
            .index
            for nodes in (COARSE, FINE)
        )
        minimiser = (4 * fine[::2] - coarse) / 3
        estimate = jb.kde(DATA, kernel=kernel, bandwidth=BANDWIDTH)(COARSE)
        claim = f"Tsallis score with a penalty on derivative {order} gives the {kernel} KDE"
        yield Finding(claim, _error(estimate, minimiser), 2e-4)
        if order == 1:
            printed = estimate * len(DATA) ** 0.5  # 1 / 2√(λn) for 1 / 2n√λ
            yield Finding(
                "The Laplace KDE's constant, as printed", _error(printed, minimiser), None
            )


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / expected.max())
