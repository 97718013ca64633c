"""Distances between two samples, as smooth functions of their points and weights."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.checks import checked_samples
from jaxbreg.core.fit import fit_checked
from jaxbreg.core.frame import Margins
from jaxbreg.core.linalg import matvec
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.objective import Integrals, as_function
from jaxbreg.core.sample import Rows, Sample, as_sample
from jaxbreg.core.scores import DensityPower, Logistic
from jaxbreg.core.solvers import Newton

CONVEX = Newton(radius=10.0)


def l1_loss(x: Any, y: Any, *, centres: int = 24, width: Any = 0.7, penalty: Any = 1e-4) -> Array:
    """An estimate of ∫|p − q| that works under `jit`, `grad`, `vmap` and `scan`.

    It fits a kernel log-ratio under the logistic score. Nothing is chosen by a search, so the
    estimate is a smooth function of the points and the weights, and does not depend on their units.

    Args:
        x, y: arrays of shape (n,) or (n, d), or `Sample`s.
        centres: how many kernels to spread over the bulk of the two samples.
        width: theirs, in units of √d robust standard deviations. Narrower sees finer detail.
        penalty: the ridge.

    >>> value, slope = jax.value_and_grad(lambda shift: jb.l1_loss(x + shift, y))(0.0)
    >>> print(f"{value:.1f} {slope:.1f}")
    0.8 -0.7
    """
    return _ratio_losses(_checked(x, y), centres, width, penalty)[0]


def kl_loss(x: Any, y: Any, *, centres: int = 24, width: Any = 0.7, penalty: Any = 1e-4) -> Array:
    """An estimate of KL(p‖q) in nats, as for `l1_loss`. Outliers in y add only a constant to it.

    >>> print(f"{jb.kl_loss(x, y):.1f}")
    0.6
    """
    return _ratio_losses(_checked(x, y), centres, width, penalty)[1]


def l2_loss(x: Any, y: Any, *, centres: int = 24, width: Any = 0.7, penalty: Any = 1e-2) -> Array:
    """An estimate of √∫(p − q)² in the data's units, for a few columns. See `l1_loss`.

    >>> print(f"{jb.l2_loss(x, y):.1f}")
    0.4
    """
    return _l2(_checked(x, y), centres, width, penalty)


def _checked(x: Any, y: Any) -> Sequence[Sample]:
    return checked_samples(as_sample(x), as_sample(y))


@partial(jax.jit, static_argnums=1)
def _ratio_losses(samples: Sequence[Sample], count: int, width: Any, penalty: Any) -> Array:
    rows, _ = _standardised(samples)
    # A ratio survives any one-to-one map. This one keeps a long tail and far outliers apart.
    rows, centres = _in_widths([Rows(jnp.arcsinh(z), weights) for z, weights in rows], count, width)
    fit = _fit(Logistic(), KernelRatio(centres, 1.0), penalty, rows)

    def terms(points: Array) -> Array:
        """Halves of what to average over (p + q) / 2. Neither can be negative."""
        log: Any = fit.model.evaluate(fit.theta, points)
        tilt = jnp.tanh(log.log / 2)
        return jnp.stack([jnp.abs(tilt), jax.nn.sigmoid(log.log) * log.log - tilt])

    return jnp.maximum(rows[0].expect(terms) + rows[1].expect(terms), 0)


@partial(jax.jit, static_argnums=1)
def _l2(samples: Sequence[Sample], count: int, width: Any, penalty: Any) -> Array:
    rows, spread = _standardised(samples)
    (rows, centres), unit = _in_widths(rows, count, width), spread * width * len(spread) ** 0.5
    own = (4 * math.pi) ** (-len(unit) / 2)  # the integral of a kernel's square
    fit = _fit(DensityPower(1), KernelDifference(centres, 1.0), penalty * own, rows)
    data, base = Integrals.of(DensityPower(1), fit.model, rows)
    square = 2 * data(fit.theta) - base(fit.theta)
    return jnp.sqrt(jnp.maximum(square, jnp.finfo(square.dtype).tiny)) * jnp.exp(
        -jnp.log(unit).sum() / 2
    )


def _fit(score: Any, model: Any, penalty: Any, rows: Sequence[Rows]) -> Any:
    return fit_checked(score, model, as_function(penalty), CONVEX, [Sample(*r) for r in rows], None)


def _in_widths(rows: Sequence[Rows], count: int, width: Any) -> tuple[list[Rows], Array]:
    """The rows and the kernels' centres, in units of the kernels' width."""
    d, dtype = rows[0].points.shape[1], rows[0].points.dtype
    width = jnp.asarray(width, dtype) * d**0.5
    scaled = [Rows(points / width, weights) for points, weights in rows]
    return scaled, jnp.asarray(_spread_out(count, d), dtype) / width


def _standardised(samples: Sequence[Sample]) -> tuple[list[Rows], Array]:
    """The rows in units of the two bulks' joint standard deviations, and those."""
    rows = [Rows.of(sample) for sample in samples]
    (x_centre, x_variance), (y_centre, y_variance) = map(_smooth_margins, rows)
    variance = (x_variance + y_variance) / 2 + (x_centre - y_centre) ** 2 / 4
    centre, spread = (x_centre + y_centre) / 2, jnp.sqrt(jnp.where(variance > 0, variance, 1))
    return [Rows((points - centre[None]) / spread[None], w) for points, w in rows], spread


def _smooth_margins(rows: Rows) -> tuple[Array, Array]:
    """Each column's mean and variance under weights that fade with distance.

    Unlike a median, the fixed point is smooth in the points and in the weights.
    """
    median, spread = Margins.of(lax.stop_gradient(rows))
    unit, fade = jnp.where(spread > 0, spread, 1), 0.2
    z = jnp.clip((rows.points - median[None]) / unit[None], -1e3, 1e3).T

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
    """Evenly scattered draws of N(0, 1.5²), from the generalised golden ratio."""
    if not isinstance(count, int) or count < 2:
        raise ValueError(f"centres must be a whole number, 2 or more, not {count!r}.")
    root = 2.0
    for _ in range(50):
        root = (1 + root) ** (1 / (d + 1))
    ranks = np.outer(np.arange(1, count + 1), root ** -np.arange(1.0, d + 1)) % 1
    levels = (ranks.argsort(0).argsort(0) + 0.5) / count
    return np.vectorize(NormalDist(0, 1.5).inv_cdf)(levels)
