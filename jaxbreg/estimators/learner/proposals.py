"""The terms to try next, from cheap statistics of a fit's residuals.

A candidate's cost is the length in nats of a code that names it among those like it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.data.ranks import TINY, Z, middle_ranks
from jaxbreg.estimators.learner.posterior import STRONG_EVIDENCE, Candidate, Posterior
from jaxbreg.estimators.learner.rows import TiledPool, single, sums_by_cell
from jaxbreg.estimators.learner.screens import (
    PAIR_BINS,
    best_intervals,
    edge_cost,
    find_direction,
    intervals,
    pair_gains,
    triple_gains,
)
from jaxbreg.estimators.learner.terms import boxes, bumps, monomials
from jaxbreg.estimators.learner.view import CLIPPED, LAST_PLACE, RANKED, Axis

#: Kernels on one axis have these widths, in its places. Those on several take only the wider ones.
WIDTHS = 0.5 ** np.arange(4)
#: A screen sums its features' separate gains, which together can be this many times as large.
OPTIMISM = 2
RANK_COST = 2  # A polynomial is likelier in the values than in the ranks, by this many nats.
MOST_MONOMIALS = 256  # A whole quadratic may have this many, since a trial's time is cubic in them.
MOST_CHOSEN = 64  # A sparse polynomial has at most this many, since one that long ends the search.
MOST_AXES = 136  # The time for triples grows as the cube of their number.


def simple_candidates(fit: Posterior) -> Iterator[Candidate]:
    """Lines, squares, and functions of one axis."""
    rows = fit.rows
    left, right = factors = _factors(rows)
    for system in rows.systems:
        yield from _polynomials(fit, system, *factors[:, left == 0])
    yield from _in_best_system(fit, *factors[:, left == right])
    (axis,) = _most_promising(fit, 1)
    yield from _of_axis(rows, axis, fit.cell_sums[:, axis.slot])

    def chi_square(axis: Axis) -> float:
        """Half of the χ² of its common values, less what noise gives."""
        excess, variance = fit.cell_sums[:, axis.slot, 2 * axis.common + 1]
        variance = variance * rows.dependence[axis.slot]
        return (excess**2 / (variance + 1) - 1).sum() / 2 - _noise(len(excess))

    # Many categories that each differ a little make no interval stand out.
    tied = [axis for axis in rows.columns if len(axis.knots) > 2]
    if tied and chi_square(axis := max(tied, key=chi_square)) > 0:
        values = axis.knots[axis.common]
        yield steps(axis, np.c_[values, values], axis.cost + 1)


def joint_candidates(fit: Posterior, rng: np.random.Generator) -> Iterator[Candidate]:
    """Functions of several columns. A new mix of them replaces any that the fit lacks."""
    rows, d = fit.rows, len(fit.rows.columns)
    if d < 2:
        return
    factors = _factors(rows)
    yield from _in_best_system(fit, *factors[:, factors[0] > 0])
    yield from _surfaces(rows, rows.columns, 0)

    axes = _most_promising(fit, MOST_AXES)
    smooth, rough = pair_gains(fit, axes)
    for pair, cost in _standing_out(smooth, axes, _noise(PAIR_BINS**2)):
        yield from _surfaces(rows, pair, cost)
    for pair, cost in _standing_out(rough, axes, _noise(PAIR_BINS**2)):
        yield _table(pair, [axis.bins(PAIR_BINS) for axis in pair], cost + 2)
    for triple, cost in _standing_out(triple_gains(fit, axes), axes, STRONG_EVIDENCE):
        yield _table(triple, [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in triple], cost + 1)

    direction, height = find_direction(fit, rng)
    cost = 1.5 * d + 1  # A direction takes d fitted numbers to name.
    stands_out = height > cost * fit.product_sums[CLIPPED, 1, 0, 0]
    if stands_out and (axis := rows.add_mix(rows.bulk.whitening @ direction, cost, fit.axes)):
        slopes, curvatures = sums_by_cell(rows.cells[axis.slot], fit.residuals[1:])
        yield from _of_axis(rows, axis, np.array([-slopes, curvatures]))


def steps(axis: Axis, bounds: np.ndarray, cost: float) -> Candidate:
    """On intervals (k, 2): spikes, point masses, far clusters and edges."""
    name = "steps in" if len(bounds) > 1 else "a step in"
    return Candidate(name, (axis,), boxes([axis.slot], bounds[:, None]), len(bounds), cost)


def _most_promising(fit: Posterior, count: int) -> list[Axis]:
    """The columns whose best step gains most, net of its cost."""
    rows, axes = fit.rows, fit.rows.columns
    if len(axes) <= count:
        return axes
    slots, longest = [axis.slot for axis in axes], max(len(axis.rows) for axis in axes)
    gains, _ = best_intervals(*fit.cell_sums[:, slots, :longest])
    net = gains / rows.dependence[slots] - [2 * edge_cost(axis) for axis in axes]
    return [axes[j] for j in np.argsort(-net, kind="stable")[:count]]


def _noise(features: int) -> float:
    """Noise gains half a nat a feature, and seldom this much more in all."""
    return Z * math.sqrt(features / 2)


def _factors(rows: TiledPool) -> np.ndarray:
    """The two factors (2, k) of each monomial, where 0 is the constant."""
    return np.array(np.triu_indices(len(rows.columns) + 1))[:, 1:]


def _in_best_system(fit: Posterior, left: np.ndarray, right: np.ndarray) -> list[Candidate]:
    """Quadratics are costly to try, so only the most promising system has any."""
    options = (list(_polynomials(fit, system, left, right)) for system in fit.rows.systems)
    return max(options, key=lambda some: max((c.gain for c in some), default=-np.inf))


def _polynomials(
    fit: Posterior, system: int, left: np.ndarray, right: np.ndarray
) -> Iterator[Candidate]:
    """The whole of a family of monomials if it stands out from noise, and its few best."""
    rows, (slopes, means, squares) = fit.rows, fit.product_sums[system][:, left, right]
    spreads = np.maximum(squares - means**2 / (fit.product_sums[system, 1, 0, 0] + TINY), 0)
    dependence = np.maximum(rows.dependence[left], rows.dependence[right])
    gains, size, is_linear = slopes**2 / (2 * spreads + 2) / dependence, len(left), not left[0]
    name = ("linear in" if is_linear else "quadratic in") + (
        " the ranks of" if system == RANKED else ""
    )

    def proposal(chosen: np.ndarray, cost: float) -> Candidate:
        cost += RANK_COST if system == RANKED else 0
        factors = left[chosen], right[chosen]
        axes = tuple(rows.columns[slot - 1] for slot in np.union1d(*factors) if slot)
        gain = OPTIMISM * gains[chosen].sum() - len(chosen) - cost
        return Candidate(name, axes, monomials(system, *factors), len(chosen), cost, gain)

    if gains.sum() - size / 2 > _noise(size) and (is_linear or size <= MOST_MONOMIALS):
        yield proposal(np.arange(size), 0 if is_linear else 1)
    # A subset costs the logarithm of the number like it, and half a nat for each member.
    order = np.argsort(-gains)[:MOST_CHOSEN]
    counts = np.arange(1, len(order) + 1)
    costs = np.cumsum(np.log((size + 1 - counts) / counts) + 0.5) - 0.5 * is_linear
    net = np.cumsum(gains[order] - 2) - costs
    if net.max() > 0 or is_linear:
        yield proposal(np.sort(order[: net.argmax() + 1]), costs[net.argmax()])


def _of_axis(rows: TiledPool, axis: Axis, cells: np.ndarray) -> Iterator[Candidate]:
    """Steps, and the two most promising widths of curve, from one axis's `cell_sums`."""
    (interval_gain,), _ = best_intervals(*cells[:, None])
    ranges, cost = intervals(axis, cells, sums_by_cell(rows.cells[axis.slot], rows.pool.counts))
    predicted = (1 + len(ranges) / 2) * interval_gain - cost
    yield steps(axis, axis.edges[ranges], cost)._replace(gain=predicted)

    # A curve's kernels lie about a width apart, and k of them can follow k − 1 cosines.
    spans = np.round(2 * LAST_PLACE / WIDTHS).astype(int)
    sizes = np.minimum(spans, max(len(axis.knots) - 1, 1))
    angles = np.outer(np.arange(1, sizes.max() + 1), np.pi * middle_ranks(axis.rows))
    waves, (excess, variance) = np.cos(single(angles)), cells[:, : len(axis.rows)]
    gains = np.cumsum((waves @ excess) ** 2 / (waves**2 @ variance + 1)) / 2
    predicted = OPTIMISM * (np.maximum(gains[sizes - 1], interval_gain) - sizes) - axis.cost
    for best in np.argsort(-predicted, kind="stable")[:2]:
        centres = np.linspace(-LAST_PLACE, LAST_PLACE, spans[best] + 1)[:, None]
        curve = _kernels(rows, [axis], WIDTHS[best], centres, axis.cost)
        yield curve._replace(gain=predicted[best])


def _surfaces(rows: TiledPool, axes: Sequence[Axis], cost: float) -> list[Candidate]:
    """Kernels on some rows, whose gain no screen predicts. Narrow ones cannot fill many axes."""
    axes = sorted(axes, key=lambda axis: axis.slot)
    places = rows.joined(view.places for view in rows.views)[:, rows.centres]
    centres = places[[axis.slot for axis in axes]].T.astype(float)
    widths = WIDTHS[: 3 if len(axes) <= 3 else 2 if len(axes) <= 8 else 1] * (len(axes) / 2) ** 0.5
    return [_kernels(rows, axes, width, centres, cost) for width in widths]


def _kernels(
    rows: TiledPool, axes: Sequence[Axis], width: float, centres: np.ndarray, cost: float
) -> Candidate:
    basis = bumps(len(rows.dependence), [axis.slot for axis in axes], width, centres)
    # Choosing among the widths costs about a nat.
    return Candidate(f"kernels of width {width:.2g} in", tuple(axes), basis, len(centres), cost + 1)


def _table(axes: Sequence[Axis], bins: Sequence[np.ndarray], cost: float) -> Candidate:
    """A step on each joint bin of two or three axes, given the bin of each of their cells."""
    sides = [
        itertools.pairwise(np.unique([-np.inf, *axis.edges[1:-1][np.diff(of_cell) > 0], np.inf]))
        for axis, of_cell in zip(axes, bins, strict=True)
    ]
    bounds = np.array(list(itertools.product(*sides)))
    basis = boxes([axis.slot for axis in axes], bounds)
    in_order = tuple(sorted(axes, key=lambda axis: axis.slot))
    return Candidate("a table of", in_order, basis, len(bounds), cost)


def _standing_out(
    gains: np.ndarray, axes: list[Axis], noise: float
) -> Iterator[tuple[list[Axis], float]]:
    """The pair or triple of axes with the largest gain and its cost, if it gains beyond noise."""
    best = [axes[i] for i in np.unravel_index(gains.argmax(), gains.shape)]
    # The axes have this prior probability in any order.
    cost = sum(axis.cost for axis in best) - math.log(math.factorial(len(best)))
    if gains.max() > cost + noise:
        yield best, cost
