"""Problems from published benchmarks, with the best published figure for each. NumPy only.

The generators are written from the published settings. The figures come from result files in
the authors' repositories: antoninschrab/mmdfuse-paper (200 runs; it also holds MMDAgg's),
jmkuebler/autoML-TST-paper (500 runs), google/empirical_calibration (1,000 runs) and
mlondschien/changeforest-simulations (500 runs).
"""

from functools import partial

import numpy as np


def four_modes(rng, n, sd):
    """Normals at (±20, ±20). In y, one of them has this standard deviation."""
    corners = 20.0 * np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]])

    def draw(sd):
        mode = rng.integers(4, size=n)
        return corners[mode] + rng.normal(size=(n, 2)) * np.where(mode == 3, sd, 1)[:, None]

    return draw(1), draw(sd)


def perturbed_uniform(rng, n, d, height):
    """The unit cube with a smooth wave of random sign in each of its 2^d cells, against none."""

    def wave(u):
        t = np.where(u < 0.5, 4 * u - 1, 4 * u - 3)
        return np.sign(0.5 - u) * np.exp(1 - 1 / np.maximum(1 - t * t, 1e-12))

    signs, points = rng.choice([-1, 1], (2,) * d), rng.random((6 * n, d))
    cell, within = np.divmod(2 * points, 1)
    density = 1 + height * signs[tuple(cell.astype(int).T)] * wave(within).prod(1)
    return points[rng.random(6 * n) * (1 + height) < density][:n], rng.random((n, d))


def blobs(rng, n):
    """Nine normals on a grid, which are round in x and tilted in y."""
    tilts = [-0.02, -0.022, -0.024, -0.026, 0, 0.02, 0.022, 0.024, 0.026]
    roots = np.linalg.cholesky([[[0.03, t], [t, 0.03]] for t in tilts])
    centres = rng.integers(3, size=(2, n, 2))
    noise = np.einsum("ni,nij->nj", rng.normal(size=(n, 2)), roots[centres[1] @ [3, 1]])
    return centres[0] + rng.normal(0, 0.03**0.5, (n, 2)), centres[1] + noise


# Name: (draw(rng) -> (x, y), the best published power at 5%, the test that has it).
POWER = {
    "four_modes_narrow": (partial(four_modes, n=500, sd=0.6), 0.945, "MMD-Fuse"),
    "four_modes_wide": (partial(four_modes, n=500, sd=1.8), 0.91, "MMDAgg"),
    "perturbed_1d": (partial(perturbed_uniform, n=500, d=1, height=0.3), 0.605, "MMDAgg"),
    "perturbed_2d": (partial(perturbed_uniform, n=500, d=2, height=0.8), 0.885, "MMD-Fuse"),
    "blobs": (partial(blobs, n=180), 0.56, "AutoML"),
}


def kang_schafer(rng, n=1000):
    """True covariates, distorted ones, who is treated, and an outcome that treatment leaves alone.

    Weight the untreated to the treated, and the difference in mean outcome should be 0. Its best
    published RMSE is 0.082 given the true covariates and 2.71 given the distorted ones, both by
    calibration, the second on products and logarithms that its authors chose.
    """
    z = rng.normal(size=(n, 4))
    a, b, c, d = z.T
    distorted = np.c_[
        np.exp(a / 2), b / (1 + np.exp(a)) + 10, (a * c / 25 + 0.6) ** 3, (b + d + 20) ** 2
    ]
    treated = rng.random(n) < 1 / (1 + np.exp(z @ [1, -0.5, 0.25, 0.1]))
    return z, distorted, treated, 210 + z @ [27.4, 13.7, 13.7, 13.7] + rng.normal(size=n)


def middle_third(rng, mean, correlation):
    series = rng.normal(size=(600, 5))
    common = rng.normal(size=(200, 1))
    series[200:400] = mean + (1 - correlation) ** 0.5 * series[200:400] + correlation**0.5 * common
    return series, [200, 400]


def dirichlet_segments(rng):
    changes = [100, 130, 220, 320, 370, 520, 620, 740, 790, 870]
    lengths = np.diff([0, *changes, 1000])
    return np.vstack([rng.dirichlet(rng.uniform(0, 0.2, 20), k) for k in lengths]), changes


# Name: (draw(rng) -> (series, first rows of new segments), the best published adjusted Rand index).
# The number of changes is not given to the methods.
CHANGES = {
    "mean": (partial(middle_third, mean=2, correlation=0), 0.998, "kernel change points"),
    "correlation": (partial(middle_third, mean=0, correlation=0.7), 0.952, "kernel change points"),
    "dirichlet": (dirichlet_segments, 0.986, "changeforest"),
}
