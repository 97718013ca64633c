"""Heaping: many values rounded more coarsely than the rest, as whole numbers among tenths."""

import itertools
from typing import NamedTuple

import numpy as np

TRIED_VALUES = 6  # the commonest, whose gaps are tried as steps
FEWEST_HEAPS, FEWEST_ROWS = 3, 3
HEIGHT = 2  # a heap has over so many times the share of any other value that rounds to it
#: The least shares of the rows that are on the heaps, and that round to them.
ON_HEAPS, NEAR_HEAPS = 0.2, 0.75


class Lattice(NamedTuple):
    origin: float
    step: float

    def places(self, values: np.ndarray) -> np.ndarray:
        """The number of the nearest point. Halves go up, as in a histogram."""
        return np.floor((values - self.origin) / self.step + 0.5)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.origin + self.step * self.places(values)

    def holds(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values - self.rounded(values)) < 1e-3 * self.step


def heaps_of(values: np.ndarray, shares: np.ndarray, sizes: np.ndarray) -> Lattice | None:
    """The coarsest lattice of heaps in ascending values with shares (2, values), if any."""
    # The ends are often point masses of another kind, such as 0 or a cap.
    values, shares = values[1:-1], shares[:, 1:-1]
    repeated = np.flatnonzero((shares * sizes).max(0) > FEWEST_ROWS - 0.5)
    share, least = shares.max(0), ON_HEAPS * shares.sum(1)
    if (shares[:, repeated].sum(1) <= least).all():  # spares a long column the search
        return None
    commonest = values[repeated[np.argsort(-share[repeated], kind="stable")[:TRIED_VALUES]]]
    tried = [Lattice(a, abs(b - a)) for a, b in itertools.combinations(commonest, 2)]
    for lattice in sorted(tried, key=lambda lattice: -lattice.step):
        places, on = lattice.places(values), lattice.holds(values)
        _, starts, cell = np.unique(places, return_index=True, return_inverse=True)
        others = np.maximum.reduceat(share * ~on, starts)[cell]
        heaps = repeated[(on & (share > HEIGHT * others))[repeated]]
        # One with no heap beside it is a point mass.
        own = places[heaps]
        heaps = heaps[np.isin(own - 1, own) | np.isin(own + 1, own)]
        if (
            len(heaps) >= FEWEST_HEAPS
            and not on.all()
            and (shares[:, heaps].sum(1) > least).any()
            and shares[:, np.isin(cell, cell[heaps])].sum() > NEAR_HEAPS * shares.sum()
        ):
            return lattice
    return None
