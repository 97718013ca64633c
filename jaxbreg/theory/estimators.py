"""The paper's estimators that take more than one call of `fit`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.arguments import checked_method, checked_share, require_match
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import DensityPower, PseudoSpherical, Score, Tsallis
from jaxbreg.core.tiles import Tiles, pad


def two_stage(
    score: DensityPower | Tsallis,
    model: Model,
    x: Sample | ArrayLike,
    y: Sample | ArrayLike | None = None,
    **options: Any,
) -> Fit:
    """Theorem 3's route to the density-power fit of `Scaled(model)`: shape first, then scale.

    The shape minimises the pseudo-spherical score of the same α, and the scale is A / N.
    `x`, `y` and the `options` are as for `fit`, and apply to the shape.

    >>> fit = jb.two_stage(jb.DensityPower(1), jb.GaussianDifference(), x, y)
    >>> print(f"{fit.l1:.1f}")
    0.8
    """
    if not isinstance(score, DensityPower | Tsallis):
        raise TypeError(f"Theorem 3 is about the density-power score, not {score!r}.")
    require_match(score, model)
    if model.target.by_row:
        raise ValueError(f"Theorem 3 needs one N for all rows. Fit jb.Scaled({model}) directly.")
    shape = fit(PseudoSpherical(score.alpha), model, x, y, **options)
    known, _, _, samples = checked_method(score, None, model, x, y)
    rows = pad(samples) if is_eager(samples) else samples
    return _with_scale(known, shape.named_after(None), rows).named_after(x)


@jit
def _with_scale(score: Score, shape: Fit, samples: Sequence[Sample]) -> Fit:
    def scaled(score: Score, shape: Fit, samples: Sequence[Sample]) -> Fit:
        tiles, theta = Tiles.of([Rows.of(sample) for sample in samples]), shape.standard_theta
        data, base = Problem(score, None, shape.model, shape.frame, tiles).integrals(theta)
        theta = theta | {"scale": data / base}
        return Fit.of(Scaled(shape.model), shape.frame, tiles, theta, shape.status, shape.steps)

    return Fit.derived(scaled, shape.status, score, shape, samples)


def two_step(p: Fit, q: Fit) -> Fit:
    """The difference of two separately fitted normal densities, or of two batches of them.

    It fails, with the same status, wherever either fit did.

    >>> p, q = (jb.fit(jb.DensityPower(1), jb.Gaussian(), sample) for sample in (x, y))
    >>> print(f"{jb.two_step(p, q).l1:.1f}")
    0.8
    """
    if not all(isinstance(given, Fit) and given.model == Gaussian() for given in (p, q)):
        raise TypeError("two_step takes two fits of jb.Gaussian(), the first to x.")
    if p.frame.centre.shape != q.frame.centre.shape:
        raise ValueError(
            "Both fits need the same (replicates, columns), "
            f"not {p.frame.centre.shape} and {q.frame.centre.shape}."
        )
    if p.columns != q.columns and set(p.columns) & set(q.columns):
        raise ValueError(f"Both fits need one order of columns, not {p.columns} and {q.columns}.")
    return (map_batch(_two_step, p, q) if p.status.ndim else _two_step(p, q)).named_after(p)


@jit
def _two_step(p: Fit, q: Fit) -> Fit:
    status = jnp.maximum(p.status, q.status)

    def joined(p: Fit, q: Fit) -> Fit:
        model = GaussianDifference()
        (first,), (second,) = (Gaussian().normals(fit.standard_theta) for fit in (p, q))
        theta = model.start([first, q.frame.seen_from(p.frame).after(second)])
        return Fit.of(model, p.frame, None, theta, status, p.steps + q.steps)

    return Fit.derived(joined, status, p, q)


def corrected_l1(l1: ArrayLike, contamination: ArrayLike) -> Array:
    """Undo the shrinkage of a scale model's L1 by far outliers: l1 / (1 − ε), at most 2.

    Args:
        l1: estimates, of any shape.
        contamination: ε, the share of outliers among all the rows of each sample. It must be
            the same in both samples.

    >>> print(f"{jb.corrected_l1(0.7, contamination=100 / 1100):.2f}")
    0.77
    """
    return jnp.minimum(jnp.asarray(l1) / (1 - checked_share(contamination)), 2)
