"""The intervals, pairs, triples and directions in which a fit's residuals have most structure."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.data.ranks import ROUNDING, TINY, pair_sums
from jaxbreg.estimators.learner.posterior import STRONG_EVIDENCE, Posterior
from jaxbreg.estimators.learner.rows import single, total
from jaxbreg.estimators.learner.view import FADED, KNOTS, Axis
from jaxbreg.estimators.padded import padded

MOST_STEPS = 8  # A term has steps on at most this many intervals.
#: The scan tries intervals of these numbers of cells, and the best is then refined.
SPANS = np.unique(np.sqrt(2 ** np.arange(2 * math.log2(KNOTS) + 1)).astype(int))
LEAST_COUNT = 0.01  # An interval expects this many more rows, so that its likelihood is finite.
PAIR_BINS = 8
#: A table's smooth part is that in the lower half of the harmonics of its bins.
HARMONICS = np.cos(
    np.outer(np.arange(PAIR_BINS // 2) + 1, np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS
)
#: The search for a direction has a start at each frequency, in radians a standard deviation.
FREQUENCIES = np.geomspace(1, 3, 72)[:, None]
#: It takes this many steps on the head of the rows, and then two on all the rows.
ROUGH_STEPS = 14
DAMPING = 0.3  # It keeps the iteration from swinging between two points.


def edge_cost(axis: Axis) -> float:
    """The nats that name one of an axis's edges."""
    return math.log(len(axis.knots) + 1)


def best_intervals(excess: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One Newton step's gain on a good interval of each axis (A, cells), and where it ends."""
    excess, variance = (part.cumsum(1).astype(np.float32) for part in (excess, variance))
    whole = variance[:, -1:] + np.float32(ROUNDING)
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
        sums += np.outer([-1, 0, 1, -1], sums[1] * sums[0].sum() / (sums[1].sum() + ROUNDING))
        sums[2:] = np.maximum(sums[2:], 0)
        (gain,), (end,) = best_intervals(sums[:1], sums[1:2])
        other = _best_end(sums, end, per_edge)
        low, high = sorted((other, _best_end(sums, other, per_edge)))
        is_one_cut = not per_edge[[low, high]].all()
        if is_one_cut and 2 * sums[1, low:high].sum() > sums[1].sum():  # Take the smaller side.
            low, high = (0, low) if per_edge[low] else (high, last)
        step_cost = per_edge[[low, high]].sum()
        if ranges and gain < step_cost + STRONG_EVIDENCE:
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
        for change, expected in (excess, np.abs(of_x)), (-excess, np.abs(of_y)):
            observed = np.maximum(expected + change + LEAST_COUNT, ROUNDING)
            gains = gains + observed * np.log(observed / (expected + LEAST_COUNT))
    return int(gains.argmax())


def pair_gains(fit: Posterior, axes: list[Axis]) -> np.ndarray:
    """The gains (2, d, d) in nats of the smooth part of each pair's table, and of all of it."""
    codes = fit.rows.bins(PAIR_BINS, axes)[1][[axis.slot for axis in axes]]
    bins, d = codes.max(1).astype(int) + 1, len(axes)
    slopes, curvatures = (pair_sums(codes, bins, part) for part in fit.residuals[1:])
    scaled = slopes / np.sqrt(curvatures + 1)

    tables = np.zeros((2, d * PAIR_BINS, d * PAIR_BINS))
    occur = np.flatnonzero(np.arange(PAIR_BINS) < bins[:, None])
    tables[:, occur[:, None], occur] = scaled, scaled**2 - curvatures / (curvatures + 1)
    scaled, excess = tables.reshape(2, d, PAIR_BINS, d, PAIR_BINS).swapaxes(2, 3)
    waves = 2 * HARMONICS @ scaled @ HARMONICS.T / PAIR_BINS
    gains = np.array([np.maximum(waves**2 - 1, 0).sum((2, 3)), excess.sum((2, 3))]) / 2
    return np.where(np.tri(d, dtype=bool), -np.inf, gains)


def triple_gains(fit: Posterior, axes: list[Axis]) -> np.ndarray:
    """The gain (d, d, d) of the product of three axes' signs, which shows parity."""
    rows, d = fit.rows, len(axes)
    slopes = single(fit.residuals[1, rows.head] * rows.head_factors)
    places = rows.joined(view.places for view in rows.views)
    places = places[:, rows.head][[axis.slot for axis in axes]]
    signs, products = single(np.where(places > 0, 1, -1)), np.zeros((d, d, d))
    for i in range(d - 2):
        later = signs[i + 1 :]
        products[i, i + 1 :, i + 1 :] = np.triu(later * (signs[i] * slopes) @ later.T, 1)
    return products**2 / (2 * (slopes @ slopes) + 2)


def find_direction(fit: Posterior, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """A whitened unit vector w at which |Σ slope · exp(iω w·z)|² peaks, and its height.

    This is projection pursuit by FastICA's fixed-point iteration (Hyvärinen, 1999), with a complex
    wave as its contrast. The residuals' shift and changes of spread are among its starts.
    """
    rows, d, moments = fit.rows, len(fit.rows.columns), fit.product_sums[FADED, 0]
    _, by_spread = np.linalg.eigh(moments[1 : d + 1, 1 : d + 1])
    starts = rng.standard_normal((len(FREQUENCIES), d))
    # The shift and the two changes of spread each start at a low, a middle and a high frequency.
    starts.reshape(3, -1, d)[:, :3] = [moments[0, 1 : d + 1], *by_spread.T[[0, -1]]]
    directions = _unit(padded(starts, len(starts), rows.slots - 1))
    faded = rows.joined(np.asarray(view.lifted)[FADED] for view in rows.views)
    slopes = fit.residuals[1]
    head = rows.tiled(faded[:, rows.head]), rows.tiled(slopes[rows.head] * rows.head_factors)
    for tiles in ROUGH_STEPS * [head] + 2 * [(rows.tiled(faded), rows.tiled(slopes))]:
        waves = partial(_waves, single(FREQUENCIES * directions / (2 * np.pi)))
        cosines, sines = total([*map(waves, *tiles)])
        real, imaginary = cosines[:, :1], sines[:, :1]
        heights = real**2 + imaginary**2
        moved = _unit(
            imaginary * cosines[:, 1:] - real * sines[:, 1:] + FREQUENCIES * heights * directions
        )
        sides = np.sign((moved * directions).sum(1, keepdims=True))
        directions = _unit(moved + DAMPING * sides * directions)
    return directions[heights.argmax(), :d], float(heights.max())


@partial(jit, serial=True)
def _waves(frequencies: Array, faded: Array, slopes: Array) -> list[Array]:
    """The sums of slope · (1, z) times the cosine, and the sine, of 2π frequency · z."""
    with_ones = jnp.where(jnp.arange(len(faded))[:, None] == 0, 1, faded)
    weighted, turns = stored(((with_ones * (slopes * faded[0])[None]).T, frequencies @ faded[1:]))
    return [_sine(turns + phase) @ weighted for phase in (0.25, 0)]


def _unit(directions: np.ndarray) -> np.ndarray:
    directions = directions + TINY
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _sine(turns: Array) -> Array:
    """Parabolic arcs in place of sin(2π turns), since XLA's sine is not vectorised."""
    rest = turns - jnp.floor(turns + 0.5)
    return 8 * rest * (1 - 2 * jnp.abs(rest))
