"""Each column's median and robust standard deviation, found by passes over the rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.pytree import select, unstack
from jaxbreg.core.numerics.sums import weighted_sums
from jaxbreg.core.tiles import Tiles

# A normal's standard deviation, in median and in mean absolute deviations.
SD_PER_MAD = 1.482602218505602
SD_PER_MEAN_DEVIATION = 1.2533141373155
HALF_WEIGHT = 0.5 + 1e-6  # with room for rounding
INTERPOLATIONS = 16  # the most that a median tries before it turns to bisection
MEDIAN_SLACK = 0.01  # the share of the weight by which the median of several columns may be off

#: Takes a function of values (d, n) and of arguments (d, 1), and those arguments for each sample,
#: (samples, d). Returns the function's weighted means, (samples, d).
Means = Callable[..., Array]


class Margins(NamedTuple):
    """Each column's median and robust standard deviation, which is 0 for a constant column."""

    median: Array
    spread: Array

    @classmethod
    def of(cls, columns: Array, weights: Array) -> "Margins":
        """The margins of columns of shape (d, n)."""
        return unstack(cls.of_tiles(Tiles(columns[None], weights[None], None, len(weights))))[0]

    @classmethod
    def of_tiles(cls, samples: Tiles, slack: Array | float | None = None) -> "Margins":
        """The margins of each sample, stacked. A median may be off by this share of the weight."""
        totals = samples.sums(lambda _, weights: weighted_sums(weights > 0, weights))[:, None]
        d = samples.points.shape[1]
        if slack is None:
            rarest = samples.sums(lambda _, w: jnp.where(w > 0, 1 / w, 0).max(), join=jnp.maximum)
            # One column's median is exact. Several may be rough, as they are reweighted more.
            slack = jnp.maximum(1.5 / (totals * rarest[:, None]), MEDIAN_SLACK * (d > 1))

        def median(centre: Array, of_deviations: Array) -> tuple[Array, tuple[Array, Array]]:
            def means(fn: Callable[..., Array], *arguments: Array) -> Array:
                def of_tile(points: Array, weights: Array, centre: Array, *given: Array) -> Array:
                    values = jnp.where(of_deviations, jnp.abs(points.T - centre), points.T)
                    return weighted_sums(fn(values, *given), jnp.maximum(weights, 0))

                return samples.sums(of_tile, *(a[..., None] for a in (centre, *arguments))) / totals

            mean = means(lambda values: values)
            middle = _median(means, mean, slack)
            return middle, (middle, mean)

        # A loop takes the median and then that of the deviations, so that it compiles once.
        first = jnp.zeros((len(samples), d), totals.dtype)
        (centre, mad), (_, mean) = lax.scan(median, first, np.arange(2) == 1)[1]
        return cls(centre, jnp.where(mad > 0, SD_PER_MAD * mad, SD_PER_MEAN_DEVIATION * mean))


def rough_margins(thinned: Tiles) -> tuple[Margins, Array]:
    """The margins of a few hundred rows, and whether all the rows would give much the same.

    They may not if a column's median or its MAD lies at a tie or at the edge of a gap, as it does
    when nearly half of the rows are outliers.
    """
    median, spread = margins = Margins.of_tiles(thinned, 2 * thinned.width**-0.5)

    def shares(points: Array, weights: Array, median: Array, mad: Array) -> Array:
        gaps = jnp.abs(points.T - median[:, None])
        return jnp.stack([weighted_sums(gaps < k * mad[:, None], weights) for k in (0.5, 2)])

    inner, outer = thinned.sums(shares, median, spread / SD_PER_MAD).swapaxes(0, 1)
    # A normal has 0.26 and 0.82 of its weight there, and a Cauchy law 0.30 and 0.70.
    return margins, ((inner > 0.1) & (inner < 0.4) & (outer > 0.6)).all()


def _median(means: Means, mean: Array, slack: Array | float) -> Array:
    """The medians of values with this `mean`, to within a share `slack` of the weight.

    XLA sorts slowly, so this narrows a bracket around the median instead. Interpolation is quick on
    smooth data. Ties and outliers defeat it, so it gives way to bisection of the floats' bits,
    which takes at most one pass for each bit.
    """
    info = jnp.finfo(mean.dtype)
    unsigned = jnp.dtype(f"uint{info.bits}").type
    sign = unsigned(1 << (info.bits - 1))

    def key(value: Array) -> Array:
        """An integer that sorts as the value does."""
        raw = lax.bitcast_convert_type(value, unsigned)
        return jnp.where(raw >= sign, ~raw, raw | sign)

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (low, high), (below_low, below_high), passes = state
        share = jnp.clip((HALF_WEIGHT - below_low) / (below_high - below_low), 0.1, 0.9)
        between, middle = low + share * (high - low), key(low) + ((key(high) - key(low)) >> 1)
        middle = jnp.where(middle >= sign, middle ^ sign, ~middle)
        useful = (passes < INTERPOLATIONS) & (low < between) & (between < high)
        pivot = jnp.where(useful, between, lax.bitcast_convert_type(middle, mean.dtype))
        below = means(jnp.less, pivot)
        moved = jnp.stack([below <= HALF_WEIGHT, below > HALF_WEIGHT]) & is_wide(state)[None]
        ends, shares = select(moved, (pivot[None], below[None]), state[:2])
        return ends, shares, passes + 1

    def is_wide(state: tuple[Array, Array, Array]) -> Array:
        (low, high), (below_low, below_high), _ = state
        return (below_high - below_low > slack) & (key(high) - key(low) > 1) & (low < high)

    def excess(values: Array, low: Array, high: Array) -> Array:
        return jnp.where((low <= values) & (values < high), values - low, 0)

    # By Markov's inequality, the median lies within this distance of the mean.
    reach = 2.5 * means(lambda values, mean: jnp.abs(values - mean), mean)
    ends = jnp.stack([jnp.where(reach < info.max, mean + w * reach, w * jnp.inf) for w in (-1, 1)])
    state = ends, jnp.stack([jnp.zeros_like(mean), jnp.ones_like(mean)]), jnp.zeros((), jnp.int32)
    (low, high), shares, _ = lax.while_loop(lambda state: is_wide(state).any(), narrow, state)
    # The median is the mean within the bracket, which is exact if that holds a single value.
    return low + means(excess, low, high) / (shares[1] - shares[0])
