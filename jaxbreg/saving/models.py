"""The record of a fitted model: one of a few families, and its parameters.

The model sees z, where `factor` z is the columns of nonzero `spread`, standardised. Its parameters
have the names of the family's public θ.
"""

from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio, RidgeKernelRatio
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.fitted_model import FittedModel
from jaxbreg.estimators.learner.terms import ChosenTerms
from jaxbreg.saving import Record
from jaxbreg.saving.terms import read_terms, write_terms


def write_model(fitted: FittedModel) -> Record:
    return {
        "kind": "model",
        "name": fitted.name,
        **_write_family(fitted.model),
        "parameters": dict(sorted(fitted.theta.items())),
        "centre": fitted.scaling.centre,
        "spread": fitted.scaling.spread,
        "factor": fitted.factor,
        "log_volume": float(fitted.log_volume),
        "relative": float(fitted.relative),
        "width_and_ridge": fitted.tuning,
    }


def read_model(record: Record) -> FittedModel:
    return FittedModel(
        name=record["name"],
        model=_read_family(record),
        theta=record["parameters"],
        scaling=Scaling(record["centre"], record["spread"]),
        factor=record["factor"],
        log_volume=record["log_volume"],
        relative=record["relative"],
        tuning=record["width_and_ridge"] and tuple(record["width_and_ridge"]),
    )


def _write_family(model: Model) -> Record:
    """Types must match exactly, because a user's subclass may compute something else."""
    if type(model) is ExpQuadraticRatio:
        return {"family": "exp quadratic"}
    if type(model) is GaussianDifference:
        return {"family": "normal difference"}
    if type(model) is Scaled and type(model.model) is GaussianDifference:
        return {"family": "scaled normal difference"}
    if type(model) is KernelDifference:
        return {"family": "kernel difference", "centres": model.centres, "width": model.width}
    if type(model) is KernelRatio or type(model) is RidgeKernelRatio:
        family = "linear kernel ratio" if model.linear else "kernel ratio"
        return {"family": family, "centres": model.centres, "width": model.width}
    if type(model) is ChosenTerms:
        return {"family": "terms", "terms": write_terms(model.function), "columns": model.columns}
    raise TypeError(f"{model} cannot be saved: a file holds no code. Save its theta instead.")


def _read_family(record: Record) -> Model:
    match record["family"]:
        case "exp quadratic":
            return ExpQuadraticRatio()
        case "normal difference":
            return GaussianDifference()
        case "scaled normal difference":
            return Scaled(GaussianDifference())
        case "kernel difference":
            return KernelDifference(record["centres"], record["width"])
        case "kernel ratio":
            return KernelRatio(record["centres"], record["width"])
        case "linear kernel ratio":
            return KernelRatio(record["centres"], record["width"], linear=True)
        case "terms":
            return ChosenTerms(read_terms(record["terms"]), record["columns"])
    raise ValueError(f"it has an unknown model, {record['family']!r}")
