"""The record of each kind of fitted function: a model with its θ, a chain, or a density."""

from collections.abc import Callable

import numpy as np

from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.bounds import Poles, Reflection
from jaxbreg.estimators.density.kernel_average import KernelAverage, whole_tiles
from jaxbreg.estimators.density.penalised_density import GridDensity
from jaxbreg.estimators.density.strata import ColumnRoles, Strata
from jaxbreg.estimators.fitted import FittedModel, Function
from jaxbreg.estimators.kernels.normal_scores import KNOT_SCORES, NormalScores
from jaxbreg.estimators.kernels.telescoping import Telescope
from jaxbreg.estimators.kernels.waymarks import Correction, Normal
from jaxbreg.estimators.learner.terms import ChosenTerms, TermSum
from jaxbreg.estimators.padded import padded
from jaxbreg.saving import Record
from jaxbreg.saving.terms import read_terms, write_terms


def _write_model(fitted: FittedModel) -> Record:
    """The columns of nonzero `spread` are standardised to s. The model sees `factor`⁻¹ s."""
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


def _read_model(record: Record) -> FittedModel:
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


def _read_chain(record: Record) -> Telescope:
    def side_by_side(columns: list[np.ndarray], length: int) -> np.ndarray:
        """The columns in one array, each with its last value repeated up to `length`."""
        return np.stack(
            [np.pad(column, (0, length - len(column)), "edge") for column in columns], 1
        )

    scores = NormalScores(
        Scaling(record["centre"], record["spread"]),
        side_by_side(record["knots"], len(KNOT_SCORES)),
        side_by_side(record["slopes"], len(KNOT_SCORES) + 1),
        record["at_first_knots"],
    )
    normals, sums = record["normals"], record["kernel_sums"]
    frames = Normal(sums["means"], sums["whitenings"], np.zeros_like(sums["offsets"]))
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


def _write_rows(average: KernelAverage) -> Record:
    """The rows are mapped by the `poles`, put in bandwidths from the centre, and then whitened."""
    count = average.count
    return {
        "kind": "rows",
        "kernel": average.kernel,
        "chosen_by": average.method,
        "poles": average.poles and _write_poles(average.poles),
        "centre": average.scaling.centre,
        "bandwidth": average.scaling.spread,
        "whitening": average.whitening,
        "bounds": average.reflection.bounds,
        "rows": average.rows[:count],
        "weights": average.weights[:count],
    }


def _read_rows(record: Record) -> KernelAverage:
    scaling, bounds = Scaling(record["centre"], record["bandwidth"]), record["bounds"]
    poles = record["poles"] and _read_poles(record["poles"])
    length = whole_tiles(len(record["rows"]))
    return KernelAverage(
        scaling=scaling,
        rows=padded(record["rows"], length),
        weights=padded(record["weights"], length),
        kernel=record["kernel"],
        method=record["chosen_by"],
        whitening=record["whitening"],
        reflection=Reflection.of(bounds, poles, scaling, record["whitening"]),
        poles=poles,
    )


def _write_poles(poles: Poles) -> Record:
    return {"at": poles.bounds, "unit": poles.units, "shift": poles.shifts, "power": poles.powers}


def _read_poles(record: Record) -> Poles:
    return Poles(record["at"], record["unit"], record["shift"], record["power"])


def _write_strata(strata: Strata) -> Record:
    """A discrete column's bandwidth is the chance that its kernel draws a new value."""
    return _write_rows(strata.average) | {
        "kind": "strata",
        "is_discrete": strata.roles.discrete,
        "has_flag": strata.roles.flagged,
        "discrete_values": strata.codes,
        "observations": float(strata.size),
    }


def _read_strata(record: Record) -> Strata:
    roles = ColumnRoles(record["is_discrete"], record["has_flag"])
    return Strata(_read_rows(record), roles, record["discrete_values"], record["observations"])


def _write_grid(density: GridDensity) -> Record:
    """The log density of asinh((x − centre) / 2 spread) is linear between the nodes."""
    return {
        "kind": "grid",
        "centre": density.scaling.centre,
        "spread": density.scaling.spread,
        "nodes": density.nodes,
        "log_density": density.log_density,
        "penalty": float(density.penalty),
    }


def _read_grid(record: Record) -> GridDensity:
    scaling = Scaling(record["centre"], record["spread"])
    return GridDensity(scaling, record["nodes"], record["log_density"], record["penalty"])


WRITERS: dict[type, Callable[..., Record]] = {
    TermSum: write_terms,
    FittedModel: _write_model,
    Telescope: write_chain,
    KernelAverage: _write_rows,
    Strata: _write_strata,
    GridDensity: _write_grid,
}
READERS: dict[str, Callable[[Record], Function]] = {
    "terms": read_terms,
    "model": _read_model,
    "chain": _read_chain,
    "rows": _read_rows,
    "strata": _read_strata,
    "grid": _read_grid,
}
