"""The result of a fit."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.frame import Frame
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.objective import values_at
from jaxbreg.core.sample import Measure, Sample
from jaxbreg.core.status import Status, first_of, is_estimate
from jaxbreg.core.values import Positive


@jax.tree_util.register_dataclass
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

    >>> fit = jb.fit(jb.DensityPower(1), jb.GaussianDifference(), x, y)
    >>> fit.predict([-1.0, 0.5, 2.0]).shape
    (3,)
    """

    theta: Theta
    l1: Array
    status: Array
    steps: Array
    model: Model
    frame: Frame
    standard_theta: Theta
    pinned: Array
    held_out: tuple[Array, ...] = ()
    l1_plug_in: Any = None

    @classmethod
    def of(
        cls,
        model: Model,
        frame: Frame,
        theta: Theta,
        status: Array,
        steps: Array,
        samples: Sequence[Measure],
        pinned: Array | bool = False,
        held_out: tuple[Array, ...] = (),
    ) -> "Fit":
        """The result for a θ in `frame`."""
        inexact = is_estimate(status) & ~model.integrates_well(theta, samples)
        status = first_of((inexact, Status.BAD_INTEGRAL), otherwise=status)
        # A factor rather than a choice, so that a failure's derivatives are NaN too.
        validity = jnp.where(is_estimate(status), 1, jnp.nan).astype(frame.centre.dtype)
        theta = jax.tree.map(lambda leaf: leaf * validity, theta)
        if held_out:
            samples = [rows.only(part) for rows, part in zip(samples, held_out, strict=True)]  # type: ignore[attr-defined]
            x, y = (rows.expect(partial(ratio_sign, model, frame, theta)) for rows in samples)
            l1 = jnp.maximum(x - y, 0)
        else:
            l1 = implied_l1(model, frame, theta, samples)
        plug_in = l1
        if model.target is Target.RATIO:
            plug_in = implied_l1(model, frame, theta, samples, plug_in=True)
        l1, plug_in = (jnp.minimum(value, 2) * validity for value in (l1, plug_in))
        return cls(
            model.transform(theta, frame),
            l1,
            status,
            steps,
            model,
            frame,
            theta,
            jnp.asarray(pinned),
            held_out,
            plug_in,
        )

    @property
    def converged(self) -> Array:
        """Whether the fit is an estimate: its status is CONVERGED, RIDGE or STOPPED_EARLY."""
        return is_estimate(self.status)

    def __getitem__(self, index: Any) -> "Fit":
        """Some replicates of a batch."""
        if isinstance(index, int) and not -len(self.status) <= index < len(self.status):
            raise IndexError(f"There is no replicate {index} among {len(self.status)}.")
        return jax.tree.map(lambda part: part[index], self)

    def predict(self, points: Any) -> Array:
        """The fitted difference, ratio or density at points (m,) or (m, d). Returns (..., m)."""
        if jnp.ndim(self.status):
            return jax.vmap(lambda fit: fit.predict(points))(self)
        d = len(self.frame.centre)
        rows = jnp.asarray(Sample(points).points, self.frame.centre.dtype)
        if rows.shape[1:] != (d,) and (d > 1 or rows.ndim != 1):
            raise ValueError(f"points must have shape (m, {d}) like the data, not {rows.shape}.")
        g = values_at(self.model, self.standard_theta, rows.reshape(-1, d), self.frame)
        if self.model.target is Target.RATIO:
            return g.value
        return g.times(jnp.exp(-self.frame.log_volume)).value

    def __repr__(self) -> str:
        if isinstance(self.status, jax.core.Tracer) or not hasattr(self.status, "shape"):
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
            theta = f"<{self.model.freedom(self.theta):,} numbers>"
        l1 = "" if self.model.target is Target.DENSITY else f"l1={self.l1:.4g}, "
        return f"Fit({self.model}, {status.name}, {l1}theta={theta})".replace("'", "")


def implied_l1(
    model: Model, frame: Frame, theta: Theta, samples: Sequence[Measure], plug_in: bool = False
) -> Array:
    """The L1 distance for a θ in `frame`; NaN for a single density."""
    if model.target is Target.DENSITY:
        return jnp.full_like(frame.centre[0], jnp.nan)
    if model.target is Target.DIFFERENCE:
        return model.l1(theta)
    term = partial(ratio_l1_term, model, frame, theta, plug_in)
    return samples[1].expect(term) + (0 if plug_in else samples[0].expect(term))


def ratio_l1_term(model: Model, frame: Frame, theta: Theta, plug_in: bool, points: Array) -> Array:
    """|r − 1| / (r + 1), whose means under p and q add up to L1; or |1 − r|, for q alone."""
    r = values_at(model, theta, points, frame)
    if plug_in:
        return jnp.abs(1 - r.value)
    if isinstance(r, Positive):
        return jnp.abs(jnp.tanh(r.log / 2))
    return jnp.abs(1 - 2 / (1 + jnp.maximum(r.value, 0)))


def ratio_sign(model: Model, frame: Frame, theta: Theta, points: Array) -> Array:
    """sign(r − 1). On held-out rows, its mean under p less that under q is at most L1."""
    return jnp.sign(values_at(model, theta, points, frame).value - 1)
