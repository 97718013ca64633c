"""Series with known change points, and series with none. The published ones are apart."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import signal
from sklearn import datasets


def joined(*segments):
    return np.concatenate(segments), np.cumsum([len(segment) for segment in segments])[:-1]


def classes(rng, load):
    """Laid end to end, each in a random order."""
    rows, labels = load(return_X_y=True)
    return joined(*(rng.permutation(rows[labels == label]) for label in np.unique(labels)))


def autoregressive(rng, shape, *slopes, noise=np.random.Generator.standard_normal):
    rows, columns = shape
    shocks = noise(rng, size=(rows + 500, columns))
    return signal.lfilter([1], [1, *-np.array(slopes)], shocks, axis=0)[500:]


def with_steps(noise, sizes):
    """Equally long segments, at these levels."""
    segments = np.array_split(noise, len(sizes))
    return joined(*(rows + size for rows, size in zip(segments, sizes, strict=True)))


def irregular(rng):
    levels = np.cumsum(rng.choice([-1, 1], 30) * rng.uniform(1.5, 3, 30))
    return joined(*(rng.normal(level, 1, rng.integers(20, 150)) for level in levels))


def ring(rng, n):
    angles = rng.uniform(0, 2 * np.pi, n)
    return np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.2, (n, 2))


def with_outliers(rng):
    series, changes = with_steps(rng.normal(size=600), [0, 1.2, 0])
    return np.where(rng.random(600) < 0.03, 1e4, series), changes


OTHERS = {
    "30 segments": irregular,
    "3% outliers": with_outliers,
    "Cauchy noise": lambda rng: with_steps(rng.standard_cauchy(900), [0, 1.5, 0]),
    "spread, t(3)": lambda rng: joined(*(s * rng.standard_t(3, 300) for s in (1, 2, 1))),
    "skew only": lambda rng: joined(*(s * (rng.gamma(2, size=400) - 2) for s in (1, -1))),
    "ring, then no tie": lambda rng: joined(ring(rng, 300), rng.permuted(ring(rng, 300), axis=0)),
    "counts": lambda rng: joined(*(rng.poisson(rate, 150) for rate in (0.3, 1, 3, 1.5))),
    "3 of 60 columns": lambda rng: with_steps(
        rng.normal(size=(450, 60)), [0, np.arange(60) < 3, 0]
    ),
    "10 rows in 3,000": lambda rng: joined(
        *(rng.normal(m, 1, n) for m, n in [(0, 2000), (3, 10), (0, 990)])
    ),
    "steps in AR(1), 0.6": lambda rng: with_steps(
        autoregressive(rng, (1200, 2), 0.6), [0, 2, 0, -2]
    ),
    "breast cancer": partial(classes, load=datasets.load_breast_cancer),
}


def small_steps(rng, levels, length=100, slope=0.0):
    """Segments at these levels, of about this length, in noise with standard innovations."""
    lengths = np.round(length * rng.uniform(0.7, 1.3, len(levels))).astype(int)
    noise = autoregressive(rng, (lengths.sum(), 1), slope)[:, 0]
    return noise + np.repeat(levels, lengths), lengths.cumsum()[:-1]


TEN = np.arange(10)
SMALL_STEPS = {
    "up and down, evenly": lambda rng: with_steps(rng.normal(size=1000), TEN % 2),
    "even staircase": lambda rng: with_steps(rng.normal(size=1000), TEN),
    "up and down": partial(small_steps, levels=TEN % 2),
    "staircase": partial(small_steps, levels=TEN),
    "either way": lambda rng: small_steps(rng, rng.choice([-1, 1], 10).cumsum()),
    "29 steps": partial(small_steps, levels=np.arange(30) % 2),
    "0.6, 300 rows apart": partial(small_steps, levels=0.6 * (TEN % 2), length=300),
    "1.5, 50 rows apart": partial(small_steps, levels=1.5 * np.arange(20), length=50),
    "1, 60 rows apart": partial(small_steps, levels=TEN % 2, length=60),
    "1.5, in AR(1) of 0.3": partial(small_steps, levels=1.5 * (TEN % 2), slope=0.3),
}


def share_found(find, series, changes):
    """Of the changes, each within a quarter of a mean segment."""
    gaps = np.abs(np.subtract.outer(changes, find(series)))
    return np.mean((gaps <= len(series) / (len(changes) + 1) / 4).any(1))


def table(rng):
    amounts = np.where(rng.random(500) < 0.2, np.nan, rng.lognormal(size=500))
    kinds, cities = rng.choice(["a", "b", None], 500), rng.zipf(1.5, 500).astype(str)
    days = pd.date_range("2020", periods=500)
    return pd.DataFrame({"when": days, "amount": amounts, "kind": kinds, "city": cities})


def normal(*shape):
    return lambda rng: rng.normal(size=shape)


NO_CHANGE = {
    **{f"normal, {n} x {d}": normal(n, d) for n, d in [(15, 1), (100, 1), (10_000, 1), (40, 3)]},
    **{f"normal, {n} x {d}": normal(n, d) for n, d in [(600, 5), (400, 20), (150, 150)]},
    "Cauchy": lambda rng: rng.standard_cauchy((800, 2)),
    "lognormal": lambda rng: rng.lognormal(0, 2, (300, 4)),
    "Dirichlet": lambda rng: rng.dirichlet(rng.uniform(0, 0.2, 20), 500),
    "mostly zeros": lambda rng: rng.exponential(size=(1000, 2)) * (rng.random((1000, 2)) < 0.05),
    "five values": lambda rng: rng.integers(5, size=400),
    "shuffled wine": lambda rng: rng.permutation(datasets.load_wine().data),
    "table with gaps": table,
    **{
        f"AR(1), {slope}, {n} x {d}": lambda rng, shape=(n, d), a=slope: autoregressive(
            rng, shape, a
        )
        for slope, n, d in [
            (0.2, 1000, 1),
            (0.5, 200, 1),
            (0.8, 300, 1),
            (0.95, 1000, 1),
            (0.7, 600, 8),
        ]
    },
    "AR(2), cycling": lambda rng: autoregressive(rng, (800, 1), 1.4, -0.6),
    "AR(1), skewed": lambda rng: autoregressive(
        rng, (800, 1), 0.7, noise=np.random.Generator.lognormal
    ),
    "random walk": lambda rng: rng.normal(size=1000).cumsum(),
}


def ordinary(rng, n=400):
    """Seven kinds of series with no change, each with the size of a step to plant in it."""
    t = np.arange(n)

    def noise(slope=0.0):
        return signal.lfilter([1], [1, -slope], rng.normal(size=n))

    gaps = np.where(rng.random(n) < 0.02, np.nan, 0)
    kinds = {
        "noise": noise(),
        "autoregression": noise(0.8),
        "mild trend": t / n + noise(),
        "trend with gaps": t / 20 + noise(0.5) + gaps,
        "season": 3 * np.sin(2 * np.pi * t / 12) + noise(0.3),
        "growing season": np.exp(t / 300 + 0.2 * np.sin(2 * np.pi * t / 52) + 0.04 * noise(0.3)),
    }
    weekdays = rng.poisson(np.where(t % 7 < 5, 40, 12)).astype(float)
    sized = {kind: (values, 5 * np.nanstd(np.diff(values))) for kind, values in kinds.items()}
    return sized | {"weekdays": (weekdays, 30)}


def alarm_rates(find, rng, draws):
    """By kind: the share with a false change, and the share whose planted step is found alone."""
    rows = []
    for _ in range(draws):
        for kind, (values, step) in ordinary(rng).items():
            at = rng.integers(100, 300)
            found = find(pd.Series(values + step * (np.arange(len(values)) >= at)))
            is_alone = len(found) == 1 and abs(found[0] - at) <= 5
            rows.append((kind, len(find(pd.Series(values))) > 0, is_alone))
    return pd.DataFrame(rows, columns=["kind", "false", "found"]).groupby("kind").mean()


def garch(rng):
    returns, variance = rng.normal(size=1000), 1
    for i in range(len(returns)):
        returns[i] *= variance**0.5
        variance = 0.05 + 0.1 * returns[i] ** 2 + 0.85 * variance
    return returns


# Stationary too, but hard to tell from a series with changes.
AMBIGUOUS = {
    "AR(1), 0.9, 100 x 1": lambda rng: autoregressive(rng, (100, 1), 0.9),
    "AR(1), 0.95, in noise": lambda rng: (
        normal(1000, 1)(rng) + 0.3 * autoregressive(rng, (1000, 1), 0.95)
    ),
    "AR(1), 0.98, faint": lambda rng: (
        normal(1000, 1)(rng) + 0.08 * autoregressive(rng, (1000, 1), 0.98)
    ),
    "random walk in noise": lambda rng: rng.normal(size=1000) + rng.normal(0, 0.1, 1000).cumsum(),
    "GARCH(1, 1)": garch,
}
