"""Finding the clusters of a sample one by one, the densest first."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.sample import Rows
from jaxbreg.core.standardise import Frame, faded_moments, reweighted
from jaxbreg.core.thinning import drawn

NEIGHBOURS = 4
CHANCE_ROWS = 10


def densest_cluster(rows: Rows, bulk: Frame) -> Frame:
    """A normal for the rows around the highest mode, with distances in the units of `bulk`.

    Its width is 0 if the rows are all tied.
    """
    d = rows.points.shape[1]
    uniforms = np.random.default_rng(0).random(256 if d == 1 else 512, np.float32)
    some = rows.points[drawn(rows.weights, uniforms)]
    z = bulk.standardise(some)
    gaps = sum(jnp.square(column[:, None] - column[None]) for column in z.T)

    def next_neighbour(_: int, reach: Array) -> Array:  # ties count once
        further = jnp.where(gaps > reach[None], gaps, jnp.inf).min(0)
        return jnp.where(further < jnp.inf, further, reach)

    reach = lax.fori_loop(0, NEIGHBOURS, next_neighbour, jnp.zeros_like(z[:, 0]))
    seed = Frame(some[reach.argmin()], bulk.factor * jnp.sqrt(reach.min()))
    rows_per_weight = rows.weights.sum() / jnp.square(rows.weights).sum()
    least_volume = seed.log_volume + d * math.log(0.01)

    def improve(_: int, cluster: Frame) -> Frame:
        moments = faded_moments(*rows, cluster.centre, linalg.invert_lower(cluster.factor))
        step, mass = reweighted(moments), moments[0, 0]
        # Few rows may be a chance clump. Widening lets the search escape it.
        doubt = jnp.minimum(CHANCE_ROWS / (mass * rows_per_weight), 4)
        covariance = (1 + doubt) * step.covariance + doubt / 20 * linalg.identity(step.centre)
        better = cluster.after(Frame(step.centre, linalg.cholesky(covariance)))
        usable = better.log_volume > least_volume  # else it is shrinking onto tied rows
        return jax.tree.map(lambda new, old: jnp.where(usable, new, old), better, cluster)

    return lax.fori_loop(0, 10, improve, seed)
