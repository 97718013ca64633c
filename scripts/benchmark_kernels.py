"""Speed and accuracy of kernel fits beside densratio, and of telescoping against known answers.

    python scripts/benchmark_kernels.py [batch] [methods] [telescoping]

Time it on an idle machine. It exits with status 1 if a target is missed.
"""

import sys
import time
import warnings

import jax
import numpy as np
from densratio import densratio

import jaxbreg as jb

REPLICATES, PEER_REPLICATES = 200, 5


def timed(fn):
    start = time.perf_counter()
    found = jax.block_until_ready(fn())
    return time.perf_counter() - start, found


def shifted():
    """Replicates of N((1, 0), I) and N(0, I), and a ratio's root mean squared error under q."""
    rng = np.random.default_rng(0)
    xs, ys = (rng.normal(mean, 1, (REPLICATES, 1000, 2)) for mean in ([1, 0], 0))
    at = rng.normal(size=(2000, 2))
    return xs, ys, lambda ratio: np.sqrt(np.mean((ratio(at) - np.exp(at[:, 0] - 0.5)) ** 2, -1))


def peer(xs, ys, error):
    """The seconds and the error of densratio's default call, for one replicate."""
    pairs = list(zip(xs, ys, strict=True))[:PEER_REPLICATES]
    with warnings.catch_warnings(action="ignore"):
        seconds, fits = timed(lambda: [densratio(x, y, verbose=False) for x, y in pairs])
    mean = np.mean([error(fit.compute_density_ratio) for fit in fits])
    print(f"{'densratio':32}{seconds / len(fits) * 1e3:7.1f} ms{'':7} error {mean:.2f}")
    return seconds / len(fits), mean


def batch():
    xs, ys, error = shifted()
    theirs, their_error = peer(xs, ys, error)
    keys, met = jax.random.split(jax.random.key(0), REPLICATES), []
    for score, linear in (
        (jb.Logistic(), False),
        (jb.KullbackLeibler(), False),
        (jb.DensityPower(1), False),
        (jb.DensityPower(1), True),
    ):

        def fit(x, y, key, score=score, linear=linear):
            return jb.kernel_fit(score, x, y, key=key, linear=linear)

        (first, _), (warm, fits) = (timed(lambda: jb.map_batch(fit, xs, ys, keys)) for _ in "12")
        ours, mean = warm / REPLICATES, error(fits.predict).mean()
        print(
            f"{str(score) + ', linear' * linear:32}{ours * 1e3:7.1f} ms{theirs / ours:6.0f}x "
            f"error {mean:.2f}, compiling {first - warm:.1f} s"
        )
        met.append(theirs / ours >= 200 and mean <= their_error)
    print("targets: 200x, and no more error")
    return all(met)


def methods():
    xs, ys, error = shifted()
    theirs, _ = peer(xs, ys, error)
    met = []
    for method in "ulsif", "rulsif", "kliep", "logistic", "lsdd":
        estimate = jb.density_difference if method == "lsdd" else jb.density_ratio
        runs = [timed(lambda: estimate(xs[i], ys[i], method=method)) for i in range(21)]  # noqa: B023
        ours = np.mean([seconds for seconds, _ in runs[1:]])
        mean = (
            np.mean([error(fit) for _, fit in runs])
            if method in ("ulsif", "kliep", "logistic")
            else np.nan
        )
        print(
            f"{method:32}{ours * 1e3:7.1f} ms{theirs / ours:6.0f}x error {mean:.2f}, "
            f"first call {runs[0][0]:.1f} s"
        )
        met.append(theirs / ours >= 20)
    print("target: 20x")
    return all(met)


def information(rng, nats, pairs, rows=100_000):
    """Correlated normal pairs, and the same with the pairs broken."""
    rho = np.sqrt(1 - np.exp(-2 * nats / pairs))
    a, noise = rng.normal(size=(2, rows, pairs))
    b = rho * a + np.sqrt(1 - rho**2) * noise
    return np.c_[a, b], np.c_[a, rng.permutation(b)], nats


def telescoping():
    rng, n, met = np.random.default_rng(0), 10_000, []
    cases = {
        "N(0, 1e-12) from N(0, 1)": lambda: (rng.normal(0, 1e-6, n), rng.normal(size=n), 13.316),
        "Laplace, scales 1e-4 and 1": lambda: (rng.laplace(0, 1e-4, n), rng.laplace(size=n), 8.210),
        "N(5, 1) from N(0, 1)": lambda: (rng.normal(5, 1, n), rng.normal(size=n), 12.5),
        "information, 10 columns, cubed": lambda: (
            *(s**3 for s in information(rng, 10, 5, n)[:2]),
            10,
        ),
        "information, 40 columns": lambda: information(rng, 10, 20),
        "information, 80 columns": lambda: information(rng, 20, 40),
    }
    for name, draw in cases.items():
        x, y, truth = draw()
        seconds, found = timed(lambda: jb.divergence(x, y, "kl", method="telescoping"))  # noqa: B023
        low, high = found.interval
        print(
            f"{name:32}{truth:5.1f}: {found.value:5.2f} ({low:.1f} to {high:.2f}) {seconds:.0f} s"
        )
        met.append(abs(found.value / truth - 1) <= 0.1)
    print("target: within 10%")
    return all(met)


if __name__ == "__main__":
    benchmarks = {fn.__name__: fn for fn in (batch, methods, telescoping)}
    if set(sys.argv[1:]) - set(benchmarks):
        sys.exit(__doc__)
    results = [benchmarks[name]() for name in sys.argv[1:] or benchmarks]
    sys.exit(not all(results))
