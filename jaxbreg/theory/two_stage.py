"""A scale model, fitted as a shape and then a scale."""

from typing import Any

from jaxbreg.core.arguments import checked_method
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import DensityPower, PseudoSpherical, Tsallis
from jaxbreg.core.tiles import Tiles, pad


def two_stage(
    score: DensityPower | Tsallis, model: Model, x: Any, y: Any = None, **options: Any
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
    shape = fit(PseudoSpherical(score.alpha), model, x, y, **options)
    known, _, _, samples = checked_method(score, None, model, x, y)
    return _with_scale(known, shape, pad(samples) if is_eager(samples) else samples)


@jit
def _with_scale(score: DensityPower, shape: Fit, samples: Any) -> Fit:
    def scaled(score: DensityPower, shape: Fit, samples: Any) -> Fit:
        tiles, theta = Tiles.of_samples(samples), shape.standard_theta
        data, base = Problem(score, None, shape.model, shape.frame, tiles).integrals(theta)
        theta = theta | {"scale": data / base}
        return Fit.of(Scaled(shape.model), shape.frame, tiles, theta, shape.status, shape.steps)

    return Fit.derived(scaled, shape.status, score, shape, samples)
