"""Save one fit of every kind in tests/stored/saved_format_N, with what it printed and returned.

Run it once for each released format, with that release of jaxbreg on the path:

    python tests/saving/write_stored.py N [names]

Format 1 is from commit c5a6c81, and format 4 is from 6eba3b8. Never write a folder again.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxbreg as jb

STORED = Path(__file__).parents[1] / "stored"
ATTRIBUTES = (
    *("method", "relative", "penalty", "kernel", "bandwidth", "bandwidth_matrix", "bounds"),
    *("weights", "effective_size", "overlap", "uncovered", "balance", "note", "left_out"),
)


def points_of(stored):
    """A list is an array. A dict is a table, with each column's dtype and cells."""
    if isinstance(stored, list):
        return np.array(stored)
    return pd.DataFrame(
        {name: pd.Series(cells, dtype=object).astype(t) for name, (t, cells) in stored.items()}
    )


def observed(fitted, points):
    """All that a user can ask of a fitted function, as plain values."""
    seen = {name: getattr(fitted, name) for name in ATTRIBUTES if hasattr(fitted, name)}
    seen |= {"class": type(fitted).__name__, "printed": str(fitted), "values": fitted(points)}
    if hasattr(fitted, "log"):
        seen["logs"] = fitted.log(points)
    return json.loads(json.dumps(seen, default=lambda array: array.tolist()))


def _stored_points(points):
    if isinstance(points, np.ndarray):
        return points.tolist()
    stored = {}
    for name, column in points.items():
        cells = [None if pd.isna(cell) else cell for cell in column.tolist()]
        if column.dtype.kind in "mM":
            cells = [None if cell is None else str(cell) for cell in cells]
        stored[name] = str(column.dtype) if column.dtype.kind in "mMfib" else "object", cells
    return stored


def _typed(rng, side, n=300):
    table = pd.DataFrame(
        {
            "id": [f"row{side}-{i}" for i in range(n)],
            "v": np.where(rng.random(n) < 0.05 + 0.2 * side, np.nan, rng.normal(side, 1, n)),
            "kind": rng.choice(["a", "b", "é=1", None], n, p=np.roll([0.5, 0.1, 0.3, 0.1], side)),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.poisson(40 + 5 * side, n), "D"),
            "wait": pd.to_timedelta(rng.poisson(50 + 6 * side, n), "s"),
            "single": np.float32(rng.normal(0.6 * side, 1, n).round(1)),
            "flag": rng.random(n) < 0.3 + 0.3 * side,
        }
    )
    table.loc[5, "day"] = pd.NaT
    return table


def _written(rng, side, n=300):
    days = pd.Timestamp("1931-01-01") + pd.to_timedelta(rng.integers(0, 200, n) + 70 * side, "D")
    amounts, hours = rng.normal(30 + 5 * side, 5, n), rng.integers(0, 12, n) + 4 * side
    return pd.DataFrame(
        {
            "id": [None if i < 3 + 60 * side else f"row{side}-{i}" for i in range(n)],
            "day": days.strftime("%d/%m/%Y"),
            "price": [f"{amount:.2f} €".replace(".", ",") for amount in amounts],
            "clock": [f"{hour:02}:{rng.integers(60):02}" for hour in hours],
            "agreed": rng.choice(["yes", "no"], n, p=np.roll([0.3, 0.7], side)),
            "dose": ["refused" if u < 0.05 + 0.2 * side else f"{u:.3f}" for u in rng.random(n)],
        }
    )


def cases(number):
    """By name, a function that fits, and the points at which to evaluate its fit."""
    rng = np.random.default_rng(0)
    ratio, difference, kde = jb.density_ratio, jb.density_difference, jb.kde

    typed = _typed(rng, 0), _typed(rng, 1)
    rows = pd.concat([side[:8] for side in typed], ignore_index=True)
    rows.loc[0, "kind"], rows.loc[1, "v"] = "new", np.nan
    x, y = rng.normal([[[0, 5]], [[1, 5]]], [[[1, 3]], [[1, 5]]], (2, 300, 2))
    at, u, v = np.r_[x[:5], y[:5], [[40, -300]]], x[:, 0], y[:, 0]
    steps = np.r_[np.abs(u[:220]), np.full(80, -1.0)], 3 * v.round(1)
    wide = rng.normal(size=(2, 400, 9))
    wide[..., 0], wide[..., 2] = 7, wide[..., 1] + 0.05 * wide[..., 2]
    wide[0, :, 2], wide[0, :60, 5] = wide[0, :, 1] + 0.06 * np.sin(9 * wide[0, :, 3]), 1e3
    ring = rng.normal(size=(2, 600, 2))
    ring[0] *= (1.3 + 0.1 * ring[0, ::-1, :1]) / np.linalg.norm(ring[0], axis=1, keepdims=True)
    tails = np.exp(2 * rng.normal(size=(2, 400, 3)) + [[[0]], [[1]]])
    tails[0, :, 1] *= tails[0, :, 0] ** 0.7
    outliers = x.copy(), y.copy()
    outliers[0][:20], outliers[1][:30] = 50 + x[:20], -40 + y[:30]
    constant = np.c_[np.full(300, 2.0), x], np.c_[np.full(300, 2.0), y]
    grid = np.linspace(-2, 3, 6)

    def near(*samples):
        return np.concatenate([sample[:: len(sample) // 12] for sample in samples])

    def named(fit, model, *samples, **options):
        return lambda: fit(*samples, model=model, **options), near(*samples)

    every = {
        "terms_table": (lambda: ratio(*typed), rows),
        "terms_steps": (lambda: ratio(*steps), near(*steps)),
        "terms_mixes": (lambda: ratio(*wide), near(*wide)),
        "terms_ring": (lambda: ratio(*ring), near(*ring)),
        "terms_ranks": (lambda: ratio(*tails), near(*tails)),
        "terms_outliers": (lambda: ratio(*outliers, relative=0.2), np.r_[at, near(*outliers)]),
        "terms_none": (lambda: ratio(u, u[::-1] + 0.01), at[:, 0]),
        "terms_constant": (lambda: ratio(0 * u, 0 * v), at[:, 0]),
        "ulsif": (lambda: ratio(x, y, method="ulsif"), at),
        "rulsif_table": (lambda: ratio(*typed, method="rulsif"), rows),
        "kliep": (lambda: ratio(*constant, method="kliep"), near(*constant)),
        "logistic": (lambda: ratio(x, y, method="logistic"), at),
        "score": (lambda: ratio(x, y, score=jb.KullbackLeibler()), at),
        "ulsif_none": (lambda: ratio(x, x[::-1] + 0.01, method="ulsif"), at),
        "ulsif_constant": (lambda: ratio(0 * x, 0 * y, method="ulsif"), at),
        "lsdd": (lambda: difference(*constant), near(*constant)),
        "lsdd_none": (lambda: difference(x, x[::-1] + 0.01), at),
        "lsdd_constant": (lambda: difference(0 * x, 0 * y), at),
        "quadratic": named(ratio, jb.ExpQuadraticRatio(), u + 1e6, v + 1e6),
        "quadratic_2d": named(ratio, jb.ExpQuadraticRatio(), x, y),
        "kernel_ratio": named(ratio, jb.KernelRatio(x[:6], np.r_[1.5, 4]), x, y, penalty=1e-3),
        "linear_ratio": named(ratio, jb.KernelRatio(grid, 1.5, linear=True), u, v, penalty=1e-3),
        "normals": named(difference, jb.GaussianDifference(), u, u[::-1] + 0.01),
        "scaled_normals": named(difference, jb.Scaled(jb.GaussianDifference()), x, y + [1, 0]),
        "kernel_difference": named(difference, jb.KernelDifference(grid, 1.0), u, v, penalty=1e-3),
        "kde": (lambda: kde(u[:40], weights=np.arange(40.0)), at[:, 0]),
        "kde_table": (lambda: kde(typed[0][:40], kernel="laplace", bandwidth="rule"), rows),
        "kde_2d": (lambda: kde(x[:40], kernel="second_derivative", bandwidth=[0.5, 2]), at),
        "penalised": (lambda: jb.penalised_density(u, penalty=1e-3), at[:, 0]),
    }
    if number == 1:
        return every

    written = _written(rng, 0), _written(rng, 1)
    cells = pd.concat([side[:8] for side in written], ignore_index=True)
    cells.loc[0, "day"], cells.loc[1, "price"] = "01/02/31", "31,500 €"
    corner = np.dstack([rng.random((2, 3000, 6)), rng.integers(0, 300, (2, 3000))])
    corner[0, :600, :4] /= 2
    corner[0, 1000:2000, :4] = 1 - corner[0, 1000:2000, :4] * [0.3, 0.5, 0.4, 0.7]
    corner[0, ::2, 6] = corner[0, ::2, 6] // 2 * 2
    codes = [rng.choice(4**5, 6000, p=law) for law in rng.dirichlet(np.ones(4**5), 2)]
    profiles = [1.0 * np.transpose(np.unravel_index(side, 5 * [4])) for side in codes]
    narrow = np.c_[rng.laplace(0, 0.01, 1500), rng.integers(0, 2, 1500), np.ones(1500)]
    broad = np.c_[rng.exponential(1, 1500) - 0.5, rng.integers(0, 3, 1500), np.ones(1500)]
    square, chain, weights = rng.random((40, 2)), {"method": "telescoping"}, jb.importance_weights
    bounded = {"bandwidth": [[0.1, 0.05], [0.05, 0.2]], "bounds": [(None, 1), (0, 1)]}
    rounded, some = (x.round(1), y.round(1)), ["kind", "single"]
    every |= {
        "terms_text": (lambda: ratio(*written), cells),
        "terms_trees": (lambda: ratio(*corner), near(*corner)),
        "terms_rows": (lambda: ratio(*profiles), np.r_[near(*profiles), profiles[0][:4, ::-1]]),
        "terms_ties": (lambda: ratio(*rounded), np.float32(near(*rounded)).astype(float)),
        "chain": (lambda: ratio(narrow, broad, **chain), near(narrow, broad)),
        "chain_gap": (lambda: ratio(u + 7, v, **chain), near(u + 7, v)),
        "kde_bounded": (lambda: kde(square, **bounded), np.r_[square[:4], 2 * square[:9] - 0.5]),
        "kde_text": (lambda: kde(written[0][["day", "price"]][:60], bandwidth="rule"), cells),
        "weights": (lambda: weights(source=x, target=y), at),
        "weights_table": (lambda: weights(source=typed[0], target=typed[1], cap=5), rows),
        "weights_tilt": (lambda: weights(source=typed[0], target=typed[1], columns=some), rows),
        "weights_kernels": (lambda: weights(source=x, target=y, method="ulsif", cap=None), at),
    }
    if number == 4:
        return every

    long = pd.DataFrame({"serial": 2**60 + rng.integers(0, 100, 40)})
    return every | {
        "kde_pole": (lambda: kde(u**2, bounds=(0, None)), np.r_[-1, 0, 1e-6, at[:, 0] ** 2]),
        "kde_long": (lambda: kde(long, bandwidth=3), long[:5] + 1),
    }


def main(number, *names):
    jax.config.update("jax_enable_x64", True)
    folder = STORED / f"saved_format_{number}"
    folder.mkdir(exist_ok=True)
    for name, (fit, points) in cases(int(number)).items():
        if name in names or not names:
            fitted, stored = fit(), _stored_points(points)
            jb.save(fitted, folder / f"{name}.npz")
            expected = {"points": stored, "observed": observed(fitted, points_of(stored))}
            (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")
            print(f"{name}: {fitted}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
