"""The intervals of an axis on which the residuals stand out most, from sums over its cells."""

import numpy as np

from jaxbreg.estimators.learner.axes import CELLS, Axis

MOST_STEPS = 8
PER_STEP = 1.5  # Each step costs this many nats more, since smooth differences are commoner.
FURTHER_GAIN = 3  # A further step must gain this many nats beyond its cost.
#: The scan tries intervals of these numbers of cells, and the best is then refined.
SPANS = np.unique(np.geomspace(1, CELLS / 2, 14).astype(int))


def edge_cost(axis: Axis) -> float:
    """Neighbouring knots make like steps, so an edge costs less than a choice among them all."""
    return 0.75 * np.log(len(axis.knots) + 1)


def best_intervals(excess: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One Newton step's gain on a good interval of each axis (A, cells), and where it ends."""
    excess, variance = (part.cumsum(1).astype(np.float32) for part in (excess, variance))
    whole = variance[:, -1:] + np.float32(1e-9)
    gains = np.square(excess) / (2 * (variance - variance * variance / whole) + 2)
    for span in SPANS[excess.shape[1] > SPANS]:
        inside = variance[:, span:] - variance[:, :-span]
        of_span = np.square(excess[:, span:] - excess[:, :-span])
        of_span /= 2 * (inside - inside * inside / whole) + 2
        np.maximum(gains[:, span:], of_span, out=gains[:, span:])
    return gains.max(1), gains.argmax(1) + 1


def intervals(axis: Axis, cells: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, float]:
    """The best range of cells and any others that gain more than their cost, and that cost.

    `cells` has each one's excess of x over what a fit expects, and its variance. `observed` has its
    counts of x and of y.
    """
    (excess, variance), last = cells, len(axis.rows)
    sums = np.stack([excess, variance, observed[0] - excess, observed[1] + excess])[:, :last]
    per_edge = edge_cost(axis) * np.isfinite(axis.edges)
    ranges: list[tuple[int, int]] = []
    cost = axis.cost
    while len(ranges) < MOST_STEPS:
        # Refit the constant on the rows that are left.
        sums += np.outer([-1, 0, 1, -1], sums[1] * sums[0].sum() / (sums[1].sum() + 1e-9))
        sums[2:] = np.maximum(sums[2:], 0)
        (gain,), (end,) = best_intervals(sums[:1], sums[1:2])
        other = _best_end(sums, end, per_edge)
        low, high = sorted((other, _best_end(sums, other, per_edge)))
        is_one_cut = not per_edge[[low, high]].all()
        if is_one_cut and 2 * sums[1, low:high].sum() > sums[1].sum():  # Take the smaller side.
            low, high = (0, low) if per_edge[low] else (high, last)
        step_cost = PER_STEP + per_edge[[low, high]].sum()
        if ranges and gain < step_cost + FURTHER_GAIN:
            break
        ranges.append((low, high))
        cost += step_cost
        sums[:, low:high] = 0
    return np.array(ranges), cost


def _best_end(sums: np.ndarray, start: int, per_edge: np.ndarray) -> int:
    """The other end of the best interval from `start`.

    It maximises the binomial likelihood, since a Newton step understates what one stray row costs
    in an interval that is otherwise pure.
    """
    below = np.c_[np.zeros(3), sums[[0, 2, 3]].cumsum(1)]
    inside = (below - below[:, start, None]) * np.sign(np.arange(below.shape[1]) - start)
    gains = -per_edge
    for excess, of_x, of_y in inside, below[:, -1:] - inside:
        for change, expected in (excess, np.abs(of_x) + 0.01), (-excess, np.abs(of_y) + 0.01):
            observed = np.maximum(expected + change, 1e-9)
            gains = gains + observed * np.log(observed / expected)
    return int(gains.argmax())
