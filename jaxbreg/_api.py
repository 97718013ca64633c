"""The public names."""

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import map_batch
from jaxbreg.batch.sweep import Sweep, sweep
from jaxbreg.batch.uncertainty import Bootstrap, bootstrap, uncertainty
from jaxbreg.core.fit import fit, objective
from jaxbreg.core.inference.influence import (
    Influence,
    bias_bound,
    influence,
    row_influence,
    row_weights,
)
from jaxbreg.core.inference.sandwich import Uncertainty
from jaxbreg.core.kernels.losses import kl_loss, l1_loss, l2_loss, mmd_loss
from jaxbreg.core.kernels.search import kernel_fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.custom import RatioModel, RieszModel, thaw
from jaxbreg.core.models.glm import GLM
from jaxbreg.core.models.integrated import ConditionalModel, DensityModel, DifferenceModel
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import (
    Bregman,
    Brier,
    DensityPower,
    Gamma,
    Hyvarinen,
    KullbackLeibler,
    Logistic,
    PseudoSpherical,
    Score,
    Tsallis,
)
from jaxbreg.core.solvers.gradient import BFGS, Optax
from jaxbreg.core.solvers.minibatch import Minibatch
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.status import Status
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Signed
from jaxbreg.estimators.density.kde import KDE, kde
from jaxbreg.estimators.density.penalised_density import PenalisedDensity, penalised_density
from jaxbreg.estimators.divergence import Distance, divergence, l1_distance
from jaxbreg.estimators.permutation.two_sample_test import TwoSampleTest, two_sample_test
from jaxbreg.estimators.ratios import (
    DensityDifference,
    DensityRatio,
    density_difference,
    density_ratio,
)
from jaxbreg.estimators.weights.importance_weights import Weights, importance_weights
from jaxbreg.plots.influence import plot_influence, plot_influence_surface
from jaxbreg.plots.results import plot_balance, plot_changes, plot_columns, plot_many, plot_weights
from jaxbreg.plots.samples import plot_difference, plot_ratio, plot_samples
from jaxbreg.saving.archive import load, save
from jaxbreg.studies.results import Study
from jaxbreg.studies.study import study
from jaxbreg.tables.changes.change_points import change_points
from jaxbreg.tables.changes.change_scores import change_scores
from jaxbreg.tables.compare import Comparison, compare
from jaxbreg.tables.compare_many import compare_many
from jaxbreg.tables.findings.finding import Finding
from jaxbreg.theory import populations
from jaxbreg.theory.estimators import (
    RobustFit,
    corrected_l1,
    difference_auto,
    ratio_robust,
    two_stage,
    two_step,
)
from jaxbreg.theory.robustness import InfluenceCheck, Sensitivity, check_influence, sensitivity

__all__ = [
    "BFGS",
    "Bootstrap",
    "Bregman",
    "Brier",
    "Comparison",
    "ConditionalModel",
    "DensityDifference",
    "DensityModel",
    "DensityPower",
    "DensityRatio",
    "DifferenceModel",
    "Distance",
    "ExpQuadraticRatio",
    "Finding",
    "Fit",
    "GLM",
    "Gamma",
    "Gaussian",
    "GaussianDifference",
    "Hyvarinen",
    "Influence",
    "InfluenceCheck",
    "KDE",
    "KernelDifference",
    "KernelRatio",
    "KullbackLeibler",
    "Logistic",
    "Minibatch",
    "Model",
    "Newton",
    "Optax",
    "PenalisedDensity",
    "Positive",
    "PseudoSpherical",
    "RatioModel",
    "RieszModel",
    "RobustFit",
    "Sample",
    "Scaled",
    "Score",
    "Sensitivity",
    "Signed",
    "Status",
    "Study",
    "Sweep",
    "Target",
    "Tsallis",
    "TwoSampleTest",
    "Uncertainty",
    "Weights",
    "bias_bound",
    "bootstrap",
    "change_points",
    "change_scores",
    "check_influence",
    "compare",
    "compare_many",
    "corrected_l1",
    "density_difference",
    "density_ratio",
    "difference_auto",
    "divergence",
    "fit",
    "fit_batch",
    "importance_weights",
    "influence",
    "kde",
    "kernel_fit",
    "kl_loss",
    "l1_distance",
    "l1_loss",
    "l2_loss",
    "load",
    "map_batch",
    "mmd_loss",
    "objective",
    "penalised_density",
    "plot_balance",
    "plot_changes",
    "plot_columns",
    "plot_difference",
    "plot_influence",
    "plot_influence_surface",
    "plot_many",
    "plot_ratio",
    "plot_samples",
    "plot_weights",
    "populations",
    "ratio_robust",
    "row_influence",
    "row_weights",
    "save",
    "sensitivity",
    "study",
    "sweep",
    "thaw",
    "two_sample_test",
    "two_stage",
    "two_step",
    "uncertainty",
]
