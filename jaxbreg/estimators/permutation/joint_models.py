"""The test's models of several columns: polynomials, kernels and tables of pairs.

The numbers given to `Alternative` are prior weights. They share out the power, and cannot affect
the level. Each model is here for the kind of difference that its function's docstring names.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxbreg.data.ranks import associations, equal_bins
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.features import kernels, products
from jaxbreg.estimators.padded import in_parts, padded
from jaxbreg.estimators.permutation.evidence import Alternative, components, smooth_tests
from jaxbreg.estimators.permutation.unit_sums import WIDTH, RowCoordinates, UnitSums, padded_columns

DESIGN_ROWS = 2048  # Centres, whitening and pairs of columns are chosen from this many rows.
CENTRES, WIDTHS = WIDTH // 2, (0.7, 1.4)  # The widths are in distances between near centres.
SEGMENTS, SEGMENT_WIDTHS = (4, 8, 16), (0.7, 2.0)  # These widths are in a cluster's radius.
NARROWEST = 1e-3  # A narrower kernel is lost in float32's rounding.
LEVELS = 8  # A fine table has this many bins of each column, and a coarse one half as many.

# The remaining limits bound the work. Up to the first two, every pair gets a fine or coarse table.
FINE_COLUMNS, COARSE_COLUMNS = 3, 12
PAIRED_COLUMNS, QUADRATIC_COLUMNS = 512, 128  # These are searched for partners, and multiplied.
CUBIC_COLUMNS, CUBIC_FLAGS = 32, 80  # Products of three take more columns if those have few values.
LOCAL_ROWS = 400_000  # Only the linear and quadratic models read more rows.


def joint_models(
    points: np.ndarray,
    ranks: np.ndarray,
    distinct: np.ndarray,
    design: np.ndarray,
    summed: UnitSums,
    rng: np.random.Generator,
) -> Iterator[Alternative]:
    """For rows (n, any) whose varying columns have ranks (d, n), and `distinct` values each.

    `design` has the indices of up to `DESIGN_ROWS` random observations.
    """
    # Where columns are too many to combine, those with few values are likeliest to interact.
    order, thinned = np.argsort(distinct, kind="stable"), summed.thinned(LOCAL_ROWS)
    cubic = np.clip(np.count_nonzero(distinct <= LEVELS), CUBIC_COLUMNS, CUBIC_FLAGS)
    yield from _pair_tables(ranks[order[:PAIRED_COLUMNS]], design, thinned)
    yield from _triples(ranks[order[:cubic]], design, thinned)
    equal = np.full(len(design), 1 / len(design))
    scaling = Scaling.of(points[design], equal)
    if not len(scaling.varying):  # All but a few rows are equal.
        return
    bulk = Bulk.of(scaling(points[design]), equal)
    yield from _polynomials(lambda rows: scaling(points[rows]), bulk, summed)
    # Ranks even out skewed columns, and the values keep the shapes of clusters.
    for places, is_ranks in (
        (lambda rows: ranks[:, rows].T - 0.5, True),
        (lambda rows: np.tanh(scaling(points[rows]) / 5), False),
    ):
        some = places(design[: DESIGN_ROWS // 2])
        if len(seeds := _spread_seeds(some, CENTRES, rng)) < 2:
            continue
        # Kernels fill few dimensions well, so their weight falls with the columns.
        share = (1 if is_ranks else 2) / len(ranks)
        yield from (model.scaled(share) for model in _surfaces(places, some, seeds, thinned))
        if not is_ranks:
            yield _segments(places, some, seeds, thinned)


def _pair_tables(ranks: np.ndarray, design: np.ndarray, summed: UnitSums) -> Iterator[Alternative]:
    """Tables of two columns, for a changed relation. Among many, each takes its closest partner."""
    d, cells = len(ranks), equal_bins(ranks, LEVELS)
    partners = every = list(itertools.combinations(range(d), 2))
    if d > FINE_COLUMNS:
        # A relation that holds in only one sample shows in the pooled rows too.
        strengths = associations(cells[:, design], np.full(len(design), 1 / len(design)))
        partners = sorted({(min(pair), max(pair)) for pair in enumerate(strengths.argmax(1))})
    for pairs, step, weight in (
        (partners, 1, 0.2),
        (every if d <= COARSE_COLUMNS else partners, 2, 0.4),
    ):
        levels, bins = LEVELS // step, cells // step
        for j, k in pairs:
            sums = summed.of_cells(levels * bins[j] + bins[k], levels**2)
            yield Alternative(sums, weight / len(pairs))


def _triples(ranks: np.ndarray, design: np.ndarray, summed: UnitSums) -> Iterator[Alternative]:
    """Products of three columns' ranks, which show what no pair does, such as their parity."""
    if (d := len(ranks)) < 3:
        return
    spreads = np.maximum(ranks[:, design].std(1), 0.1)
    factors = np.array(list(itertools.combinations(range(d), 3)))
    sums = _products(factors, lambda rows: (ranks[:, rows].T - 0.5) / spreads, summed)
    yield Alternative(sums, sparse=0.1)


def _products(factors: np.ndarray, coordinates: RowCoordinates, summed: UnitSums) -> np.ndarray:
    """The sums of the product of the three coordinates that each row of `factors` names."""
    settings = [(part.T,) for part in in_parts(factors.astype(np.uint32), WIDTH)]
    return summed.of_features(products, coordinates, settings)[:, : len(factors)]


def _polynomials(
    standardised: RowCoordinates, bulk: Bulk, summed: UnitSums
) -> Iterator[Alternative]:
    """Linear and quadratic models of the whitened columns, for shifts, scales and correlations."""

    def coordinates(rows: np.ndarray) -> np.ndarray:
        """Far rows are drawn in to the bulk's edge, and coordinate d is the constant."""
        white = bulk.whiten(standardised(rows))
        distances = np.sqrt(np.vecdot(white, white))[:, None]
        return np.c_[white / np.maximum(distances / bulk.reach, 1), np.ones(len(rows))]

    d = len(bulk.mean)
    left, right = np.triu_indices(min(d, QUADRATIC_COLUMNS), 1)
    left, right = np.r_[:d, :d, left], np.r_[np.full(d, d), :d, right]
    sums = _products(np.c_[left, right, np.full(len(left), d)], coordinates, summed)
    linear, squares, crossed = np.hsplit(sums, [d, 2 * d])
    yield Alternative(linear, 0.6)
    yield Alternative(linear.sum(1, keepdims=True) / d**0.5, 0.08)
    yield Alternative(squares / 2**0.5, 0.2)
    yield Alternative(squares.sum(1, keepdims=True) / (2 * d) ** 0.5, 0.08)
    yield Alternative(crossed, 0.2, 0.3)


def _kernels(
    places: RowCoordinates, centres: np.ndarray, widths: np.ndarray, summed: UnitSums
) -> list[np.ndarray]:
    """Gaussian kernels on the centres, at each of two widths (2, centres)."""
    twice = np.tile(padded(centres, CENTRES, padded_columns(centres.shape[1])), (2, 1))
    precisions = np.maximum(padded(widths, 2, CENTRES).reshape(-1, 1), NARROWEST) ** -2
    setting = twice.astype(np.float32), precisions.astype(np.float32)
    sums = summed.of_features(kernels, places, [setting])
    return [half[:, : len(centres)] for half in np.hsplit(sums, 2)]


def _surfaces(
    places: RowCoordinates, some: np.ndarray, seeds: np.ndarray, summed: UnitSums
) -> Iterator[Alternative]:
    """Any one narrow kernel, and smooth mixes of wider ones, for local structure in all columns."""
    centres, _ = _k_means(seeds, some, 1)
    squares = np.array([np.square(centres - centre).sum(1) for centre in centres])
    np.fill_diagonal(squares, np.inf)
    widths = np.outer(WIDTHS, np.full(len(centres), np.median(np.sqrt(squares.min(1)))))
    narrow, wide = _kernels(places, centres, widths, summed)
    yield Alternative(narrow, sparse=0.3)
    yield from smooth_tests(components(wide, summed), {24: 1.0, 48: 1.0, 96: 0.4}, summed)


def _segments(
    places: RowCoordinates, some: np.ndarray, seeds: np.ndarray, summed: UnitSums
) -> Alternative:
    """The spread of any one cluster: a kernel on its core, less one on all of it."""
    clusterings = [_k_means(seeds[:count], some, 4) for count in SEGMENTS]
    centres, radii = map(np.concatenate, zip(*clusterings, strict=True))
    core, whole = _kernels(places, centres, np.outer(SEGMENT_WIDTHS, radii), summed)
    slopes = (core * whole).sum(0) / (np.square(whole).sum(0) + 1e-12)
    return Alternative(3 * (core - slopes * whole), sparse=0.4)  # The range is then about 1.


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
