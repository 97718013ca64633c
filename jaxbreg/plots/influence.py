"""Plots of influence functions."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxbreg.core.arguments import Penalty, bind
from jaxbreg.core.inference.influence import Influence, influence
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.status import require_minimum
from jaxbreg.core.tiles import Tiles
from jaxbreg.plots.axes import new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_influence(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: Sample | ArrayLike,
    q: Sample | ArrayLike | None = None,
    *,
    outlier_in: str = "p",
    z: ArrayLike | None = None,
    at: ArrayLike | None = None,
    ax: "Axes | None" = None,
    penalty: Penalty = None,
) -> "Axes":
    """The influence on each parameter and on L1, against the position of one outlier.

    For a regression, on any number of columns, it is drawn against the outlier's response.

    Args:
        theta, p, q: as for `influence`, on one column.
        outlier_in: "p" or "q".
        z: the positions, shape (m,); by default five standard deviations either side of the data.
        at: the x of a regression's outlier; by default each column's upper quartile.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> len(jb.plot_influence(score, model, jb.fit(score, model, x, y), x, y).get_legend().texts)
    4
    """
    if outlier_in not in ("p", "q"):
        raise ValueError(f'outlier_in must be "p" or "q", not {outlier_in!r}.')
    effect = partial(influence, score, model, theta, p, q, penalty=penalty)
    z, is_regression = _positions(model, p, q, z), model.target.has_response
    if is_regression:
        at = _upper_quartiles(as_sample(p)) if at is None else at
        effect, outlier_in = partial(effect, z_p=at), "q"
    curves = _curves(effect, "z_" + outlier_in, z)
    ax = ax or new_axes()
    for path, leaf in jax.tree.leaves_with_path(curves.theta):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "theta"
        for index in np.ndindex(leaf.shape[1:]):
            label = f"{name}{list(index) or ''}".replace("$", r"\$")
            ax.plot(z, np.asarray(leaf)[:, *index], label=label)
    if model.target.samples == 2:
        ax.plot(z, curves.l1, "k--", label="L1")
    ax.set(xlabel=f"outlier in {'y' if is_regression else outlier_in}", ylabel="influence")
    ax.grid(color="gainsboro")
    ax.legend(handles=ax.lines, fontsize="small")
    return ax


def plot_influence_surface(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: Sample | ArrayLike,
    q: Sample | ArrayLike,
    *,
    of: str = "theta",
    z: ArrayLike | None = None,
    ax: "Axes | None" = None,
    penalty: Penalty = None,
) -> "Axes":
    """The influence over the plane of (z_p, z_q): the norm of θ's, or with `of="l1"`, L1's.

    The other arguments are as for `plot_influence`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> jb.plot_influence_surface(score, model, jb.fit(score, model, x, y), x, y).get_ylabel()
    'outlier in q'
    """
    if of not in ("theta", "l1"):
        raise ValueError(f'of must be "theta" or "l1", not {of!r}.')
    if model.target.samples == 1:
        raise ValueError(f"{model} is a model of one sample. Use plot_influence.")
    z = _positions(model, p, q, z)
    effect = partial(influence, score, model, theta, p, q, penalty=penalty)
    # The two outliers' influences add.
    in_p, in_q = (
        np.column_stack([leaf.reshape(len(z), -1) for leaf in jax.tree.leaves(getattr(curves, of))])
        for curves in (_curves(effect, key, z) for key in ("z_p", "z_q"))
    )
    joint = in_p[None] + in_q[:, None]
    ax = ax or new_axes()
    from matplotlib import colors

    if of == "l1":
        heights, label, palette = joint[..., 0], "influence on L1", "RdBu_r"
    else:
        heights, label, palette = np.linalg.norm(joint, axis=-1), "‖influence on θ‖", "viridis"
    sizes = np.abs(heights[np.isfinite(heights)])
    top, typical = sizes.max(), np.quantile(sizes, 0.75)
    bottom = -top if of == "l1" else 0
    scale = colors.Normalize(bottom, top)
    # An unbounded influence would leave all but one edge blank on a linear scale.
    if top > 20 * typical > 0:
        scale = colors.SymLogNorm(typical / 10, 1, bottom, top)
    mesh = ax.pcolormesh(z, z, heights, norm=scale, cmap=palette)
    ax.figure.colorbar(mesh, ax=ax, label=label)
    ax.set(xlabel="outlier in p", ylabel="outlier in q")
    return ax


def _positions(
    model: Model, p: Sample | ArrayLike, q: Sample | ArrayLike | None, z: ArrayLike | None
) -> np.ndarray:
    model, samples = bind(model, p, q)
    if model.target.has_response:
        samples = (Sample(samples[0].points[:, -1:], samples[0].given_weights),)
    if samples[0].points.shape[1] != 1:
        raise ValueError("Influence plots are for one column. For more, vmap jb.influence.")
    if z is not None:
        return np.asarray(z, float).ravel()
    bulks = jit(bulks_of)(Tiles.of([Rows.of(sample) for sample in samples]))
    ends = np.concatenate(
        [bulk.centre + side * 5 * bulk.factor[0] for bulk in bulks for side in (-1, 1)]
    )
    even = np.linspace(ends.min(), ends.max(), 201)
    (column,) = model.known_support.columns
    inside = np.unique(column.nearest(jnp.asarray(even)))
    # A density may be infinite at the end of an interval.
    return inside if column.is_discrete else even[np.isin(even.astype(inside.dtype), inside)]


def _upper_quartiles(x: Sample) -> np.ndarray:
    real = np.asarray(x.weights) > 0
    points, weights = np.asarray(x.points, float)[real], np.asarray(x.weights)[real]
    return np.quantile(points, 0.75, 0, weights=weights, method="inverted_cdf")


def _curves(effect: Callable[..., Influence], key: str, z: np.ndarray) -> Influence:
    curves = jax.vmap(lambda z: effect(**{key: z}))(z)
    require_minimum(curves.status[0])
    return curves
