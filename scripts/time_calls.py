"""Seconds for the first and for a warm call of each single-fit function, in float64.

    python scripts/time_calls.py ROWS COLUMNS [NAME ...]

The fit is a logistic exp-quadratic ratio of two normals.
"""

import sys
import time

import jax
import numpy as np

import jaxbreg as jb

BOOTSTRAP_POINTS = 4_000_000  # it takes 200 replicates, or fewer of a long sample


def calls(rows, columns):
    x, y = np.random.default_rng(0).normal(size=(2, rows, columns))
    arguments = jb.Logistic(), jb.ExpQuadraticRatio(), 0.9 * x + columns**-0.5, y
    ridge = {"penalty": 1e-3}  # 200 rows in 10 columns can be separable
    fitted = {}

    def fit():
        fitted["at"] = *arguments[:2], jb.fit(*arguments, **ridge), *arguments[2:]
        return fitted["at"][2]

    replicates = min(200, BOOTSTRAP_POINTS // rows)
    return {
        "fit": fit,
        "uncertainty": lambda: jb.uncertainty(*fitted["at"], **ridge),
        "row_influence": lambda: jb.row_influence(*fitted["at"], **ridge),
        f"bootstrap of {replicates}": lambda: jb.bootstrap(
            *arguments, replicates=replicates, **ridge
        ),
        "sweep of 3": lambda: jb.sweep(*arguments, penalty=[1e-3, 1e-2, 1e-1]),
    }


def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rows, columns, names = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    for name, call in calls(rows, columns).items():
        if not names or name.split()[0] in names:
            first = seconds(call)
            warm = min(seconds(call) for _ in range(1 if first > 6 else 3))
            print(
                f"{rows:7} x {columns:2}  {name:17} {first:6.1f} s, then {warm:8.4f} s", flush=True
            )
