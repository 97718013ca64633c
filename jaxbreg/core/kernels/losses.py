"""Distances between two samples, as smooth functions of their points and weights."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxbreg.core.arguments import as_samples, checked_penalty, checked_samples
from jaxbreg.core.fit import fit_with_derivatives
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.calculus import defined_where
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.outlyingness import FAR, Margins
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import DensityPower, Logistic, Score
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.tiles import Tiles, pad

CENTRES, WIDTH, RATIO_RIDGE = 24, 0.7, 1e-4  # The fitted losses share these defaults.
#: Two bulks this many standard deviations apart no longer overlap.
APART = 4.0
CONVEX = Newton(radius=10.0)
# The MMD's widths are in units of y's typical distance from its mean. These three numbers were
# chosen on the problems of `scripts/run.py kernels losses`, with other seeds than it reports.
NARROW, BROAD = 0.21, 0.7
BROAD_WEIGHT = 8.0  # It is divided by the columns, since in many the narrow kernel says less.
OUTLYING = 5.0  # A value so many standard deviations out does not count towards its column's unit.
BLOCK_ROWS = 256  # The pairs of so many rows are held at once.
NO_DENSITY = 1e-12  # This keeps a ratio's slope finite in float32, at a row far from all others.


def l1_loss(
    x: ArrayLike | Sample,
    y: ArrayLike | Sample,
    *,
    centres: int = CENTRES,
    width: float | Array = WIDTH,
    penalty: float | Array = RATIO_RIDGE,
) -> Array:
    """An estimate of ∫|p − q| that works under `jit`, `grad`, `vmap` and `scan`.

    It fits a kernel log-ratio under the logistic score. Nothing is chosen by a search, so the
    estimate is a smooth function of the points and the weights, and does not depend on their units.
    Detail much finer than the kernels is not seen. To train a generator, use `mmd_loss`.

    Args:
        x, y: arrays of shape (n,) or (n, d), or `Sample`s.
        centres: how many kernels to spread over the bulk of the two samples.
        width: the kernels', in √d robust standard deviations. Narrower ones see finer detail.
        penalty: the ridge.

    >>> value, slope = jax.value_and_grad(lambda shift: jb.l1_loss(x + shift, y))(0.0)
    >>> print(f"{value:.1f} {slope:.1f}")
    0.8 -0.7
    """
    return _ratio_losses(_checked(x, y), centres, width, penalty)[0]


def kl_loss(
    x: ArrayLike | Sample,
    y: ArrayLike | Sample,
    *,
    centres: int = CENTRES,
    width: float | Array = WIDTH,
    penalty: float | Array = RATIO_RIDGE,
) -> Array:
    """An estimate of KL(p‖q) in nats, as for `l1_loss`. Outliers in y add only a constant to it.

    >>> print(f"{jb.kl_loss(x, y):.1f}")
    0.6
    """
    return _ratio_losses(_checked(x, y), centres, width, penalty)[1]


def l2_loss(
    x: ArrayLike | Sample,
    y: ArrayLike | Sample,
    *,
    centres: int = CENTRES,
    width: float | Array = WIDTH,
    penalty: float | Array = 1e-2,
) -> Array:
    """An estimate of √∫(p − q)² in the data's units, for a few columns. See `l1_loss`.

    >>> print(f"{jb.l2_loss(x, y):.1f}")
    0.4
    """
    return _l2(_checked(x, y), centres, width, penalty)


def _checked(x: ArrayLike | Sample, y: ArrayLike | Sample) -> Sequence[Sample]:
    samples = checked_samples(*as_samples(x, y))
    return pad(samples, coarse=False) if is_eager(samples) else samples


@partial(jit, static_argnums=1, serial=True)
def _ratio_losses(
    samples: Sequence[Sample], count: int, width: float | Array, penalty: float | Array
) -> Array:
    rows, gap, _ = _standardised(samples)
    # No one-to-one map changes a ratio. The asinh brings long tails within the kernels' reach.
    joint, width = jnp.sqrt(1 + gap**2 / 4)[None], jnp.asarray(width, gap.dtype) * len(gap) ** 0.5
    rows = [Rows(jnp.arcsinh(z / joint) / width, weights) for z, weights in rows]
    centres = jnp.asarray(_spread_out(count, len(gap)), gap.dtype) / width

    def estimates(model: Model, theta: Theta, tiles: Tiles) -> Array:
        def terms(points: Array) -> Array:
            """Two terms that are never negative, whose means under p and q sum to L1 and KL."""
            log = model.evaluate(theta, points)[0]
            tilt = jnp.tanh(log / 2)
            return jnp.stack([jnp.abs(tilt), jax.nn.sigmoid(log) * log - tilt])

        return jnp.maximum(tiles.means(terms).sum(0), 0)

    l1, kl = _at_minimum(estimates, Logistic(), KernelRatio(centres, 1.0), penalty, rows)
    # Once the bulks part, no fit can tell how far. KL then goes on rising as it does for normals.
    return jnp.stack([l1, kl + jnp.maximum((gap * gap).sum() - APART**2, 0) / 2])


@partial(jit, static_argnums=1, serial=True)
def _l2(
    samples: Sequence[Sample], count: int, width: float | Array, penalty: float | Array
) -> Array:
    rows, gap, spread = _standardised(samples)
    width = jnp.asarray(width, gap.dtype) * len(gap) ** 0.5
    rows = [Rows(z / width, weights) for z, weights in rows]
    # Every other centre goes with each bulk.
    sides = np.resize([0.5, -0.5], (count, 1)).astype(gap.dtype)
    centres = (jnp.asarray(_spread_out(count, len(gap)), gap.dtype) + sides * gap[None]) / width
    penalty = penalty * (4 * math.pi) ** (-len(gap) / 2)  # Its unit is a squared kernel's integral.

    def norm(model: Model, theta: Theta, tiles: Tiles) -> Array:
        square = -Problem(DensityPower(1), None, model, None, tiles).loss(theta)
        return jnp.sqrt(jnp.maximum(square, jnp.finfo(gap.dtype).tiny))

    l2 = _at_minimum(norm, DensityPower(1), KernelDifference(centres, 1.0), penalty, rows)
    return l2 * jnp.exp(-jnp.log(spread * width).sum() / 2)


def _at_minimum(
    fn: Callable[[Model, Theta, Tiles], Array],
    score: Score,
    model: Model,
    penalty: float | Array,
    rows: Sequence[Rows],
) -> Array:
    samples = [Sample(points, weights) for points, weights in rows]
    fit = fit_with_derivatives(score, checked_penalty(penalty), model, CONVEX, samples, None)
    return defined_where(fit.converged, fn, model, fit.theta, Tiles.of(rows))


def _standardised(samples: Sequence[Sample]) -> tuple[list[Rows], Array, Array]:
    """The standardised rows, the gap from y's bulk to x's in those units, and the unit."""
    rows = [Rows.of(sample) for sample in samples]
    (x_centre, x_variance), (y_centre, y_variance) = map(_smooth_margins, rows)
    centre, variance = (x_centre + y_centre) / 2, (x_variance + y_variance) / 2
    spread = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    rows = [Rows((points - centre[None]) / spread[None], weights) for points, weights in rows]
    return rows, (x_centre - y_centre) / spread, spread


def _smooth_margins(rows: Rows) -> tuple[Array, Array]:
    """Each column's mean and variance under weights that fade with distance.

    Unlike a median, the fixed point is smooth in the points and in the weights.
    """
    median, spread = Margins.of(*lax.stop_gradient((rows.points.T, rows.weights)))
    unit, fade = jnp.where(spread > 0, spread, 1), 0.2
    z = jnp.clip((rows.points - median[None]) / unit[None], -FAR, FAR).T

    def improve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        mean, variance = state
        kept = jnp.exp(-fade / 2 * (z - mean[:, None]) ** 2 / variance[:, None])
        total, first, second = (matvec(kept * z**k, rows.weights) for k in range(3))
        mean = first / total
        # The floor keeps a column of many ties from shrinking onto them.
        return (mean, jnp.maximum((1 + fade) * (second / total - mean**2), 0.25)), None

    (mean, variance), _ = lax.scan(improve, (0 * unit, 0 * unit + 1), length=20)
    return median + unit * mean, variance * spread**2


def _spread_out(count: int, d: int) -> np.ndarray:
    """Quasi-random points (count, d) of N(0, 1.5²), from the generalised golden ratio."""
    if not isinstance(count, numbers.Integral) or count < 2:
        raise ValueError(f"centres must be a whole number, 2 or more, not {count!r}.")
    root = 2.0
    for _ in range(50):
        root = (1 + root) ** (1 / (d + 1))
    ranks = np.outer(np.arange(1, count + 1), root ** -np.arange(1.0, d + 1)) % 1
    levels = (ranks.argsort(0).argsort(0) + 0.5) / count
    return np.vectorize(NormalDist(0, 1.5).inv_cdf)(levels)


def mmd_loss(x: ArrayLike | Sample, y: ArrayLike | Sample) -> Array:
    """A loss that trains a generator of x towards the data y, under `jit`, `grad` and `vmap`.

    It adds two maximum mean discrepancies. A broad kernel's moves mass over any distance. A narrow
    kernel's has its witness p − q divided by p + q, so that stray rows and missed clusters count.
    The loss is about 0 for one law. Each column's unit comes from y, and has no derivative.

    Args:
        x, y: arrays of shape (n,) or (n, d), or `Sample`s.

    >>> value, slope = jax.value_and_grad(lambda shift: jb.mmd_loss(x + shift, y))(0.0)
    >>> print(f"{value:.0f} {slope:.0f}")
    5 -9
    """
    return _mmd(_checked(x, y))


@partial(jit, serial=True)
def _mmd(samples: Sequence[Sample]) -> Array:
    x, y = map(Rows.of, samples)
    mean, variance = _bulk(y)
    # A column in which y is constant has no unit of its own, so it takes the others' mean.
    columns, total = len(variance), variance.sum()
    unit = jnp.sqrt(jnp.where(variance > 0, variance * columns, jnp.where(total > 0, total, 1)))

    x, y = (Rows((points - mean[None]) / unit[None], weights) for points, weights in (x, y))
    # Measured from one of its own rows, a far x keeps its short distances in float32.
    origin = lax.stop_gradient(x.points[jnp.abs(x.points).sum(1).argmin()])
    p_at_x, within_x = _within(Rows(x.points - origin[None], x.weights), samples[0].given_size)
    q_at_y, within_y = _within(y, samples[1].given_size)
    q_at_x, p_at_y, across = _kernel_means(x, y, same=False)
    # Both are 1 for one law. Under logarithms, a generator cannot give up one for the other.
    precision = x.weights @ (2 * q_at_x / (p_at_x + q_at_x + NO_DENSITY))
    recall = y.weights @ (2 * p_at_y / (p_at_y + q_at_y + NO_DENSITY))
    narrow = -jnp.log(precision + NO_DENSITY) - jnp.log(recall + NO_DENSITY)
    broad = x.weights @ (within_x - 2 * across) + y.weights @ within_y
    return jnp.maximum(narrow + BROAD_WEIGHT / columns * broad, 0)


def _bulk(rows: Rows) -> tuple[Array, Array]:
    """Each column's mean and variance by sigma clipping, without derivatives.

    The variance leaves out the value nearest the mean. So a column of mostly zeros, such as an
    image's edge, is measured by its other values, and does not outweigh all other columns.
    """
    points, weights = lax.stop_gradient(rows)

    def mean_of(values: Array, kept: Array) -> Array:
        total = weights @ kept.astype(weights.dtype)
        return weights @ jnp.where(kept, values, 0) / jnp.where(total > 0, total, 1)

    def clipped(_: Array, moments: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = jnp.square(points - moments[0][None]) <= OUTLYING**2 * moments[1][None]
        mean = moments[0] + mean_of(points - moments[0][None], kept)
        squares = jnp.square(points - mean[None])
        nearest = jnp.take_along_axis(points, squares.argmin(0, keepdims=True), 0)
        return mean, mean_of(squares, kept & (points != nearest))

    return lax.fori_loop(0, 3, clipped, (points[0], jnp.full_like(points[0], jnp.inf)))


def _within(rows: Rows, size: Array | None) -> tuple[Array, Array]:
    """The means of the narrow and the broad kernel at each row, over the other observations."""
    narrow, _, broad = _kernel_means(rows, rows, same=True)
    observation = rows.weights if size is None else jnp.minimum(1 / size, rows.weights)
    others = jnp.maximum(1 - observation, NO_DENSITY)
    return (narrow + (rows.weights - observation)) / others, broad / others


def _kernel_means(a: Rows, b: Rows, same: bool) -> tuple[Array, Array, Array]:
    """The narrow kernel's mean at a's rows and at b's, and the broad one's at a's.

    At distance 0 the narrow kernel is 1 and the broad one 0. In the `same` rows none meets itself.
    """
    count = len(a.weights)

    def block(part: tuple[Rows, Array]) -> tuple[Array, Array, Array]:
        (points, weights), indices = part
        squares = _squared_distances(points, b.points)
        narrow = jnp.square(1 / (1 + squares / NARROW**2))
        if same:
            narrow = jnp.where(indices[:, None] == jnp.arange(count)[None], 0, narrow)
        return narrow @ b.weights, weights @ narrow, -jnp.log(1 + squares / BROAD**2) @ b.weights

    if count <= BLOCK_ROWS:
        return block((a, jnp.arange(count)))

    def in_blocks(array: Array) -> Array:
        length = even_share(count, BLOCK_ROWS)
        padded = jnp.pad(array, [(0, -count % length)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, length, *array.shape[1:])

    def add(at_b: Array, part: tuple[Rows, Array]) -> tuple[Array, Array]:
        # The gradient computes each block again, and so stores none.
        at_a, of_block, broad = jax.checkpoint(block)(part)
        return at_b + of_block, jnp.stack([at_a, broad], 1)

    parts = jax.tree.map(in_blocks, (a, jnp.arange(count)))
    at_b, of_blocks = lax.scan(add, jnp.zeros_like(b.weights), parts)
    at_a, broad = of_blocks.reshape(-1, 2)[:count].T
    return at_a, at_b, broad


def _squared_distances(a: Array, b: Array) -> Array:
    """As one matrix product, whose derivative is also one."""
    left, right = (jnp.square(points).sum(1, keepdims=True) for points in (a, b))
    squares = matmul(
        jnp.hstack([-2 * a, left, jnp.ones_like(left)]),
        jnp.hstack([b, jnp.ones_like(right), right]).T,
    )
    return jnp.where(squares < 0, 0, squares)
