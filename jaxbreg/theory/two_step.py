"""The difference of two separately fitted normals."""

import jax.numpy as jnp

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.result import Fit


def two_step(p: Fit, q: Fit) -> Fit:
    """The difference of two separately fitted normal densities, or of two batches of them.

    It fails, with the same status, wherever either fit did.

    >>> p, q = (jb.fit(jb.DensityPower(1), jb.Gaussian(), sample) for sample in (x, y))
    >>> print(f"{jb.two_step(p, q).l1:.1f}")
    0.8
    """
    if not all(isinstance(one, Fit) and one.model == Gaussian() for one in (p, q)):
        raise TypeError("two_step takes two fits of jb.Gaussian(), the first to x.")
    if p.frame.centre.shape != q.frame.centre.shape:
        raise ValueError(
            "Both fits need the same (replicates, columns), "
            f"not {p.frame.centre.shape} and {q.frame.centre.shape}."
        )
    return map_batch(_two_step, p, q) if p.status.ndim else _two_step(p, q)


@jit
def _two_step(p: Fit, q: Fit) -> Fit:
    status = jnp.maximum(p.status, q.status)

    def joined(p: Fit, q: Fit) -> Fit:
        model = GaussianDifference()
        (first,), (second,) = (Gaussian().normals(fit.standard_theta) for fit in (p, q))
        theta = model.start([first, q.frame.seen_from(p.frame).after(second)])
        return Fit.of(model, p.frame, None, theta, status, p.steps + q.steps)

    return Fit.derived(joined, status, p, q)
