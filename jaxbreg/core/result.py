"""The result of a fit."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.core.arguments import with_response
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.calculus import defined_where
from jaxbreg.core.numerics.compiling import is_eager, is_traced, jit
from jaxbreg.core.numerics.pytree import PyTree, pytree_dataclass
from jaxbreg.core.numerics.tracing import Opened, filled
from jaxbreg.core.sample import ColumnNames, Sample, column_names, in_order
from jaxbreg.core.standardise import Affine, standardiser
from jaxbreg.core.status import Status, is_estimate, succeeded
from jaxbreg.core.targets import ScoreTerm
from jaxbreg.core.tiles import Tiles, padded_length
from jaxbreg.core.values import Values


@pytree_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """A fitted model. From `fit_batch`, every array has a leading replicate axis.

    Attributes:
        theta: the parameters in natural units; NaN unless `converged`.
        l1: the estimate of ∫|p − q|, from 0 to 2; NaN unless `converged`, and for one density.
            For a ratio it is the mean of 2 |r − 1| / (r + 1) under (p + q) / 2.
        l1_plug_in: the paper's estimate: for a ratio E_q |1 − r|, and otherwise `l1`.
        status: a `Status` code.
        steps: the solver's step count.
        model, frame, standard_theta: the fit in standardised coordinates, used by `predict`.
        pinned: whether the fit held its location and width still, to stop it chasing noise.
        held_out: after `Minibatch`, masks of the rows of x and of y that it did not train on.
            For a sample of counts, the share of each row.
        columns: the names of x's columns, if it was a data frame. Later frames are read by them.

    >>> fit = jb.fit(jb.DensityPower(1), jb.GaussianDifference(), x, y)
    >>> fit.predict([-1.0, 0.5, 2.0]).shape
    (3,)
    """

    theta: Theta
    distances: tuple[Array, ...]  # none for a density, as a NaN would trip `jax.debug_nans`
    status: Array
    steps: Array
    model: Model
    frame: Affine
    standard_theta: Theta
    held_out: tuple[Any, ...] = ()
    columns: ColumnNames = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(
        cls,
        model: Model,
        frame: Affine,
        samples: Tiles | None,
        theta: Theta,
        status: Array,
        steps: Array,
        held_out: tuple[Array, ...] = (),
    ) -> "Fit":
        """The result for a θ in `frame`. Only a ratio needs the samples."""
        l1s: tuple[Array, ...]
        if samples is not None and held_out:
            samples = samples.only(held_out)
            x, y = samples.means(lambda points: ratio_sign(model, frame, theta, points))
            l1s = jnp.maximum(x - y, 0), distances(model, frame, theta, samples)[1]
        else:
            l1s = distances(model, frame, theta, samples)
        natural, l1s, theta = jax.tree.map(
            lambda leaf: jnp.where(is_estimate(status), leaf, jnp.nan),
            (model.transform(theta, frame), tuple(jnp.minimum(l1, 2) for l1 in l1s), theta),
        )
        return cls(natural, l1s, status, steps, model, frame, theta, held_out)

    @staticmethod
    def derived(make: Callable[..., "Fit"], status: Array, *inputs: PyTree) -> "Fit":
        """The fit `make(*inputs)`, of this status. If that failed, its derivatives are NaN."""
        made: list[Fit] = []

        def estimates(opened: Opened) -> tuple[Theta, tuple[Array, ...], Theta]:
            made.append(fit := opened.apply(make))
            return fit.theta, fit.distances, fit.standard_theta

        opened = Opened(inputs)
        theta, l1s, standard = defined_where(
            is_estimate(status), estimates, opened, differentiable=succeeded(status)
        )
        fit = filled(made[0], opened.traces)
        return dataclasses.replace(fit, theta=theta, distances=l1s, standard_theta=standard)

    def named_after(self, x: object) -> "Fit":
        """The fit with the names of x's columns. They are taken off it before it meets `jit`."""
        names = x.columns if isinstance(x, Fit) else column_names(x)
        return self if names == self.columns else dataclasses.replace(self, columns=names)

    @property
    def l1(self) -> Array:
        return self._distance(0)

    @property
    def l1_plug_in(self) -> Array:
        return self._distance(1)

    def _distance(self, index: int) -> Array:
        if self.distances:
            return self.distances[index]
        return jax.device_put(np.full(self.status.shape, np.nan, self.frame.centre.dtype))

    @property
    def pinned(self) -> Array:
        return jnp.broadcast_to(self.model.tuning.pinned, self.status.shape)

    @property
    def converged(self) -> Array:
        """Whether the fit is an estimate: its status is CONVERGED, RIDGE or STOPPED_EARLY."""
        return is_estimate(self.status)

    def __getitem__(self, index: Any) -> "Fit":
        """Some replicates of a batch."""
        if not self.status.ndim and index is not None:
            raise TypeError("This is one fit, and not a batch, so it takes no index.")
        if not is_traced(index):  # JAX would clip an index that is out of bounds; NumPy raises
            np.broadcast_to(0, self.status.shape)[index]
        return jax.tree.map(lambda part: part[index], self)

    def predict(self, points: ArrayLike, y: ArrayLike | None = None) -> Array:
        """The fitted function at points (m,) or (m, d). Returns (..., m).

        A regression gives the mean of y at each point, or with responses `y` (m,), their density.
        A data frame's columns go by name if the fit was to one.
        """
        is_mean = y is None and self.model.target.has_response
        return self._at(points, y, "mean" if is_mean else "value")

    def log_predict(self, points: ArrayLike, y: ArrayLike | None = None) -> Array:
        """The logarithm of `predict`, accurate where that under- or overflows.

        >>> fit = jb.fit(jb.KullbackLeibler(), jb.Gaussian(), [-1.0, 1.0])
        >>> print(fit.predict([100.0]), fit.log_predict([100.0]).round())
        [0.] [-5001.]
        """
        if self.model.signed:
            raise ValueError(f"{self.model} can be negative, and has no logarithm. Use predict.")
        return self._at(points, y, "log")

    def _at(self, points: ArrayLike, y: ArrayLike | None, form: str) -> Array:
        d, dtype = self.frame.centre.shape[-1], self.frame.centre.dtype
        points, fit = in_order(points, self.columns, "points"), self.named_after(None)
        is_regression, rows = self.model.target.has_response, Sample(points).points
        k = d - is_regression
        if rows.shape[1:] != (k,) and (k > 1 or rows.ndim != 1):
            raise ValueError(f"points must have shape (m, {k}) like the data, not {rows.shape}.")
        count = len(rows)
        if form != "mean" and is_regression == (y is None):
            raise ValueError(f"{self.model} takes {'the responses' if y is None else 'no'} y here.")
        if is_regression and count:
            responses = np.ones(count, dtype) if y is None else y
            rows = with_response(Sample(points), Sample(responses)).points
        if not is_eager((self, rows)):
            return _predict(fit, jnp.asarray(rows, dtype).reshape(count, d), form)
        padded = np.zeros((padded_length(count, coarse=False), d), dtype)
        with np.errstate(over="ignore"):
            padded[:count] = np.reshape(rows, (count, d))
        padded[count:] = padded[:1]
        return jax.device_put(np.asarray(_predict(fit, padded, form))[..., :count])

    def __repr__(self) -> str:
        if is_traced(self.status) or not hasattr(self.status, "shape"):
            return f"Fit({self.model}, status={self.status})"
        if jnp.ndim(self.status):
            counts = zip(*np.unique(self.status, return_counts=True), strict=True)
            tally = ", ".join(f"{count} {Status(code).name}" for code, count in counts)
            return f"Fit({self.model}, {tally})"
        status = Status(int(self.status))
        if not self.converged:
            return f"Fit({self.model}, {status.name}: {status.message})"
        theta = jax.tree.map(
            lambda leaf: np.array2string(np.asarray(leaf), precision=4), self.theta
        )
        if self.model.flexible:
            theta = f"<{self.model.parameter_count(self.theta):,} numbers>"
        l1 = f"l1={self.l1:.4g}, " if self.distances else ""
        return f"Fit({self.model}, {status.name}, {l1}theta={theta})".replace("'", "")


@partial(jit, static_argnums=2)
def _predict(fit: Fit, points: Array, form: str) -> Array:
    """The fit at the points. `form` is "mean", or an attribute of `Values`: "value" or "log"."""
    if fit.status.ndim:
        return jax.vmap(lambda fit: _predict(fit, points, form))(fit)

    def values(model: Model, frame: Affine, theta: Theta, points: Array) -> Array:
        if form == "mean":
            return moments_at(model, frame, theta, points)[0]
        g = values_at(model, frame, theta, points)
        return getattr(model.target.in_natural_units(g, frame), form)

    return defined_where(fit.converged, values, fit.model, fit.frame, fit.standard_theta, points)


def values_at(model: Model, frame: Affine | None, theta: Theta, points: Array) -> Values:
    """g in the units of `frame`, for a θ in that frame and points (n, d) in natural units."""
    standardise = standardiser(frame)
    return in_blocks(lambda block: model.evaluate(theta, standardise(block)), points)


def moments_at(model: Model, frame: Affine, theta: Theta, points: Array) -> tuple[Array, Array]:
    """A regression's mean and standard deviation at the x of each point, all in natural units."""

    def at(z: Array) -> tuple[Array, Array]:
        mean, sd = model.moments(theta, z)
        return frame.place(z.at[:, -1].set(mean))[:, -1], frame.factor[-1, -1] * sd

    return in_blocks(at, frame.standardise(points))


def distances(
    model: Model, frame: Affine | None, theta: Theta, samples: Tiles | None
) -> tuple[Array, ...]:
    """`Fit.l1` and `Fit.l1_plug_in` for a θ in `frame`, or nothing for a density."""
    standardise = standardiser(frame)

    def means(term: ScoreTerm) -> Array:
        assert samples is not None
        return samples.means(lambda points: term(model.evaluate(theta, standardise(points))))

    return model.target.distances(lambda: model.l1(theta), means)


def ratio_sign(model: Model, frame: Affine, theta: Theta, points: Array) -> Array:
    """sign(r − 1). On held-out rows, its mean under p less that under q is at most L1."""
    return jnp.sign(values_at(model, frame, theta, points).value - 1)
