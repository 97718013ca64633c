"""The normal density, and the difference of two."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models import normal_integrals as integrals
from jaxbreg.core.models import quadratic
from jaxbreg.core.models.base import Attempt, Model, Structure, Theta, Tuning
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass, stack, unstack, with_attributes
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.standardise import Affine, standardiser
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Positive, Signed, Values

# These widths are relative to the start's.
COLLAPSED_WIDTH = 0.2  # a search that settles below it has collapsed
HOPELESS_WIDTH = 0.02  # a search that goes below it has collapsed, even if it has not settled
VANISHED_WIDTH = 1000.0  # a search that goes above it has diverged
RIDGE_SEPARATION = 0.1  # closer normals determine their difference, but not θ
NOISE_L1 = 0.25  # a smaller L1 may be the noise between samples of one law


class _Normals(Model):
    """Models whose θ lists normals: `mu` and `sigma` in one dimension, else `mu` and `cov`.

    A normal's step is a shift, followed by the lower triangle of the logarithm of a stretch. Both
    are in its own standard deviations.
    """

    suffixes: tuple[str, ...]

    @abc.abstractmethod
    def link(self, log_densities: Array) -> Values:
        """g, from the log-density of each normal, (normals, n)."""

    def normal_steps(self, theta: Theta, step: Array) -> Array:
        """Each normal's step, stacked."""
        return step[None]

    def normals(self, theta: Theta) -> list[Affine]:
        def normal(suffix: str) -> Affine:
            mean = jnp.atleast_1d(theta["mu" + suffix])
            if len(mean) == 1:
                return Affine(mean, jnp.reshape(theta["sigma" + suffix], (1, 1)))
            return Affine(mean, linalg.cholesky(theta["cov" + suffix]))

        return [normal(suffix) for suffix in self.suffixes]

    def start(self, bulks: Sequence[Affine]) -> Theta:
        theta: dict[str, Array] = {}
        for suffix, normal in zip(self.suffixes, bulks, strict=True):
            if len(normal.centre) == 1:
                theta |= {"mu" + suffix: normal.centre[0], "sigma" + suffix: normal.factor[0, 0]}
            else:
                theta |= {"mu" + suffix: normal.centre, "cov" + suffix: normal.covariance}
        return theta

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.link(jnp.stack([integrals.log_density(n, points) for n in self.normals(theta)]))

    def transform(self, theta: Theta, frame: Affine) -> Theta:
        return self.start([frame.after(normal) for normal in self.normals(theta)])

    def structure(self, theta: Theta) -> Structure:
        """Each log-density is quadratic. Its own coordinates keep the features well scaled."""
        normals = self.normals(theta)
        standardisers = list(map(standardiser, normals))
        peaks, d = list(map(integrals.log_peak, normals)), len(normals[0].centre)

        def design(points: Array) -> tuple[Array, list[Array]]:
            zs = [standardise(points).T for standardise in standardisers]
            logs = [peak - linalg.column_sums(z * z) / 2 for z, peak in zip(zs, peaks, strict=True)]
            return jnp.stack(logs), list(map(quadratic.features, zs))

        def change(step: Array) -> Array:
            return jax.vmap(lambda step: _log_density_change(step, d))(
                self.normal_steps(theta, step)
            )

        scaling = np.tile(np.eye(1, (d + 1) * (d + 2) // 2), (len(normals), 1))
        return Structure(design, self.link, change, scaling)

    def parameter_count(self, theta: Theta) -> int:
        d = theta["mu" + self.suffixes[0]].size
        return len(self.suffixes) * d * (d + 3) // 2

    def move(self, theta: Theta, step: Array) -> Theta:
        normals = stack(self.normals(theta))
        return self.start(unstack(jax.vmap(_moved)(normals, self.normal_steps(theta, step))))

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        width = jnp.where(settled, COLLAPSED_WIDTH, HOPELESS_WIDTH)
        spare = self._covariances(theta) - width**2 * self._covariances(start)
        collapsed = ~jax.vmap(linalg.is_positive_definite)(spare).all()
        return first_of((collapsed, Status.COLLAPSED), otherwise=Status.OUT_OF_STEPS)

    def _covariances(self, theta: Theta) -> Array:
        if "cov" + self.suffixes[0] in theta:
            return jnp.stack([theta["cov" + suffix] for suffix in self.suffixes])
        return jnp.stack([normal.covariance for normal in self.normals(theta)])


def _shift_and_stretch(step: Array, d: int) -> tuple[Array, Array]:
    return step[:d], step[1:, None] if d == 1 else quadratic.symmetric(step[d:], d, 0.5**0.5)


def _moved(normal: Affine, step: Array) -> Affine:
    """The normal after a step. Its factor comes out square, and not triangular."""
    shift, stretch = _shift_and_stretch(step, len(normal.centre))
    if len(shift) == 1:
        return normal.after(Affine(shift, jnp.exp(stretch)))
    # This approximates the matrix exponential, so that widening one axis does not narrow another.
    part = stretch / 4
    factor = linalg.identity(part) + part + matmul(part, part) / 2
    for _ in range(2):
        factor = matmul(factor, factor)
    return normal.after(Affine(shift, factor))


def _log_density_change(step: Array, d: int) -> Array:
    """The coefficients of log φ after the step less log φ before it, to second order."""
    shift, stretch = _shift_and_stretch(step, d)
    return quadratic.coefficients(
        -(shift * shift / 2 + jnp.diagonal(stretch)).sum(),
        shift - 2 * matvec(stretch, shift),
        stretch - matmul(stretch, stretch),
    )


def _step_between(origin: Affine, target: Affine) -> Array:
    """The inverse of `_moved`, to first order."""
    centre, factor = target.seen_from(origin)
    left, right = np.tril_indices(len(centre))
    lower = factor[left, right]
    stretch = jnp.where(left == right, jnp.log(jnp.where(left == right, lower, 1)), lower / 2**0.5)
    return jnp.concatenate([centre, stretch])


@dataclasses.dataclass(frozen=True)
class Gaussian(_Normals):
    """A normal density.

    θ holds the scalars `mu` and `sigma`, or in d > 1 dimensions `mu` (d,) and `cov` (d, d).

    >>> sorted(jb.fit(jb.DensityPower(0.5), jb.Gaussian(), x).theta)
    ['mu', 'sigma']
    """

    target = Target.DENSITY
    suffixes = ("",)

    @property
    def spans_normals(self) -> bool:  # type: ignore[override]
        return type(self) is Gaussian  # a subclass may restrict the family

    def link(self, log_densities: Array) -> Positive:
        return Positive(log_densities[0])

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return integrals.radial_integral(self.normals(theta)[0], lambda logs: fn(Positive(logs)))

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        return jnp.exp(integrals.log_power_integral(self.normals(theta)[0], exponent))


@dataclasses.dataclass(frozen=True)
class _Pinning(Tuning):
    """A difference that collapsed, although its L1 was near 0 throughout, is retried pinned.

    Between samples of one law nothing says where the difference lies, so it drifts onto a few
    points.
    """

    pinned: Array | bool
    retries = True

    def first(self, model: Model, samples: Tiles, bulks: Sequence[Affine]) -> "_Pinning":
        return _Pinning(False)

    def second(self, samples: Tiles, bulks: Sequence[Affine]) -> "_Pinning":
        return _Pinning(True)

    def assess(self, model: Model, attempt: Attempt) -> tuple[Array, Array]:
        def is_noise() -> Array:
            return (jax.lax.map(model.l1, stack([attempt.start, attempt.theta])) < NOISE_L1).all()

        collapsed = (attempt.status == Status.COLLAPSED.value) & attempt.sees_scale
        return attempt.status, jax.lax.cond(collapsed, is_noise, lambda: jnp.asarray(False))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class GaussianDifference(_Normals):
    """The difference of two normal densities, the first for x and the second for y.

    θ holds the scalars `mu1`, `mu2`, `sigma1` and `sigma2`, or in d > 1 dimensions `mu1` and
    `mu2` (d,) with `cov1` and `cov2` (d, d).

    >>> truth = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> print(f"{jb.GaussianDifference().l1(truth):.4f}")
    0.7658
    """

    pinned: Array | None = dataclasses.field(default=None, repr=False, compare=False, kw_only=True)

    target = Target.DIFFERENCE
    suffixes = ("1", "2")

    def link(self, log_densities: Array) -> Signed:
        first, second = map(exp, log_densities)
        return Signed(first - second)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        first, second = self.normals(theta)
        if len(first.centre) > len(integrals.GRIDS):
            return self._on_spheres(theta, fn)
        # No one grid suits two widths: take the wide normal alone on its own grid, and what
        # the narrow one changes on the narrow one's.
        first_is_wide = first.log_volume > second.log_volume
        wide, narrow = jax.tree.map(
            lambda a, b: jnp.where(first_is_wide, a, b), (first, second), (second, first)
        )

        def wide_alone(points: Array) -> Array:
            density = exp(integrals.log_density(wide, points))
            return fn(Signed(jnp.where(first_is_wide, density, -density)))

        points, weights = integrals.quadrature(wide)
        total = wide_alone(points) @ weights
        points, weights = integrals.quadrature(narrow)
        return total + (fn(self.evaluate(theta, points)) - wide_alone(points)) @ weights

    def _on_spheres(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """∫ fn(g) dx on spheres, with ∫ g² and ∫ g⁴ as control variates.

        The nodes' relative errors in those two are mixed to suit the power at which `fn` grows.
        """

        def terms(log_densities: Array) -> Array:
            g = self.link(log_densities)
            return jnp.stack([*jax.jvp(fn, (g,), (g,)), g.power(2), g.power(4)])

        first, second = self.normals(theta)
        integral, growth, *rough = integrals.pair_integral(first, second, terms)
        exact = [self.power_integral(theta, k) for k in (2, 4)]
        exponent, square, fourth = _safe_quotient(
            jnp.stack([growth, *exact]), jnp.stack([integral, *rough])
        )
        return integral * (square + jnp.clip(exponent / 2 - 1, 0, 1) * (fourth - square))

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        assert isinstance(exponent, int)  # `require_signed` lets only an odd integer α through
        first, second = self.normals(theta)
        return integrals.power_integral(first, second, self._gap(theta), exponent)

    def structure(self, theta: Theta) -> Structure:
        first, second = self.normals(theta)
        # The derivatives below cancel as the normals meet, which only float64 can afford.
        if (d := len(first.centre)) == 1 or first.centre.dtype != jnp.float64:
            return super().structure(theta)
        relative, exact = second.seen_from(first), self.power_integral(theta, 2)

        def square_integral(step: Array) -> Array:
            moves = jax.vmap(lambda step: _shift_and_stretch(step, d))(
                self.normal_steps(theta, step)
            )
            rough = integrals.square_integral_after(first, relative, *moves)
            return exact + (rough - jax.lax.stop_gradient(rough))

        return super().structure(theta)._replace(square_integral=square_integral)

    def l1(self, theta: Theta) -> Array:
        return integrals.l1_between(self._gap(theta))

    def normal_steps(self, theta: Theta, step: Array) -> Array:
        # Half the step moves both normals. The other half turns and stretches the gap between
        # them, in polar form: the valley along which they merge is then straight.
        first, second = self.normals(theta)
        common, relative = jnp.split(step, 2)
        common = jnp.where(self.tuning.pinned, 0, common)
        gap = (_step_between(first, second) - _step_between(second, first)) / 2
        length = jnp.sqrt((gap * gap).sum() + jnp.finfo(gap.dtype).tiny)
        radial = (relative * gap).sum() / length
        shrink = jax.lax.rsqrt(1 + length * length)
        sideways = shrink * (length * relative - radial * gap)
        change = sideways + jnp.expm1(shrink * radial) * (gap + sideways)
        return common[None] + np.array([[-0.5], [0.5]], gap.dtype) * change[None]

    def vanishes(self, theta: Theta) -> Array:
        separation = self._gap(theta).squared_separation
        return separation < (100 * jnp.finfo(separation.dtype).eps) ** 2

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        spare = (VANISHED_WIDTH**2 * self._covariances(start) - self._covariances(theta)).sum(0)
        close, began_close = (
            self._gap(at).squared_separation < RIDGE_SEPARATION**2 for at in (theta, start)
        )
        # If g goes to zero, that is right for samples that looked alike at the start. For others
        # it means that the normals have left the data.
        to_zero = self.vanishes(theta) | (close & settled & ~steady)
        collapsed = super().diagnose(theta, start, settled, steady) == Status.COLLAPSED.value
        return first_of(
            (collapsed, Status.COLLAPSED),
            (~linalg.is_positive_definite(spare) | (to_zero & ~began_close), Status.DIVERGED),
            (to_zero | (close & settled), Status.RIDGE),
            otherwise=Status.OUT_OF_STEPS,
        )

    @property
    def tuning(self) -> Tuning:
        return _Pinning(False if self.pinned is None else self.pinned)

    def with_tuning(self, tuning: Tuning) -> Self:
        tuned = with_attributes(self, pinned=jnp.asarray(tuning.pinned))
        return tuned if jax.tree.leaves(tuned) else self  # a static subclass cannot be pinned

    def _gap(self, theta: Theta) -> integrals.Gap:
        first, second = self.normals(theta)
        whiten, other = (linalg.invert_lower(normal.factor) for normal in (first, second))
        # Subtract the parameters before anything rounds them.
        if len(first.centre) == 1:
            change = (second.factor - first.factor) * (second.factor + first.factor)
        else:
            change = jnp.asarray(theta["cov2"] - theta["cov1"])
        half = matmul((change + change.T) / 2, whiten.T)
        return integrals.Gap(
            matvec(whiten, second.centre - first.centre),
            matmul(whiten, half),
            matmul(other, half) / 2,
            2 * (second.log_volume - first.log_volume),
        )


def _safe_quotient(top: Array, bottom: Array) -> Array:
    """top / bottom, or 1 where the bottom has underflowed. Rescaling keeps derivatives finite."""
    size = jax.lax.stop_gradient(jnp.abs(bottom))
    resolved = size > jnp.finfo(size.dtype).tiny ** 0.8
    unit = jnp.where(resolved, size, 1)
    top, bottom = (jnp.where(resolved, part / unit, 1) for part in (top, bottom))
    return top / bottom
