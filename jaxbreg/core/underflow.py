"""A density of many columns is tiny, and a user's score of it can underflow."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.scores import Score
from jaxbreg.core.values import Positive, Signed

FEW_COLUMNS = 3  # up to here, densities are seldom so small


def safe_magnification(score: Score, log_peak: Array, signed: bool) -> Array:
    """The logarithm of a factor that lifts g clear of underflow and leaves the score's minimum.

    At such small values nearly every score is a power of g, which a factor only rescales. The peak
    is lifted to 1, or else to a small value, if the score has the same exponent there.
    """
    log_tiny = math.log(jnp.finfo(log_peak.dtype).tiny)
    high, low = 0.0, log_tiny / 8
    peaks = jnp.stack([high, low, jnp.maximum(log_peak, log_tiny / 3.6)])
    logs = (peaks[:, None] - jnp.arange(3, dtype=peaks.dtype)[None]).ravel()
    terms = score.base_term_from_zero(Signed(jnp.exp(logs)) if signed else Positive(logs))
    steps = jnp.diff(lax.stop_gradient(terms).reshape(3, 3))
    seen = (jnp.abs(steps) > jnp.finfo(steps.dtype).tiny).all(1)
    at_high, at_low, own = jnp.where(seen, steps[:, 1], 0) / jnp.where(seen, steps[:, 0], 1)
    is_power = ~seen[2] | (jnp.abs(own - at_low) < 0.01 * at_low)
    lifted = jnp.where(jnp.abs(at_high - at_low) < 1e-4 * at_low, high, low)
    return jnp.where(is_power, jnp.maximum(lifted - lax.stop_gradient(log_peak), 0), 0)
