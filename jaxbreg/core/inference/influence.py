"""How far one outlier moves a fit, how much each row counts, and the paper's bias bound."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.arguments import Penalty, checked_share
from jaxbreg.core.inference.linearised import Arguments, Linearised, RowEffects
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.integrated import Nodes
from jaxbreg.core.numerics.arrays import MAX_WIDTH, aligned_empty, even_share, in_blocks
from jaxbreg.core.numerics.compiling import expecting_nans, is_eager, jit
from jaxbreg.core.numerics.linalg import matmul
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import Trace
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.sample import Rows, Sample, SampleLike, column_names, matched
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import RowTerms


class Influence(NamedTuple):
    """Derivatives in ε at 0, for the samples (1 − ε) p + ε δ(z_p) and (1 − ε) q + ε δ(z_q).

    Attributes:
        theta: of θ, a pytree like it, in natural units. NaN if the Hessian is singular.
        l1: of the L1 estimate. NaN for a single density.
        condition: the condition number of the score's Hessian in θ, on standardised data.
        status: CONVERGED at a regular minimum; RIDGE if the Hessian is singular or its condition
            number passes 1/√(machine epsilon); any other `Status` comes with NaN.
    """

    theta: Theta
    l1: Array
    condition: Array
    status: Array


@expecting_nans()
def influence(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: SampleLike,
    q: SampleLike | None = None,
    z_p: ArrayLike | None = None,
    z_q: ArrayLike | None = None,
    *,
    penalty: Penalty = None,
    matrix_free: bool = False,
) -> Influence:
    """The influence function, by automatic differentiation of the score.

    Works under `jit`, and under `vmap` over the outliers, which then share one Hessian.

    Args:
        theta: a minimum of the objective on `p` and `q`, or the `Fit` that found one.
        p, q: arrays or `Sample`s: data, or `populations`. A density takes no `q`.
        z_p, z_q: one point each, of shape () or (d,). None leaves that sample clean. For a
            regression, `p` and `q` are x and y, and these are the outlier's x and y.
        matrix_free: use Hessian-vector products alone, as it always does past 1,500 parameters.

    >>> p, q = jb.populations.normal(0, 1), jb.populations.normal(1, 1)
    >>> truth = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> far = jb.influence(jb.DensityPower(1), jb.GaussianDifference(), truth, p, q, 50.0, 50.0)
    >>> print(f"{far.l1:.2f} {far.condition:.0f}")
    -0.76 188
    """
    arguments = Arguments.checked(score, model, theta, p, q, penalty)
    outliers = checked_outliers(arguments, *_by_name(theta, p, z_p, z_q))
    return influence_at(Linearised.of(arguments.padded(), matrix_free), outliers)


@partial(jit, serial=True)
def influence_at(linear: Linearised, outliers: Sequence[Array | None]) -> Influence:
    """`influence`, from the part that does not depend on the outliers."""
    step, l1 = _joint_effect(linear, outliers)
    points = jnp.concatenate([z for z in outliers if z is not None])
    undefined = (
        jnp.isnan(points).any() | ~linear.minimum.problem.model.known_support.contains(points).all()
    )
    step = jnp.where(undefined, jnp.nan, step)
    status = first_of((undefined, Status.NON_FINITE), otherwise=linear.status)
    theta = jax.tree.map(lambda changes: changes[0], linear.in_natural_units(step))
    return Influence(theta, l1[0] * linear.l1_validity, linear.condition, status)


def _by_name(theta: Theta | Fit, p: SampleLike, *outliers: Any) -> list[ArrayLike | None]:
    """The outliers, with any row of a pandas frame in the order of the fit's columns, or of p's."""
    names = theta.columns if isinstance(theta, Fit) and theta.columns else column_names(p)
    return [
        np.array(matched(z.to_frame().T, names, "z"), float)[0]
        if hasattr(z, "loc") and z.ndim == 1
        else z
        for z in outliers
    ]


def checked_outliers(arguments: Arguments, *given: ArrayLike | None) -> list[Array | None]:
    """Each sample's outlier as an array of shape (1, d), or None."""
    like, model = arguments.samples[0].points, arguments.model
    is_regression = model.target.has_response
    if is_regression and any(z is None for z in given):
        raise ValueError(f"{model} is a regression: give the outlier's x as z_p, and its y as z_q.")
    if given[1] is not None and len(arguments.samples) == 1 and not is_regression:
        raise ValueError(f"{model} is a model of one sample: give it z_p and no z_q.")
    if all(z is None for z in given):
        raise ValueError("Give the outlier's position: z_p, z_q or both.")
    points = [None if z is None else jnp.atleast_1d(jnp.asarray(z, like.dtype)) for z in given]
    columns = [like.shape[1] - 1, 1] if is_regression else 2 * [like.shape[1]]
    for name, point, d in zip(("z_p", "z_q"), points, columns, strict=True):
        if point is not None and point.shape != (d,):
            raise ValueError(
                f"{name} must be one point of {d} columns, not shape {point.shape}. "
                "For many, use jax.vmap."
            )
    if is_regression:
        points = [jnp.concatenate([point for point in points if point is not None])]
    return [None if point is None else point[None] for point in points]


def _joint_effect(linear: Linearised, outliers: Sequence[Array | None]) -> tuple[Array, Array]:
    effects = [linear.effect(index, z) for index, z in enumerate(outliers) if z is not None]
    return jax.tree.map(lambda *parts: sum(parts), *effects)


class RowInfluence(NamedTuple):
    """An `Influence` for each sample, whose `theta` and `l1` have a leading axis of rows.

    A regression's rows are one sample, `x`.
    """

    x: Influence
    y: Influence | None = None


@expecting_nans()
def row_influence(
    score: Score,
    model: Model,
    fit: Fit,
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    of: Callable[[Theta], PyTree] | None = None,
    penalty: Penalty = None,
    matrix_free: bool = False,
) -> RowInfluence:
    """The influence function at each observed row, to find the rows that drive a fit.

    Dropping one of n equally weighted rows changes the estimate by about −influence / (n − 1).
    Rows of weight 0 get 0. The arguments are those that made `fit`, and `of` and `matrix_free`
    are as for `uncertainty`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> rows = jb.row_influence(score, model, jb.fit(score, model, x, y), x, y)
    >>> rows.y.l1.shape
    (1000,)
    """
    arguments = Arguments.checked(score, model, fit, x, y, penalty)
    linear, trace = Linearised.of(arguments.padded(), matrix_free), arguments.traced(of)
    counts = [len(sample.points) for sample in arguments.samples]
    length = linear.minimum.problem.samples.weights.shape[1]
    if is_eager((linear, trace)):
        # Each block repeats the solves, which are cheap only with the Hessian's inverse at hand.
        width = length if linear.inverse_hessian is None else even_share(length, MAX_WIDTH)
        blocks = (_of_rows(linear, trace, i, width) for i in range(math.ceil(max(counts) / width)))
        effects = _joined(blocks, width, counts)
    else:
        whole = zip(_of_rows(linear, trace, 0, length), counts, strict=True)
        effects = [jax.tree.map(itemgetter(slice(count)), rows) for rows, count in whole]
    return RowInfluence(
        *(Influence(theta, l1, linear.condition, linear.status) for theta, l1 in effects)
    )


@partial(jit, static_argnums=3, serial=True)
def _of_rows(linear: Linearised, of: Trace | None, index: Array, width: int) -> list[PyTree]:
    """For each sample, the effects on `of(θ)` and on L1 of one block of `width` rows."""

    def at(effects: RowEffects, rows: Array) -> tuple[PyTree, Array]:
        points, real = rows[:, :-1], (rows[:, -1] != 0).astype(rows.dtype)
        factors, l1 = jnp.vstack(effects.factors(points)), effects.l1(points)
        changes = matmul((factors * real[None]).T, effects.mixing.T)
        return jax.vmap(partial(linear.shaped_as, of))(changes), l1 * real * linear.l1_validity

    tiles = dataclasses.replace(linear.minimum.problem.samples, width=width)
    return [
        in_blocks(partial(at, effects), jnp.column_stack(tiles.tile(sample, index)))
        for sample, effects in enumerate(linear.row_effects(of))
    ]


def _joined(blocks: Iterable[list[PyTree]], width: int, counts: Sequence[int]) -> list[PyTree]:
    """So many rows of each sample. NumPy's large arrays fill several times faster than XLA's."""
    joined: list[PyTree] = []

    def allocate(count: int, part: Array) -> np.ndarray:
        return aligned_empty((count, *part.shape[1:]), part.dtype)

    def fill(first: int, whole: np.ndarray, part: Array) -> None:
        rows = whole[first : first + width]
        rows[:] = np.asarray(part)[: len(rows)]

    for index, block in enumerate(blocks):
        if not joined:
            sized = zip(counts, block, strict=True)
            joined = [jax.tree.map(partial(allocate, count), rows) for count, rows in sized]
        jax.tree.map(partial(fill, index * width), joined, block)
    return jax.device_put(joined)


def bias_bound(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: SampleLike,
    q: SampleLike,
    z_p: ArrayLike | None = None,
    z_q: ArrayLike | None = None,
    *,
    contamination: ArrayLike,
    penalty: Penalty = None,
) -> Array:
    """The paper's first-order bound on how far a share ε of outliers moves L1 through θ.

    It is b_diff = ε ∫ |IF · ∂f| dx for a difference, in up to 20 columns, and
    b_ratio = ε E_q |IF · ∂r| for a ratio. The other arguments are as for `influence`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> fit = jb.fit(score, model, x, y)
    >>> print(jb.bias_bound(score, model, fit, x, y, z_q=-9.0, contamination=0.01) > 2)
    True
    """
    if model.target.samples == 1:
        raise ValueError(f"{model} is a model of one sample, and so has no L1 to bound.")
    arguments = Arguments.checked(score, model, theta, p, q, penalty)
    share, outliers = (
        checked_share(contamination),
        checked_outliers(arguments, *_by_name(theta, p, z_p, z_q)),
    )
    return share * _bias_rate(Linearised.of(arguments.padded()), outliers)


@partial(jit, serial=True)
def _bias_rate(linear: Linearised, outliers: Sequence[Array | None]) -> Array:
    _, _, model, frame, samples, *_ = linear.minimum.problem
    assert frame is not None
    if model.target.per_volume:
        nodes = Nodes(support=model.known_support).second(samples, bulks_of(samples))
        points, weights = nodes.nodes()
        weights *= jnp.exp(nodes.log_volume)
    else:
        points, weights = samples.rows()[1]

    def values(step: Array) -> Array:
        g = values_at(model, frame, linear.minimum.moved(step), points)
        return model.target.in_natural_units(g, frame).value

    step = _joint_effect(linear, outliers)[0][0]
    _, change = jax.jvp(values, (jnp.zeros_like(step),), (step,))
    return (weights * jnp.abs(change)).sum() * linear.l1_validity


@expecting_nans()
def row_weights(
    score: Score, model: Model, fit: Fit, x: SampleLike, y: SampleLike | None = None
) -> Array:
    """Each row's weight in the fit of a density or a regression. Outliers get nearly 0.

    It is the factor on the gradient of the row's log-likelihood in the estimating equation, scaled
    to a mean of 1. The arguments are those that made `fit`. Returns (n,), or (R, n) for a batch.

    >>> score, model, spoilt = jb.Gamma(0.5), jb.Gaussian(), np.append(x, 9.0)
    >>> print(jb.row_weights(score, model, jb.fit(score, model, spoilt), spoilt)[-1].round(3))
    0.0
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"row_weights takes what jb.fit returns, not a {type(fit).__name__}.")
    arguments = Arguments.checked(score, model, fit, x, y, None, fit.status.ndim > 0)
    if model.target.samples == 2 or model.signed or score.is_local:
        raise ValueError(
            f"{type(score).__name__} on {model} weighs no likelihood. Use jb.row_influence."
        )
    if fit.status.ndim or not is_eager(arguments):
        return _row_weights(arguments.score, fit, *arguments.samples)
    padded = _row_weights(arguments.score, fit, *arguments.padded().samples)
    return jax.device_put(np.asarray(padded)[: len(arguments.samples[0].points)])


@jit
def _row_weights(score: Score, fit: Fit, sample: Sample) -> Array:
    if fit.status.ndim:
        return jax.vmap(lambda fit, sample: _row_weights(score, fit, sample))(fit, sample)
    rows = Rows.of(sample)
    problem = Problem(score, None, fit.model, fit.frame, Tiles.of([rows]))
    (term,) = problem.terms()

    def slopes(z: Array) -> Array:
        """The derivative of each row's term in log g at that row."""
        g, zero = problem.evaluate(fit.standard_theta, z), jnp.zeros((), z.dtype)

        def raised(log: Array) -> Array:
            moved = g.times_exp(log)
            return term(moved._replace(base=g.base) if isinstance(g, RowTerms) else moved)

        return jax.jvp(raised, (zero,), (zero + 1,))[1]

    weights = in_blocks(slopes, fit.frame.standardise(rows.points))
    return jnp.where(rows.weights != 0, weights / (weights @ rows.weights), 0)
