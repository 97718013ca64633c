"""The test's models of several columns: polynomials, kernels and tables of pairs.

The numbers given to `Alternative` are prior weights. They share out the power, and cannot affect
the level. Each model is here for the kind of difference that its function's docstring names.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.data.pairs import associations
from jaxbreg.data.ranks import equal_bins
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.features import kernels, products
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.permutation.alternative import Alternative, components, smooth_tests
from jaxbreg.estimators.permutation.centres import Clusters, spread_seeds
from jaxbreg.estimators.permutation.unit_sums import WIDTH, Coordinates, Tile, UnitSums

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
PADDED_COLUMNS = 16, 128, 512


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
        some = np.asarray(places(design[: DESIGN_ROWS // 2]))
        if len(seeds := spread_seeds(some, CENTRES, rng)) < 2:
            continue
        # Kernels fill few dimensions well, so their weight falls with the columns.
        share = (1 if is_ranks else 2) / len(ranks)
        yield from (model.scaled(share) for model in _surfaces(places, some, seeds, thinned))
        if not is_ranks:
            yield _segments(places, some, seeds, thinned)


def _padded_columns(d: int) -> int:
    return next((width for width in PADDED_COLUMNS if width >= d), -(-d // 1024) * 1024)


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

    def coordinates(rows: np.ndarray) -> np.ndarray:
        return padded((ranks[:, rows].T - 0.5) / spreads, len(rows), _padded_columns(d))

    factors = np.array(list(itertools.combinations(range(d), 3)))
    yield Alternative(_products(factors, coordinates, summed), sparse=0.1)


def _products(factors: np.ndarray, coordinates: Coordinates, summed: UnitSums) -> np.ndarray:
    """The sums of the product of the three coordinates that each row of `factors` names."""
    settings = [
        (padded(factors[first : first + WIDTH], WIDTH).T.astype(np.uint32),)
        for first in range(0, len(factors), WIDTH)
    ]
    return summed.of_features(_add_products, coordinates, settings)[:, : len(factors)]


def _polynomials(standardised: Coordinates, bulk: Bulk, summed: UnitSums) -> Iterator[Alternative]:
    """Linear and quadratic models of the whitened columns, for shifts, scales and correlations."""
    d = len(bulk.mean)
    width = _padded_columns(d + 1)
    # The floor keeps float32's rounding in exactly collinear columns from counting as data.
    bulk = bulk._replace(deviations=np.maximum(bulk.deviations, 1e-4))
    mean, whitening = padded(bulk.mean, width), padded(bulk.whitening, width, width)
    settings = [np.asarray(part, np.float32) for part in (mean, whitening, bulk.reach)]

    def coordinates(rows: np.ndarray) -> Array:
        z = np.clip(standardised(rows), -1e9, 1e9).astype(np.float32)
        return _whitened(padded(z, len(rows), width), *settings)

    constant, every = width - 1, np.arange(d)
    left, right = np.triu_indices(min(d, QUADRATIC_COLUMNS), 1)
    left, right = np.r_[every, every, left], np.r_[np.full(d, constant), every, right]
    sums = _products(np.c_[left, right, np.full(len(left), constant)], coordinates, summed)
    linear, squares, crossed = np.hsplit(sums, [d, 2 * d])
    yield Alternative(linear, 0.6)
    yield Alternative(linear.sum(1, keepdims=True) / d**0.5, 0.08)
    yield Alternative(squares / 2**0.5, 0.2)
    yield Alternative(squares.sum(1, keepdims=True) / (2 * d) ** 0.5, 0.08)
    yield Alternative(crossed, 0.2, 0.3)


def _kernels(
    places: Coordinates, centres: np.ndarray, widths: np.ndarray, summed: UnitSums
) -> list[np.ndarray]:
    """Gaussian kernels on the centres, at each of two widths (2, centres)."""
    columns = _padded_columns(centres.shape[1])
    twice = np.tile(padded(centres, CENTRES, columns), (2, 1))
    widths = np.maximum(padded(widths, 2, CENTRES).ravel(), NARROWEST)
    sums = summed.of_features(
        _add_kernels,
        lambda rows: padded(np.asarray(places(rows), np.float32), len(rows), columns),
        [(twice.astype(np.float32), widths.astype(np.float32))],
    )
    return [half[:, : len(centres)] for half in np.hsplit(sums, 2)]


def _surfaces(
    places: Coordinates, some: np.ndarray, seeds: np.ndarray, summed: UnitSums
) -> Iterator[Alternative]:
    """Any one narrow kernel, and smooth mixes of wider ones, for local structure in all columns."""
    clusters = Clusters.around(seeds, some, 1)
    widths = np.outer(WIDTHS, np.full(len(clusters.radii), clusters.spacing))
    narrow, wide = _kernels(places, clusters.centres, widths, summed)
    yield Alternative(narrow, sparse=0.3)
    identity = np.eye(CENTRES, dtype=np.float32)[None]
    (mixes,) = components(padded(wide, summed.length, CENTRES), identity, summed)
    yield from smooth_tests(mixes, {24: 1.0, 48: 1.0, 96: 0.4}, summed)


def _segments(
    places: Coordinates, some: np.ndarray, seeds: np.ndarray, summed: UnitSums
) -> Alternative:
    """The spread of any one cluster: a kernel on its core, less one on all of it."""
    clusterings = [Clusters.around(seeds[:count], some, 4) for count in SEGMENTS]
    centres, radii = map(np.concatenate, zip(*clusterings, strict=True))
    core, whole = _kernels(places, centres, np.outer(SEGMENT_WIDTHS, radii), summed)
    slopes = (core * whole).sum(0) / (np.square(whole).sum(0) + 1e-12)
    return Alternative(3 * (core - slopes * whole), sparse=0.4)  # The range is then about 1.


# The serial options leave this loop unvectorised on jax 0.10, and four times as slow.
@jit
def _add_kernels(sums: Array, tile: Tile, points: Array, centres: Array, widths: Array) -> Array:
    """Gaussian kernels at points (rows, d), with centres (features, d) and widths (features,)."""
    return tile.add(sums, kernels(points.T, centres, widths[:, None] ** -2).T)


@partial(jit, serial=True)
def _add_products(sums: Array, tile: Tile, points: Array, factors: Array) -> Array:
    """Products of three columns of the points, whose indices are `factors` (3, features)."""
    return tile.add(sums, products(points.T, factors).T)


@partial(jit, serial=True)
def _whitened(points: Array, mean: Array, whitening: Array, reach: Array) -> Array:
    """Whitened rows, with far ones drawn in to `reach`. The last column, padding, becomes 1."""
    white = (points - mean[None]) @ whitening
    white /= jnp.maximum(jnp.linalg.norm(white, axis=1, keepdims=True) / reach, 1)
    return jnp.where(jnp.arange(len(mean))[None] == len(mean) - 1, 1, white)
