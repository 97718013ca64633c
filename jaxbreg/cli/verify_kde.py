"""The claim that a kernel density estimate minimises a penalised Tsallis score."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.core.scores import Tsallis
from jaxbreg.core.values import Signed
from jaxbreg.data.inputs import checked_one
from jaxbreg.estimators.density.kde import kde
from jaxbreg.estimators.density.penalised_density import GridProblem
from jaxbreg.theory.verify.verdict import Verdict

BANDWIDTH = 0.6
COARSE, FINE = np.linspace(-12, 12, 121), np.linspace(-12, 12, 241)
DATA = np.array([-2.2, -1.0, -0.8, -0.8, 0.0, 0.4, 1.6, 3.0])  # on the nodes of both grids


def kde_minimises_tsallis() -> Iterator[Verdict]:
    """Newton's method on two grids. Richardson's step removes their error of second order."""
    sample, _ = checked_one(DATA, None, None)
    for order, kernel in (1, "laplace"), (2, "second_derivative"):
        # The score of order 2 is twice ½∫f² − E f, so its penalty is doubled too.
        coarse, fine = (
            GridProblem(Tsallis(2), Signed, nodes, sample, order, len(nodes))
            .solve(2 * BANDWIDTH ** (2 * order))
            .at_nodes
            for nodes in (COARSE, FINE)
        )
        minimiser = (4 * fine[::2] - coarse) / 3
        estimate = kde(DATA, kernel=kernel, bandwidth=BANDWIDTH)(COARSE)
        claim = f"Tsallis score with a penalty on derivative {order} gives the {kernel} KDE"
        yield Verdict(claim, _error(estimate, minimiser), 2e-4)
        if order == 1:
            printed = estimate * len(DATA) ** 0.5  # 1 / 2√(λn) for 1 / 2n√λ
            yield Verdict(
                "The Laplace KDE's constant, as printed", _error(printed, minimiser), None
            )


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / expected.max())
