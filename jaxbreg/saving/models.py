"""The records of a model of a known family, with its public θ, and of a telescoping ratio."""

import numpy as np

from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.fitted import FittedModel
from jaxbreg.estimators.kernels.normal_scores import KNOT_SCORES, NormalScores
from jaxbreg.estimators.kernels.telescoping import Telescope
from jaxbreg.estimators.kernels.waymarks import Correction, Normal
from jaxbreg.estimators.learner.terms import ChosenTerms
from jaxbreg.saving import Record
from jaxbreg.saving.terms import read_terms, write_terms


def write_model(fitted: FittedModel) -> Record:
    """The model sees z, where `factor` z is the columns of nonzero `spread`, standardised."""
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
    if type(model) is KernelRatio:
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


def write_chain(chain: Telescope) -> Record:
    """Each standardised column is mapped linearly between its `knots`, unless it has only one.

    The log-ratio is the sum of the normals' logarithms, with alternating signs, and of the kernel
    sums, over the number of pairs of normals.
    """
    scores, normals, kernels = chain.scores, chain.normals, chain.corrections
    counts = [len(np.unique(knots)) for knots in scores.knots.T]
    return {
        "kind": "chain",
        "links": chain.links,
        "unbridged_because": chain.gap,
        "centre": scores.scaling.centre,
        "spread": scores.scaling.spread,
        "knots": [scores.knots[:count, j] for j, count in enumerate(counts)],
        "slopes": [scores.slopes[: count + 1, j] for j, count in enumerate(counts)],
        "at_first_knots": scores.first,
        "normals": {"means": normals.mean, "whitenings": normals.whitening, "peaks": normals.level},
        "kernel_sums": {
            "means": kernels.frame.mean,
            "whitenings": kernels.frame.whitening,
            "centres": kernels.centres,
            "widths": kernels.width,
            "offsets": kernels.offset,
            "weights": kernels.weights,
        },
    }


def read_chain(record: Record) -> Telescope:
    def filled(columns: list[np.ndarray], length: int) -> np.ndarray:
        return np.stack(
            [np.pad(column, (0, length - len(column)), "edge") for column in columns], 1
        )

    scores = NormalScores(
        Scaling(record["centre"], record["spread"]),
        filled(record["knots"], len(KNOT_SCORES)),
        filled(record["slopes"], len(KNOT_SCORES) + 1),
        record["at_first_knots"],
    )
    normals, sums = record["normals"], record["kernel_sums"]
    frames = Normal(sums["means"], sums["whitenings"], 0 * sums["offsets"])
    return Telescope(
        scores=scores,
        normals=Normal(normals["means"], normals["whitenings"], normals["peaks"]),
        corrections=Correction(
            frames, sums["centres"], sums["widths"], sums["offsets"], sums["weights"]
        ),
        margin=0.0,
        links=record["links"],
        gap=record["unbridged_because"],
    )
