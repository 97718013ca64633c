"""All the models that the test averages over, and those of one column among them.

The numbers given to `Alternative` are prior weights. They share out the power, and cannot affect
the level.
"""

from collections.abc import Iterator

import numpy as np

from jaxbreg.data.copies import is_original, row_keys
from jaxbreg.data.ranks import Ranking, normal_quantiles
from jaxbreg.estimators.features import curve_centres, places_of
from jaxbreg.estimators.permutation.evidence import Alternative, components, smooth_tests
from jaxbreg.estimators.permutation.joint_models import DESIGN_ROWS, joint_models
from jaxbreg.estimators.permutation.unit_sums import UnitSums

# A histogram has `EVEN_BINS` of equal mass, cut again at up to `TAILS` ranks near each end.
EVEN_BINS, TAILS = 96, 14
WIDTHS = 0.2, 0.48  # The kernels' widths are in normal scores.
SMALLEST_GROUP = 5  # Fewer rows beyond a gap could not be significant.
# The columns share the first number of cells for repeated values, and categories share the second.
VALUE_CELLS, CATEGORY_CELLS, FEWEST_CELLS = 1024, 16_384, 128


def models(
    points: np.ndarray,
    observations: np.ndarray,
    origins: np.ndarray | None,
    categorical: tuple[bool, ...],
    summed: UnitSums,
    rng: np.random.Generator,
) -> Iterator[Alternative]:
    """The models for the rows (n, d) that the units' entries number.

    Each row gives so many `observations`, and rows with one code in `origins` are the same ones.
    """
    counts = summed.units.entries.totals
    varying = np.flatnonzero(points.max(0) > points.min(0))
    d = len(varying)
    ranks, distinct = np.empty((d, len(points)), np.float32), np.empty(d, int)
    for place, j in enumerate(varying.tolist()):
        column = Ranking.of(points[:, j], counts)
        ranks[place], distinct[place] = column.ranks[column.of_row], len(column.values)
        cells = CATEGORY_CELLS // sum(categorical) if any(categorical[j : j + 1]) else 0
        cells = max(cells, VALUE_CELLS // d, FEWEST_CELLS)
        for model in *_curves(column, summed), *_ties(column, observations, origins, cells, summed):
            yield model.scaled(1 / d)._replace(column=j)
    if d < 2:
        return
    if distinct.max() < len(points):  # Whole rows may repeat, as the cells of a table do.
        yield from _ties(
            Ranking.of(row_keys(points), counts), observations, origins, VALUE_CELLS, summed
        )
    total = int(counts.sum())
    drawn = rng.choice(total, min(total, DESIGN_ROWS), replace=False)
    design = np.searchsorted(counts.cumsum(), drawn, "right")
    yield from joint_models(points, ranks, distinct, design, summed, rng)


def _curves(column: Ranking, summed: UnitSums) -> Iterator[Alternative]:
    """Functions of the ranks, all from one histogram: for a shift, a scale, a tail and a shape."""
    ranks, total = column.ranks, column.counts.sum()
    tails = np.geomspace(1 / 32, min(8 / total, 1 / 32), np.clip(int(np.log2(total)) - 7, 1, TAILS))
    gaps = _widest_gaps(column)
    edges = np.sort(np.r_[np.arange(1, EVEN_BINS) / EVEN_BINS, tails, 1 - tails, gaps])
    bins = np.searchsorted(edges, ranks)
    bins = np.cumsum(np.diff(bins, prepend=bins[0]) > 0)  # This drops the empty bins.
    middles = np.bincount(bins, column.counts * ranks) / np.bincount(bins, column.counts)
    histogram = summed.of_cells(bins.astype(np.uint8)[column.of_row], len(middles))
    scores = normal_quantiles(middles)

    def of_bins(*functions: np.ndarray) -> np.ndarray:
        return histogram @ np.array(functions, np.float32).T

    if len(middles) <= 2:  # On two values, a line takes any shape.
        yield Alternative(of_bins(scores), 1.0)
        return
    yield Alternative(of_bins(scores), 0.15)
    yield Alternative(of_bins(scores**2 / 2), 0.05)
    yield Alternative(
        of_bins(*(middles < tails[:, None]), *(1 - middles < tails[:, None])), 0, 0.03
    )
    if gaps:
        yield Alternative(of_bins(*(middles < gap for gap in gaps)), sparse=0.03)
    in_widths = ((places_of(scores) - curve_centres(width)) / width for width in WIDTHS)
    bases = (np.exp(-np.minimum(distances**2 / 2, 20)) for distances in in_widths)
    narrow, wide = (components(of_bins(*basis), summed) for basis in bases)
    yield Alternative(narrow, 0.2)
    yield Alternative(wide, 0.2)
    yield from smooth_tests(narrow, {4: 0.2, 16: 0.05}, summed)
    yield from smooth_tests(wide, {2: 0.1, 4: 0.2, 8: 0.1}, summed)


def _widest_gaps(column: Ranking) -> list[float]:
    """The rank of the widest gap near each end, which is where an isolated group would begin."""
    below, total = column.counts.cumsum()[:-1], column.counts.sum()
    widths = np.diff(column.values / 2)
    ends = ((far >= SMALLEST_GROUP) & (far <= total / 20) for far in (below, total - below))
    return [below[near][widths[near].argmax()] / total for near in ends if near.any()]


def _ties(
    column: Ranking,
    observations: np.ndarray,
    origins: np.ndarray | None,
    most: int,
    summed: UnitSums,
) -> Iterator[Alternative]:
    """A cell for each repeated value, as a category needs, and for how often, which shows heaps."""
    counts = np.bincount(column.of_row, observations * is_original(column.of_row, origins))
    repeated = np.flatnonzero(counts > 1)
    if len(counts) <= 2 or not len(repeated):
        return
    repeated = repeated[np.argsort(-counts[repeated], kind="stable")]
    count = min(len(repeated), most)
    # If there are too many, the rarer values share the second half of the cells.
    cells, place, half = np.full(len(counts), count), np.arange(len(repeated)), count // 2
    cells[repeated] = np.where(place < half, place, half + (place - half) % (count - half))
    yield Alternative(summed.of_cells(cells[column.of_row], count), 0.3, 0.1)
    doublings = np.log2(counts).astype(np.uint8)
    sums = summed.of_cells(doublings[column.of_row], int(doublings.max()) + 1)
    yield Alternative(sums.cumsum(1), sparse=0.05)
