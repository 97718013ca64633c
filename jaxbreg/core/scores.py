"""Bregman scores. Lower is better.

Against a target f with base measure λ, every score here is `combine(A, N)` of two integrals,
A = ∫ data_term(g) f dλ and N = ∫ base_term(g) dλ. docs/maths.md lists them.
A local score has no N.
"""

import abc
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import Node, PyTree, same_attributes, with_attributes
from jaxbreg.core.numerics.special import sigmoid, softplus
from jaxbreg.core.numerics.tracing import methods_on_copies, traced, with_code
from jaxbreg.core.values import Exponent, Integral, Local, Positive, Signed, Values


class Score(Node, abc.ABC):
    """The base of all scores. A separable one needs only `data_term` and `base_term`."""

    #: Whether `data_term` takes the derivatives of a log-density, and there is no integral.
    is_local: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        methods_on_copies(cls, _PROBES)

    @abc.abstractmethod
    def data_term(self, g: Any) -> Array:
        """U′(g) for the potential U, up to a factor that `combine` supplies."""

    @abc.abstractmethod
    def base_term(self, g: Any) -> Array:
        """g U′(g) − U(g), up to a factor that `combine` supplies."""

    def base_term_from_zero(self, g: Any) -> Array:
        """`base_term` less its value at g = 0, whose integral over all space would be infinite."""
        return self.base_term(g) - self.base_term(g.zeros())

    def combine(self, data: Array, base: Array) -> Array:
        return base - data

    def closed_base(self, power_integral: Callable[[Exponent], Array]) -> Array | None:
        """N as a linear function of the model's integrals ∫ g^k dx, if it is one."""
        return None

    def base(self, integral: Integral) -> Array:
        """N, in closed form if there is one."""
        closed = self.closed_base(integral.of_power)
        return integral.of(self.base_term_from_zero) if closed is None else closed

    def by_row(self, data: Array, base: Array) -> Array:
        """Each row's score from its own A and N, as in a regression. It must be linear in A."""
        return self.combine(data, base)

    def of_mean(self, mean: Array) -> Array:
        """The score, from the mean of `by_row`."""
        return mean

    @property
    def degree(self) -> Exponent | None:
        """k if stretching the data's volume by v multiplies the score by v^-k, up to a constant.

        None if no such k exists, so that the minimiser depends on the data's units.
        """
        return None

    @property
    def sees_scale(self) -> Array | bool:
        """Whether the score can tell g from a multiple of g."""
        return True

    def traced(self, point: jax.ShapeDtypeStruct, signed: bool) -> Self:
        """The score as it computes now, in the form that compiles once for all its parameters.

        It is for rows like `point`, of shape (d,), and a model that may be `signed`.
        """
        values, slopes = point.update(shape=(1,)), point.update(shape=(1, *point.shape))
        if self.is_local:
            return with_code(self, _PROBES, Local._make([slopes, values]))
        return with_code(self, _PROBES, (Signed if signed else Positive)._make([values]))

    def with_alpha(self, alpha: Exponent) -> Self:
        """The same score with another `alpha`, which is traced."""
        return self._with("alpha", alpha)

    def _with(self, name: str, value: object) -> Self:
        names = inspect.signature(type(self).__init__).parameters
        if name not in names:
            return with_attributes(self, **{name: value})
        # The constructor is called again, because it may derive other attributes from this one.
        arguments = {key: getattr(self, key) for key in names if hasattr(self, key)}
        if not same_attributes(type(self)(**arguments), self):
            raise ValueError(
                f"To vary its {name}, {type(self).__name__} must keep each of its arguments in "
                "an attribute of the same name."
            )
        return type(self)(**arguments | {name: value})

    def require_signed(self) -> None:
        """Raise unless the score is defined on a model that can be negative."""
        raise ValueError(
            f"{type(self).__name__} may take the logarithm of the model, and a density difference "
            "or a linear ratio is negative in places. Use DensityPower on it, or use a ratio "
            "model of log r. If your own score allows negative values, write it as a Bregman or "
            "override its require_signed to do nothing."
        )


def _number(g: Values | Local) -> Array:
    """Some traced scalar, to stand for an integral."""
    return g[-1][0]


# `with_code` traces these calls of a user's methods, to learn whether the score has changed.
_PROBES: dict[str, Callable[[Score, PyTree], PyTree]] = {
    "data_term": lambda score, g: score.data_term(g),
    "base_term": lambda score, g: score.base_term(g),
    "base_term_from_zero": lambda score, g: score.base_term_from_zero(g),
    "combine": lambda score, g: score.combine(_number(g), -_number(g)),
    "by_row": lambda score, g: score.by_row(_number(g), -_number(g)),
    "of_mean": lambda score, g: score.of_mean(_number(g)),
    "closed_base": lambda score, g: score.closed_base(lambda power: power * _number(g)),
    "degree": lambda score, g: score.degree,
}


class _PowerScore(Score):
    """Scores of A = ∫ g^α f and N = ∫ g^(1+α), with one parameter, which may be traced."""

    alpha: Exponent
    parameter: ClassVar[str] = "alpha"
    offset: ClassVar[int] = 0  # of the parameter from α

    def __post_init__(self) -> None:
        name, value = self.parameter, getattr(self, self.parameter)
        if jnp.ndim(value) != 0:
            raise ValueError(f"{name} must be a scalar; use jax.vmap for several values.")
        if is_traced(value):
            return
        if not 0 < self.alpha < float("inf"):
            raise ValueError(f"{name} must be finite and above {self.offset}, not {value}.")
        object.__setattr__(self, name, int(value) if self.alpha % 2 == 1 else float(value))

    def _is_child(self, name: str, value: object) -> bool:
        # An odd α stays static, because a difference's closed form needs it. Any other is traced.
        return not self._is_odd if name == self.parameter else super()._is_child(name, value)

    def with_alpha(self, alpha: Exponent) -> Self:
        return self._with(self.parameter, alpha + self.offset)

    def traced(self, point: jax.ShapeDtypeStruct, signed: bool) -> Self:
        score = self
        if self._is_odd and not signed:
            score = with_attributes(self, **{self.parameter: float(self.alpha + self.offset)})
        return Score.traced(score, point, signed)

    @property
    def _is_odd(self) -> bool:
        return isinstance(self.alpha, numbers.Integral) and self.alpha % 2 == 1

    def data_term(self, g: Values) -> Array:
        return g.power(self.alpha)

    def base_term(self, g: Values) -> Array:
        return g.power(1 + self.alpha)

    def combine(self, data: Array, base: Array) -> Array:
        alpha = jnp.asarray(self.alpha, data.dtype)
        return alpha * base - (1 + alpha) * data

    def closed_base(self, power_integral: Callable[[Exponent], Array]) -> Array:
        return power_integral(1 + self.alpha)

    @property
    def degree(self) -> Exponent:
        return self.alpha

    def require_signed(self) -> None:
        if not self._is_odd:
            raise ValueError(
                "On a density difference or a linear ratio, alpha must be an odd integer that is "
                "not traced (for Tsallis, gamma an even one), so that g^alpha keeps g's sign. "
                f"Got {self}."
            )


@dataclasses.dataclass(frozen=True)
class DensityPower(_PowerScore):
    """αN − (1+α)A. Least squares at α = 1; more robust and less efficient as α grows.

    Args:
        alpha: a positive scalar, which must be an odd integer for a density difference.

    >>> jb.DensityPower(alpha=1)
    DensityPower(alpha=1)
    """

    alpha: Exponent = 1


@dataclasses.dataclass(frozen=True)
class Tsallis(_PowerScore):
    """The density-power score under its other name, with α = gamma − 1.

    >>> jb.Tsallis(gamma=2).alpha
    1
    """

    gamma: Exponent = 2
    parameter = "gamma"
    offset = 1

    @property
    def alpha(self) -> Exponent:  # type: ignore[override]
        return self.gamma - 1


@dataclasses.dataclass(frozen=True)
class PseudoSpherical(_PowerScore):
    """−A / N^(α/(1+α)). Ignores far outliers entirely, and the model's scale with them.

    >>> jb.PseudoSpherical(alpha=3)
    PseudoSpherical(alpha=3)
    """

    alpha: Exponent = 1
    sees_scale = False

    def combine(self, data: Array, base: Array) -> Array:
        return -data * base ** -jnp.asarray(self.degree, base.dtype)

    @property
    def degree(self) -> Exponent:
        return self.alpha / (1 + self.alpha)


@dataclasses.dataclass(frozen=True)
class Gamma(_PowerScore):
    """The γ-score, −log(−S) of the pseudo-spherical score S, with which it shares its minima.

    >>> jb.Gamma(alpha=0.5)
    Gamma(alpha=0.5)
    """

    alpha: Exponent = 1
    sees_scale = False

    def combine(self, data: Array, base: Array) -> Array:
        alpha = jnp.asarray(self.alpha, data.dtype)
        return alpha / (1 + alpha) * jnp.log(base) - jnp.log(data)

    def by_row(self, data: Array, base: Array) -> Array:
        alpha = jnp.asarray(self.alpha, data.dtype)
        return -data * jnp.exp(-alpha / (1 + alpha) * jnp.log(base))

    def of_mean(self, mean: Array) -> Array:
        return -jnp.log(-mean)

    @property
    def degree(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class KullbackLeibler(Score):
    """The log score: maximum likelihood for a density, KLIEP for a ratio. Not robust.

    >>> fit = jb.fit(jb.KullbackLeibler(), jb.Gaussian(), [1.0, 2.0, 6.0])
    >>> print(f"{fit.theta['mu']:.3f}")
    3.000
    """

    def data_term(self, g: Positive) -> Array:
        return g.log + 1

    def base_term(self, g: Positive) -> Array:
        return g.value

    def closed_base(self, power_integral: Callable[[Exponent], Array]) -> Array:
        return power_integral(1)

    @property
    def degree(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class Logistic(Score):
    """For a ratio, logistic regression of x against y with both samples weighted equally.

    >>> jb.fit(jb.Logistic(), jb.ExpQuadraticRatio(), x, y).converged.item()
    True
    """

    def data_term(self, g: Positive) -> Array:
        return -softplus(-g.log)

    def base_term(self, g: Positive) -> Array:
        return softplus(g.log)


@dataclasses.dataclass(frozen=True)
class Brier(Score):
    """For a ratio, the squared error of r / (1 + r) as the chance of x against y. Bounded.

    >>> jb.fit(jb.Brier(), jb.ExpQuadraticRatio(), x, y).converged.item()
    True
    """

    def data_term(self, g: Positive) -> Array:
        return -(sigmoid(-g.log) ** 2)

    def base_term(self, g: Positive) -> Array:
        return sigmoid(g.log) ** 2


@dataclasses.dataclass(frozen=True)
class Hyvarinen(Score):
    """Score matching: the mean of Δ log g + ½ |∇ log g|², for a density in any number of columns.

    It takes no integral, so g need not be normalised. log g must be smooth on the whole space,
    or within the model's `support`. Not robust.

    >>> energy = jb.DensityModel(lambda t, x: t[0] * x - t[1] * x**2 / 2, init=np.ones(2))
    >>> print(jb.fit(jb.Hyvarinen(), energy, [1.0, 3.0]).theta.round(3))
    [2. 1.]
    """

    is_local = True
    sees_scale = False

    def data_term(self, g: Local) -> Array:
        return -g.laplacian - jnp.square(g.gradient).sum(-1) / 2

    def base_term(self, g: Values) -> Array:
        return jnp.zeros_like(g.value)


@dataclasses.dataclass(frozen=True)
class Bregman(Score):
    """The separable score of a convex potential.

    Args:
        potential: a JAX function from scalar to scalar, strictly convex over the model's values.

    >>> quartic = jb.Bregman(lambda g: g**4)  # the same as DensityPower(3)
    >>> loss = jb.objective(quartic, jb.Gaussian())
    >>> print(f"{loss({'mu': 0.0, 'sigma': 1.0}, [0.0]):.4f}")
    -0.1587
    """

    potential: Callable[[Array], Array]

    def traced(self, point: jax.ShapeDtypeStruct, signed: bool) -> Self:
        potential = traced(self.potential, point.update(shape=()))
        return Score.traced(with_attributes(self, potential=potential), point, signed)

    def _potential(self, g: Array) -> Array:
        return jnp.asarray(self.potential(g), g.dtype)

    def data_term(self, g: Values) -> Array:
        slope = jax.grad(self._potential)
        inside = jnp.vectorize(slope)(_off_zero(g))
        return inside if isinstance(g, Signed) else inside + _change_below_floor(slope, g.log)

    def base_term(self, g: Values) -> Array:
        value = _off_zero(g)
        potential, slope = jnp.vectorize(jax.value_and_grad(self._potential))(value)
        return value * slope - potential

    def base_term_from_zero(self, g: Values) -> Array:
        # For small g a constant in U swamps the difference. It is also ∫ t U″(t) dt from 0 to g.
        direct, offset = super().base_term_from_zero(g), self.base_term(g.zeros())
        swamped = jnp.abs(direct) < float(jnp.finfo(direct.dtype).eps) ** 0.25 * jnp.abs(offset)
        value = jax.lax.stop_gradient(_off_zero(g))[:, None]
        nodes, weights = (jnp.asarray(part, value.dtype)[None] for part in _UNIT_RULE)
        curvatures = jnp.vectorize(jax.grad(jax.grad(self._potential)))(value * nodes)
        integral = (weights * nodes * value * value * curvatures).sum(1)
        integral = jnp.where(jnp.abs(g.value) < _floor(integral), 0, integral)
        return jnp.where(swamped, integral + (direct - jax.lax.stop_gradient(direct)), direct)

    def require_signed(self) -> None:
        with jax.ensure_compile_time_eval():
            at_negative = self.potential(jnp.asarray(-1e-3))
        if not is_traced(at_negative) and not math.isfinite(at_negative):
            raise ValueError(
                "This potential is not defined for negative values, and a density difference "
                "is negative in places."
            )


# Three-point Gauss nodes and weights on [0, 1].
_UNIT_RULE = (0.5 - 0.15**0.5, 0.5, 0.5 + 0.15**0.5), (5 / 18, 8 / 18, 5 / 18)


def _floor(like: Array) -> float:
    """The least |g| at which three derivatives of a potential like g log g stay finite."""
    return float(jnp.finfo(like.dtype).tiny) ** (1 / 3.1)


def _off_zero(g: Values) -> Array:
    value = g.value
    return jnp.where(jnp.abs(value) < _floor(value), _floor(value), value)


def _change_below_floor(slope: Callable[[Array], Array], log_g: Array) -> Array:
    """U′(g) − U′(floor) where g is below the floor, continuing U″ as a power of g.

    Exact for power and entropy potentials. Without it, g log g would ignore far outliers.
    """
    log_floor = jnp.log(jnp.asarray(_floor(log_g), log_g.dtype))
    rate, curvature = jax.value_and_grad(jax.grad(lambda log: slope(jnp.exp(log))))(log_floor)
    exponent = curvature / jnp.where(rate == 0, 1, rate)
    logarithmic = jnp.abs(exponent) < 1e-4
    exponent = jnp.where(logarithmic, 1, exponent)
    depth = jnp.where(log_g < log_floor, log_g - log_floor, 0)
    power_law = (Positive(depth).power(exponent) - 1) / exponent
    return rate * jnp.where(logarithmic, depth, power_law)
