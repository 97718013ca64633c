"""Fit random small models of one's own: `python tests/random_models.py SEED`.

Each line of output names a fit before it starts, so the last one shows what aborted the process.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxbreg as jb

SHIFT, ROWS = 0.5, 2000

# Score matching comes most often, since only it differentiates a model by its points.
METHODS = [
    *6 * [(jb.DensityModel, jb.Hyvarinen())],
    (jb.DensityModel, jb.KullbackLeibler()),
    (jb.DensityModel, jb.Gamma(0.2)),
    (jb.DifferenceModel, jb.DensityPower(1)),
    (jb.DifferenceModel, jb.Bregman(jnp.square)),
    (jb.RatioModel, jb.Logistic()),
    (jb.RatioModel, jb.Brier()),
    (jb.RatioModel, jb.Tsallis(1.2)),
    (jb.RatioModel, jb.PseudoSpherical(0.2)),
]

# These are one function, written in ways that compile differently.
SQUARES = [
    lambda z: (z**2).sum(),
    lambda z: z @ z,
    lambda z: sum(part * part for part in z),
    lambda z: -2 * jax.scipy.stats.norm.logpdf(z).sum() - len(z) * jnp.log(2 * jnp.pi),
]


def random_model(kind, d, rng):
    """A normal with a random choice of free parameters, or its comparison with N(0, I)."""
    square = SQUARES[rng.integers(len(SQUARES))]
    init = {"mean": np.full(d if rng.random() < 0.7 else 1, 0.6 * SHIFT / d**0.5)}
    if kind is jb.DensityModel or rng.random() < 0.5:
        init["log_precision"] = 0.0

    def log_normal(point, mean=0.0, log_precision=0.0):
        constant = d * (log_precision - jnp.log(2 * jnp.pi))
        return (constant - jnp.exp(log_precision) * square(point - mean)) / 2

    def fn(theta, point):
        p, q = log_normal(point, **theta), log_normal(point)
        if kind is jb.DifferenceModel:
            return jnp.exp(p) - jnp.exp(q)
        return p - q if kind is jb.RatioModel else p

    return kind(fn, init)


def main(seed):
    rng = np.random.default_rng(seed)
    columns = rng.permutation(np.linspace(1, 20, len(METHODS)).round().astype(int))
    for (kind, score), d in zip(METHODS, columns.tolist(), strict=True):
        x64 = bool(rng.integers(2))
        print(kind.__name__, score, f"in {d} columns, {x64=}:", end=" ", flush=True)
        x, y = rng.normal(size=(2, ROWS, d))
        samples = [x + SHIFT / d**0.5, y][: kind.target.samples]
        with jax.enable_x64(x64):
            fit = jb.fit(score, random_model(kind, d, rng), *samples)
        shift = np.mean(np.asarray(fit.theta["mean"])) * d**0.5
        print(jb.Status(int(fit.status)).name, shift, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
