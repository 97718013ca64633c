"""Real data: how far apart are malignant and benign tumours in each of 30 measurements?

Each measurement is one replicate of a batch. The difference and ratio routes are then run again
with gross outliers planted in both samples. The data is the Wisconsin diagnostic set that
scikit-learn ships (Wolberg, Street and Mangasarian).
"""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxbreg as jb

OUTLIER_SHARE = 0.03
ROUTES = {
    "difference": (jb.DensityPower(1), jb.GaussianDifference()),
    "ratio": (jb.DensityPower(0.1), jb.ExpQuadraticRatio()),
}


def with_outliers(samples, rng):
    """Add rows that are a hundred times as spread out, as a slipped decimal point would be."""
    count = round(OUTLIER_SHARE * samples.shape[1])
    centre, spread = samples.mean(1, keepdims=True), samples.std(1, keepdims=True)
    return np.c_[samples, rng.normal(centre, 100 * spread, (len(samples), count))]


def compare():
    """The measurements' names, and for each route its fits without and with outliers."""
    data, rng = load_breast_cancer(), np.random.default_rng(0)
    # Benign over malignant: a ratio is best estimated with the wider sample below the line.
    clean = [data.data[data.target == label].T for label in (1, 0)]
    spoilt = [with_outliers(samples, rng) for samples in clean]
    return data.feature_names, {
        route: [jb.fit_batch(*method, *samples) for samples in (clean, spoilt)]
        for route, method in ROUTES.items()
    }


def shown(fits, index):
    failure = jb.Status(int(fits.status[index])).name.lower()
    return f"{fits.l1[index]:.2f}" if fits.converged[index] else failure


def main():
    jax.config.update("jax_enable_x64", True)
    names, results = compare()
    print(f"{'L1':24}" + "".join(f"{route:>14}{'+ outliers':>14}" for route in results))
    for index in np.argsort(-results["difference"][0].l1):
        cells = [shown(fits, index) for pair in results.values() for fits in pair]
        print(f"{names[index]:24}" + "".join(f"{cell:>14}" for cell in cells))
    print()
    for route, (clean, spoilt) in results.items():
        change = np.abs(spoilt.l1 - clean.l1)
        print(
            f"{route}: {clean.converged.sum()} fits converge, and {spoilt.converged.sum()} with "
            f"outliers, which move L1 by a median of {np.nanmedian(change):.2f} "
            f"and at most {np.nanmax(change):.2f}."
        )


if __name__ == "__main__":
    main()
