"""All the models that the test averages over."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.data.copies import row_keys
from jaxbreg.data.ranks import Ranking
from jaxbreg.estimators.permutation.alternative import Alternative
from jaxbreg.estimators.permutation.column_models import curves, ties
from jaxbreg.estimators.permutation.joint_models import DESIGN_ROWS, joint_models
from jaxbreg.estimators.permutation.observations import Observations
from jaxbreg.estimators.permutation.unit_sums import UnitSums

# Cells for repeated values: shared among the columns, among those of categories, and the fewest.
VALUE_CELLS, CATEGORY_CELLS, FEWEST_CELLS = 1024, 16_384, 128


def models(
    points: np.ndarray,
    observations: Observations,
    categorical: tuple[bool, ...],
    summed: UnitSums,
    rng: np.random.Generator,
) -> Iterator[Alternative]:
    """For the rows (n, d) that the units' entries number."""
    counts = summed.units.entries.totals
    varying = np.flatnonzero(points.max(0) > points.min(0))
    d = len(varying)
    ranks, distinct = np.empty((d, len(points)), np.float32), np.empty(d, int)
    for place, j in enumerate(varying.tolist()):
        column = Ranking.of(points[:, j], counts)
        ranks[place], distinct[place] = column.ranks[column.of_row], len(column.values)
        cells = CATEGORY_CELLS // sum(categorical) if any(categorical[j : j + 1]) else 0
        cells = max(cells, VALUE_CELLS // d, FEWEST_CELLS)
        for one in *curves(column, summed), *ties(column, observations, cells, summed):
            yield one.scaled(1 / d)._replace(column=j)
    if d < 2:
        return
    if distinct.max() < len(points):  # whole rows may repeat, as the cells of a table do
        yield from ties(Ranking.of(row_keys(points), counts), observations, VALUE_CELLS, summed)
    total = int(counts.sum())
    drawn = rng.choice(total, min(total, DESIGN_ROWS), replace=False)
    design = np.searchsorted(counts.cumsum(), drawn, "right")
    yield from joint_models(points, ranks, distinct, design, summed, rng)
