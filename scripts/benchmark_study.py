"""`jb.study` against `fit_batch` on the same fits, in float64, first call and warm.

    python scripts/benchmark_study.py

The study also draws its data and summarises. It exits with status 1 if it takes over 1.5 times as
long. Each timing has a fresh process.
"""

import json
import subprocess
import sys
import time

import jax
import numpy as np

import jaxbreg as jb

# The score, the model, rows, columns and replicates.
TASKS = {
    "difference, 1,000 rows": (jb.DensityPower(1), jb.GaussianDifference(), 1000, 1, 2000),
    "difference, 10,000 rows": (jb.DensityPower(1), jb.GaussianDifference(), 10_000, 1, 500),
    "ratio, 1,000 rows": (jb.Logistic(), jb.ExpQuadraticRatio(), 1000, 1, 2000),
    "ratio, 3 columns": (jb.Logistic(), jb.ExpQuadraticRatio(), 1000, 3, 500),
}
MOST_RATIO = 1.5


def measure(task, route):
    """Seconds for the first call, and for the best of three more; and the mean L1."""
    jax.config.update("jax_enable_x64", True)
    score, model, n, d, count = TASKS[task]

    def draw(key):
        x, y = jax.random.normal(key, (2, n, d))
        return x, y + 1

    def by_study():
        estimators = {"fit": lambda x, y: jb.fit(score, model, x, y)}
        return jb.study(draw, estimators, replicates=count).summary[0]["mean"]

    def by_batch():
        if route == "drawing":
            data[:] = draw_all(jax.random.split(jax.random.key(0), count))
        return float(np.nanmean(jb.fit_batch(score, model, *data).l1))

    draw_all, data, seconds = jax.jit(jax.vmap(draw)), [], []
    if route == "given":
        data[:] = map(np.asarray, draw_all(jax.random.split(jax.random.key(0), count)))
    for _ in range(4):
        began = time.perf_counter()
        mean = by_study() if route == "study" else by_batch()
        seconds.append(time.perf_counter() - began)
    return seconds[0], min(seconds[1:]), mean


def main():
    print(f"{'seconds, first and warm':26}{'study':>14}{'draw, fit_batch':>18}{'fit_batch':>14}")
    ratios = []
    for task in TASKS:
        found = np.array(
            [
                json.loads(
                    subprocess.check_output(
                        [sys.executable, __file__, task, route], stderr=subprocess.DEVNULL
                    )
                )
                for route in ("study", "drawing", "given")
            ]
        )
        assert np.ptp(found[:, 2]) < 0.01, "the routes disagree"
        ratios.append(found[0, :2] / found[1, :2])
        times = "".join(f"{first:10.2f}{warm:6.2f}" for first, warm, _ in found)
        print(f"{task:24}{times}", flush=True)
    first, warm = np.max(ratios, 0)
    print(f"at most {first:.2f} and {warm:.2f} times as long as drawing and fit_batch")
    return max(first, warm) > MOST_RATIO


if __name__ == "__main__":
    sys.exit(print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else int(main()))
