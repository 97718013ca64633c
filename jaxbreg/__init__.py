"""Density differences, density ratios and distances between samples, by Bregman scores in JAX."""

from jaxbreg.applications.plots import plot_influence, plot_influence_surface
from jaxbreg.core import populations
from jaxbreg.core.batch.driver import fit_batch
from jaxbreg.core.composite import corrected_l1, two_stage, two_step
from jaxbreg.core.fit import fit
from jaxbreg.core.inference.bootstrap import Bootstrap, bootstrap
from jaxbreg.core.inference.influence import Influence, bias_bound, influence, row_influence
from jaxbreg.core.inference.sensitivity import Sensitivity, sensitivity
from jaxbreg.core.inference.three_way import InfluenceCheck, check_influence
from jaxbreg.core.inference.uncertainty import Uncertainty, uncertainty
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.custom import DensityModel, DifferenceModel, RatioModel
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.objective import objective
from jaxbreg.core.result import Fit
from jaxbreg.core.robust import RobustFit, difference_auto, ratio_robust
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import (
    Bregman,
    Brier,
    DensityPower,
    Gamma,
    KullbackLeibler,
    Logistic,
    PseudoSpherical,
    Score,
    Tsallis,
)
from jaxbreg.core.solvers import BFGS, Newton, Optax
from jaxbreg.core.status import Status

__version__ = "0.1.0"

__all__ = [
    "BFGS",
    "Bootstrap",
    "Bregman",
    "Brier",
    "DensityModel",
    "DensityPower",
    "DifferenceModel",
    "ExpQuadraticRatio",
    "Fit",
    "Gamma",
    "Gaussian",
    "GaussianDifference",
    "Influence",
    "InfluenceCheck",
    "KullbackLeibler",
    "Logistic",
    "Model",
    "Newton",
    "Optax",
    "PseudoSpherical",
    "RatioModel",
    "RobustFit",
    "Sample",
    "Scaled",
    "Score",
    "Sensitivity",
    "Status",
    "Tsallis",
    "Uncertainty",
    "bias_bound",
    "bootstrap",
    "check_influence",
    "corrected_l1",
    "difference_auto",
    "fit",
    "fit_batch",
    "influence",
    "objective",
    "plot_influence",
    "plot_influence_surface",
    "populations",
    "ratio_robust",
    "row_influence",
    "sensitivity",
    "two_stage",
    "two_step",
    "uncertainty",
]
