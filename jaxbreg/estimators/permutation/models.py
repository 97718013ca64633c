"""The models that the test averages over. Each function names the differences that its models find.

A model of a broad kind of difference has a prior weight near 1, and a narrow kind near `NARROW`.
The columns, or their pairs, share the weight of a model that is made for each of them.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxbreg.data.copies import is_original, row_keys
from jaxbreg.data.ranks import TINY, Ranking, associations, equal_bins, normal_quantiles
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner.terms import SMALLEST_EXPONENT, kernels, products
from jaxbreg.estimators.learner.view import LAST_PLACE
from jaxbreg.estimators.padded import in_parts, padded
from jaxbreg.estimators.permutation.evidence import (
    WIDTH,
    Alternative,
    RowCoordinates,
    cell_sums,
    feature_sums,
    padded_columns,
    score_variances,
)
from jaxbreg.estimators.permutation.relabelling import Units

NARROW = 0.25
BINS = 64  # A column's histogram has so many bins of equal mass, and finer ones in its tails.
# A column's kernels have these widths in normal scores. Smooth tests of so many of their first
# principal components have these weights.
SMOOTH_TESTS = {0.2: {4: 0.5, 16: NARROW / 2}, 0.48: {2: NARROW, 4: 0.5, 8: NARROW}}
SMALLEST_GROUP = 5  # Fewer rows beyond a gap could not be significant.
# The columns share the first number of cells for repeated values, and categories share the second.
VALUE_CELLS, CATEGORY_CELLS = 1024, 16_384
LEVELS = 4  # A table of two columns has this many bins of each.
CLUSTERS = 4, 8, 16  # The rows are divided into so many clusters in turn.
WIDTHS = 0.75, 1.5  # These are in distances between near centres, or in a cluster's radius.
NARROWEST = 1e-3  # A narrower kernel is lost in float32's rounding.
FAINTEST = 1e-5  # Principal components below this share of the first's variance are rounding.
# So many random observations settle the scales and partners. Fewer suffice to place the kernels.
DESIGN_ROWS, SURFACE_ROWS = 2048, 1024

# The remaining limits bound the work. Up to the first, every pair of columns gets a table.
TABLED_COLUMNS, PAIRED_COLUMNS, QUADRATIC_COLUMNS = 12, 512, 128
CUBIC_COLUMNS, CUBIC_FLAGS = 32, 80  # Products of three take more columns if those have few values.
LOCAL_ROWS = 400_000  # Only the models of one column and the polynomials read more rows.
WORK = 1_000_000  # Products read at most this many rows times sets of `WIDTH` features.


def models(
    points: np.ndarray,
    observations: np.ndarray,
    origins: np.ndarray | None,
    categorical: tuple[bool, ...],
    units: Units,
    rng: np.random.Generator,
) -> Iterator[Alternative]:
    """The models for the rows (n, d) that the units number.

    Each row gives so many `observations`, and rows with one code in `origins` are the same ones.
    """
    varying = np.flatnonzero(points.max(0) > points.min(0))
    d = len(varying)
    ranks, distinct = np.empty((d, len(points)), np.float32), np.empty(d, int)
    for place, j in enumerate(varying.tolist()):
        column = Ranking.of(points[:, j], units.totals)
        ranks[place], distinct[place] = column.ranks[column.of_row], len(column.values)
        cells = CATEGORY_CELLS // sum(categorical) if any(categorical[j : j + 1]) else 0
        cells = max(cells, VALUE_CELLS // d, 2 * BINS)
        for sums, dense, sparse, _ in itertools.chain(
            _curves(column, units), _ties(column, observations, origins, cells, units)
        ):
            yield Alternative(sums, dense / d, sparse / d, j)
    if d < 2:
        return
    if distinct.max() < len(points):  # Whole rows may repeat, as the cells of a table do.
        rows = Ranking.of(row_keys(points), units.totals)
        yield from _ties(rows, observations, origins, VALUE_CELLS, units)
    # Where columns are too many to combine, those with few values are likeliest to interact.
    cubic = int(np.clip(np.sum(distinct <= 2 * LEVELS), CUBIC_COLUMNS, CUBIC_FLAGS))
    yield from _joint_models(points, ranks[np.argsort(distinct, kind="stable")], cubic, units, rng)


def _curves(column: Ranking, units: Units) -> Iterator[Alternative]:
    """Functions of the ranks, all from one histogram: for a shift, a scale, a shape and a tail."""
    ranks, total = column.ranks, column.counts.sum()
    # The tails are halved from four bins' mass until they hold a few rows.
    tails = 4 / BINS / 2 ** np.arange(max(math.log2(total / BINS), 1))
    gaps = _widest_gaps(column, tails[0])
    bins = np.searchsorted(np.unique(np.r_[np.arange(BINS) / BINS, tails, 1 - tails, gaps]), ranks)
    bins = np.cumsum(np.diff(bins, prepend=bins[0]) > 0)  # This drops the empty bins.
    shares = np.bincount(bins, column.counts) / total
    middles = np.bincount(bins, column.counts * ranks) / total / shares
    histogram = cell_sums(units, bins.astype(np.uint8)[column.of_row], len(shares))
    scores = normal_quantiles(middles).astype(np.float32)[:, None]
    if len(shares) <= 2:  # On two values, a line takes any shape.
        yield Alternative(histogram @ scores, 3)
        return
    yield Alternative(histogram @ scores, 0.5)
    yield Alternative(histogram @ scores**2 / 2, NARROW / 2)
    for width, weights in SMOOTH_TESTS.items():
        centres = np.linspace(-LAST_PLACE, LAST_PLACE, round(2 * LAST_PLACE / width) + 1)
        exponents = -np.square((LAST_PLACE * np.tanh(scores / 2) - centres) / width) / 2
        bumps = np.exp(np.maximum(exponents, SMALLEST_EXPONENT), dtype=np.float32)
        components, equal = _components(histogram @ bumps, units)
        yield Alternative(components, 0.5)
        yield from (Alternative(equal[:, :count], weight) for count, weight in weights.items())
    for cuts in np.r_[tails, 1 - tails], gaps:
        yield Alternative(histogram @ (middles[:, None] < cuts), sparse=NARROW / 2)


def _widest_gaps(column: Ranking, share: float) -> np.ndarray:
    """The rank of the widest gap within a share of each end, where a far group would begin."""
    below, total = column.counts.cumsum()[:-1], column.counts.sum()
    widths = np.diff(column.values / 2)
    ends = ((far >= SMALLEST_GROUP) & (far <= share * total) for far in (below, total - below))
    return np.array([below[near][widths[near].argmax()] / total for near in ends if near.any()])


def _components(sums: np.ndarray, units: Units) -> tuple[np.ndarray, np.ndarray]:
    """The features' principal components, largest first, and the same made equally large.

    Neyman's smooth tests take the first few of the latter. A kernel's own spectrum would spend most
    of the prior on what wider kernels cover.
    """
    components = sums @ np.linalg.eigh(sums.T @ sums)[1][:, ::-1]
    variances = score_variances(components, units)
    resolved = variances >= FAINTEST * variances.max()
    scales = np.sqrt(variances[0] / variances[resolved]).astype(np.float32)
    return components[:, resolved], components[:, resolved] * scales


def _ties(
    column: Ranking, observations: np.ndarray, origins: np.ndarray | None, most: int, units: Units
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
    sums = cell_sums(units, cells[column.of_row], count)
    yield Alternative(sums, 1, NARROW)
    doublings = np.log2(counts).astype(np.uint8)
    sums = cell_sums(units, doublings[column.of_row], int(doublings.max()) + 1)
    yield Alternative(sums.cumsum(1), sparse=NARROW)


def _joint_models(
    points: np.ndarray, ranks: np.ndarray, cubic: int, units: Units, rng: np.random.Generator
) -> Iterator[Alternative]:
    """Those of several columns, whose ranks are (d, n). The first `cubic` are taken in threes."""
    # Centres, whitening and partners are chosen from the design, which is some random observations.
    total = int(units.totals.sum())
    drawn = rng.choice(total, min(total, DESIGN_ROWS), replace=False)
    design = np.searchsorted(units.totals.cumsum(), drawn, "right")
    equal, local = np.full(len(design), 1 / len(design)), units.thinned(LOCAL_ROWS, rng)
    yield from _pair_tables(equal_bins(ranks[:PAIRED_COLUMNS], LEVELS), design, local)
    yield from _triples(ranks[:cubic], local, rng)
    scaling = Scaling.of(points[design], equal)
    if not len(scaling.varying):  # All but a few rows are equal.
        return
    bulk = Bulk.of(scaling(points[design]), equal)
    yield from _polynomials(lambda rows: scaling(points[rows]), bulk, units, rng)
    # Ranks even out skewed columns, and the values keep the shapes of clusters.
    for places, clusters in (
        (lambda rows: ranks[:, rows].T - 0.5, ()),
        (lambda rows: np.tanh(scaling(points[rows]) / 5), CLUSTERS),
    ):
        yield from _surfaces(places, places(design[:SURFACE_ROWS]), clusters, local, rng)


def _pair_tables(bins: np.ndarray, design: np.ndarray, units: Units) -> Iterator[Alternative]:
    """Tables of two columns, for a changed relation. Among many, each takes its closest partner."""
    pairs = list(itertools.combinations(range(min(len(bins), TABLED_COLUMNS)), 2))
    if len(bins) > TABLED_COLUMNS:
        # A relation that holds in only one sample shows in the pooled rows too.
        strengths = associations(bins[:, design], np.full(len(design), 1 / len(design)))
        pairs = sorted({(min(pair), max(pair)) for pair in enumerate(strengths.argmax(1))})
    for j, k in pairs:
        yield Alternative(cell_sums(units, LEVELS * bins[j] + bins[k], LEVELS**2), 1 / len(pairs))


def _triples(ranks: np.ndarray, units: Units, rng: np.random.Generator) -> Iterator[Alternative]:
    """Products of three columns' ranks, which show what no pair does, such as their parity."""
    if len(ranks) > 2:
        factors = np.array(list(itertools.combinations(range(len(ranks)), 3)))
        sums = _products(factors, lambda rows: 4 * ranks[:, rows].T - 2, units, rng)
        yield Alternative(sums, sparse=NARROW)


def _products(
    factors: np.ndarray, coordinates: RowCoordinates, units: Units, rng: np.random.Generator
) -> np.ndarray:
    """The sums of the product of the three coordinates that each row of `factors` names."""
    settings = [(part.T,) for part in in_parts(factors.astype(np.uint32), WIDTH)]
    units = units.thinned(WORK // len(settings), rng)
    return feature_sums(units, products, coordinates, settings)[:, : len(factors)]


def _polynomials(
    standardised: RowCoordinates, bulk: Bulk, units: Units, rng: np.random.Generator
) -> Iterator[Alternative]:
    """Shifts, a common shift or scale, and correlations, of the whitened columns."""

    def coordinates(rows: np.ndarray) -> np.ndarray:
        """Far rows are drawn in to the bulk's edge. The squared length and 1 follow."""
        white = bulk.whiten(standardised(rows))
        squares = np.vecdot(white, white)
        shrinkage = np.maximum(squares / bulk.reach**2, 1)
        return np.c_[white / np.sqrt(shrinkage)[:, None], squares / shrinkage, np.ones(len(rows))]

    d = len(bulk.mean)
    left, right = np.triu_indices(min(d, QUADRATIC_COLUMNS), 1)
    left, right = np.r_[: d + 1, left], np.r_[np.full(d + 1, d + 1), right]
    sums = _products(np.c_[left, right, np.full(len(left), d + 1)], coordinates, units, rng)
    linear, squared, crossed = np.hsplit(sums, [d, d + 1])
    yield Alternative(linear, 2)  # A shift is the commonest difference.
    yield Alternative(linear.sum(1, keepdims=True) / d**0.5, NARROW)
    yield Alternative(squared / (2 * d) ** 0.5, NARROW)
    yield Alternative(crossed, NARROW, 1)


def _surfaces(
    places: RowCoordinates,
    some: np.ndarray,
    clusters: tuple[int, ...],
    units: Units,
    rng: np.random.Generator,
) -> Iterator[Alternative]:
    """Gaussian kernels on `some` places, for local structure in all columns and in clusters."""
    if len(seeds := _spread_seeds(some, WIDTH // 2 - sum(clusters), rng)) < 2:
        return
    centres, _ = _k_means(seeds, some, 1)
    squares = np.array([np.square(centres - centre).sum(1) for centre in centres])
    np.fill_diagonal(squares, np.inf)
    spacings = np.full(len(centres), np.median(np.sqrt(squares.min(1))))
    parts = [(centres, spacings), *(_k_means(seeds[:count], some, 4) for count in clusters)]
    all_centres, radii = map(np.concatenate, zip(*parts, strict=True))
    by_width = _kernels(places, all_centres, radii, units)
    (narrow, cores), (wide, wholes) = (np.hsplit(sums, [len(centres)]) for sums in by_width)
    weight = 2 / some.shape[1]  # Kernels fill few dimensions well.
    yield Alternative(narrow, sparse=weight)
    _, equal = _components(wide, units)
    for divisor in 4, 2, 1:
        yield Alternative(equal[:, : len(centres) // divisor], weight)
    # A cluster's spread is a kernel on its core, less one on all of it. The range is about 1.
    slopes = (cores * wholes).sum(0) / (np.square(wholes).sum(0) + TINY)
    yield Alternative(3 * (cores - slopes * wholes), sparse=1)


def _kernels(
    places: RowCoordinates, centres: np.ndarray, radii: np.ndarray, units: Units
) -> list[np.ndarray]:
    """The sums of kernels on the centres, at each of `WIDTHS` times their radii."""
    twice = np.tile(padded(centres, WIDTH // 2, padded_columns(centres.shape[1])), (2, 1))
    widths = np.maximum(np.outer(WIDTHS, padded(radii, WIDTH // 2)), NARROWEST)
    setting = twice.astype(np.float32), widths.reshape(-1, 1).astype(np.float32) ** -2
    sums = feature_sums(units, kernels, places, [setting])
    return [half[:, : len(centres)] for half in np.hsplit(sums, 2)]


def _k_means(centres: np.ndarray, points: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The centres after Lloyd's steps, and their clusters' root mean squared distances from them.

    A cluster that loses all its rows is dropped.
    """
    for _ in range(steps):
        closeness = centres @ points.T - np.square(centres).sum(1)[:, None] / 2
        _, nearest, counts = np.unique(closeness.argmax(0), False, True, True)
        centres = np.array([np.bincount(nearest, column) / counts for column in points.T]).T
    squares = np.square(points - centres[nearest]).sum(1)
    return centres, np.sqrt(np.bincount(nearest, squares) / counts)


def _spread_seeds(points: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct rows, as k-means++ draws them. The first few of them are well spread too."""
    columns, squares, seeds = points.T.astype(np.float32, "C"), np.full(len(points), np.inf), [0]
    while len(seeds) < most:
        squares = np.minimum(np.square(columns - columns[:, seeds[-1], None]).sum(0), squares)
        if not (totals := squares.cumsum())[-1]:
            break
        seeds.append(int(np.searchsorted(totals, rng.random() * totals[-1], "right")))
    return points[seeds]
