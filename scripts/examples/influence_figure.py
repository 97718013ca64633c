"""Draw docs/influence.png: influence functions in the paper's setting."""

from pathlib import Path

import jax
from matplotlib.figure import Figure

import jaxbreg as jb

jax.config.update("jax_enable_x64", True)
p, q = jb.populations.normal(0, 1), jb.populations.normal(1, 1)
two_normals = jb.GaussianDifference(), {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
ratio = jb.ExpQuadraticRatio(), {"t0": 0.5, "t1": -1.0, "t2": 0.0}
columns = {
    "Difference, density-power α = 1": (jb.DensityPower(1), *two_normals),
    "Difference, pseudo-spherical α = 1": (jb.PseudoSpherical(1), *two_normals),
    "Ratio, density-power α = 0.1": (jb.DensityPower(0.1), *ratio),
}

figure = Figure(figsize=(13, 7), layout="constrained")
for (title, method), (top, bottom) in zip(columns.items(), figure.subplots(2, 3).T, strict=True):
    jb.plot_influence(*method, p, q, outlier_in="q", ax=top).set_title(title)
    jb.plot_influence_surface(*method, p, q, ax=bottom)
figure.savefig(Path(__file__).parents[2] / "docs/influence.png", dpi=80)
