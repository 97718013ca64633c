"""The default model of files in formats 1 and 2, as a `TermSum`.

It held each axis's knots and steps in standardised units, and each term's coefficients as mixes.
"""

from typing import Any

import numpy as np

from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner import candidates
from jaxbreg.estimators.learner.axes import coordinates_of, slots_for
from jaxbreg.estimators.learner.terms import Basis, Linear, TermSum
from jaxbreg.estimators.padded import padded

SYSTEMS = "clipped", "faded", "ranked"


def term_sum(
    scaling: Scaling,
    bulk: Bulk,
    columns: list[Any],
    terms: list[Any],
    bases: Any,
    theta: Any,
    **_: Any,
) -> TermSum:
    varying = scaling.varying
    used = [axis for term in terms for axis in _axes(term) if axis.column is None]
    mixes = {axis.direction.tobytes(): axis for axis in used}

    def slot(axis: Any) -> int:
        if axis.column is None:
            return slots_for(len(varying)) + list(mixes).index(axis.direction.tobytes())
        return axis.column + 1

    def in_units(axis: Any, z: Any) -> np.ndarray:
        if axis.column is None:
            return np.asarray(z)
        return scaling.centre[varying[axis.column]] + scaling.spread[
            varying[axis.column]
        ] * np.asarray(z)

    quantiles = [(in_units(axis, axis.knots), axis.scores) for axis in [*columns, *mixes.values()]]
    coordinates = coordinates_of(scaling, bulk, [a.direction for a in mixes.values()], quantiles)

    def converted(term: Any) -> tuple[Basis, str, list[int]]:
        slots = [*map(slot, _axes(term))]
        if term.kind == "Polynomial":
            system, left, right = (
                SYSTEMS.index(term.coordinates),
                *map(np.array, (term.left, term.right)),
            )
            basis = candidates.monomials(system, left, right)
            return basis, candidates.degree(system, left), sorted({*term.left, *term.right} - {0})
        if term.kind == "Bumps":
            bumps = candidates.bumps(len(coordinates.knots), slots, term.width, term.centres)
            return bumps, f"kernels of width {term.width:.2g} in", slots
        bounds = in_units(term.axis, np.c_[term.lows, term.highs])
        # A point mass must allow for the rounding of both changes of units.
        is_point = np.nextafter(term.lows, np.inf) == term.highs
        sizes = np.abs(bounds[is_point]) + np.abs(in_units(term.axis, 0))
        bounds[is_point] += [-1, 1] * (
            1e-9 * (sizes + 1) if term.axis.column is None else 1e-15 * sizes
        )
        name = "steps in" if len(bounds) > 1 else "a step in"
        return candidates.boxes(slots, bounds[:, None]), name, slots

    linear, labels = [], []
    coefficients = np.split(theta, np.cumsum([1, *(mixing.shape[1] for mixing in bases)]))[1:]
    for term, mixing, own in zip(terms, bases, coefficients, strict=False):
        basis, name, slots = converted(term)
        linear.append(Linear(basis, padded(mixing @ own, candidates.width_for(len(mixing)))))
        labels.append(coordinates.label(name, slots))
    return TermSum(coordinates, np.asarray(theta[0]), tuple(linear), tuple(labels))


def _axes(term: Any) -> tuple[Any, ...]:
    return (term.axis,) if term.kind == "Steps" else term.axes
