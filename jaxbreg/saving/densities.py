"""The records of densities: kernels on rows, the same with discrete columns, and a grid."""

from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.bounds import Poles, Reflection
from jaxbreg.estimators.density.kernel_average import (
    ColumnRoles,
    KernelAverage,
    Strata,
    whole_tiles,
)
from jaxbreg.estimators.density.penalised_density import GridDensity
from jaxbreg.estimators.padded import padded
from jaxbreg.saving import Record


def write_rows(average: KernelAverage) -> Record:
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


def read_rows(record: Record) -> KernelAverage:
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


def write_strata(strata: Strata) -> Record:
    """A discrete column's bandwidth is the chance that its kernel draws a new value."""
    return write_rows(strata.average) | {
        "kind": "strata",
        "is_discrete": strata.roles.discrete,
        "has_flag": strata.roles.flagged,
        "discrete_values": strata.codes,
        "observations": float(strata.size),
    }


def read_strata(record: Record) -> Strata:
    roles = ColumnRoles(record["is_discrete"], record["has_flag"])
    return Strata(read_rows(record), roles, record["discrete_values"], record["observations"])


def write_grid(density: GridDensity) -> Record:
    """The log density of asinh((x − centre) / 2 spread) is linear between the nodes."""
    return {
        "kind": "grid",
        "centre": density.scaling.centre,
        "spread": density.scaling.spread,
        "nodes": density.nodes,
        "log_density": density.log_density,
        "penalty": float(density.penalty),
    }


def read_grid(record: Record) -> GridDensity:
    scaling = Scaling(record["centre"], record["spread"])
    return GridDensity(scaling, record["nodes"], record["log_density"], record["penalty"])
