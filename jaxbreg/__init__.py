"""Density differences, density ratios and distances between samples, by Bregman scores in JAX."""

from jaxbreg.core.batch.driver import fit_batch
from jaxbreg.core.composite import corrected_l1, two_stage, two_step
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.custom import DensityModel, DifferenceModel, RatioModel
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.objective import objective
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import (
    Bregman,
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
    "Bregman",
    "DensityModel",
    "DensityPower",
    "DifferenceModel",
    "ExpQuadraticRatio",
    "Fit",
    "Gamma",
    "Gaussian",
    "GaussianDifference",
    "KullbackLeibler",
    "Logistic",
    "Model",
    "Newton",
    "Optax",
    "PseudoSpherical",
    "RatioModel",
    "Sample",
    "Scaled",
    "Score",
    "Status",
    "Tsallis",
    "corrected_l1",
    "fit",
    "fit_batch",
    "objective",
    "two_stage",
    "two_step",
]
