"""The bases that the search may try. The coefficients of each share one ridge."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.features import curve_centres
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.terms import Basis, Boxes, Bumps, Monomials
from jaxbreg.estimators.learner.view import RANKED
from jaxbreg.estimators.padded import padded

FEWEST_FEATURES = 32  # Features are padded to a power of 2, and to at least this many.
#: Kernels on one axis have these widths, in its places, which run from −2.4 to 2.4.
CURVE_WIDTHS = 1.2, 0.48, 0.2, 0.08
#: Kernels on several axes have these, times the root of their number.
SURFACE_WIDTHS = 0.7, 0.35, 0.17


def width_for(count: int) -> int:
    return max(FEWEST_FEATURES, 1 << (count - 1).bit_length())


class Candidate(NamedTuple):
    """A basis of `size` features. Its `cost` is minus the logarithm of its prior probability.

    `predicted` is the most that it is likely to gain, which only orders the trials.
    """

    name: str
    axes: tuple[Axis, ...]
    basis: Basis
    size: int
    cost: float
    predicted: float = np.inf


def monomials(system: int, left: np.ndarray, right: np.ndarray) -> Monomials:
    width = width_for(len(left))
    factors = padded(np.array([left, right], np.int32), 2, width)
    return Monomials(np.int32(system), factors, padded(np.where(left == right, 0.5, 1), width))


def bumps(count: int, slots: Sequence[int], width: float, centres: np.ndarray) -> Bumps:
    """For a view of `count` axes, and centres (k, slots)."""
    sharpness, scaled = np.zeros(count), np.zeros((width_for(len(centres)), count))
    sharpness[slots], scaled[: len(centres), slots] = 1 / width, centres / width
    return Bumps(sharpness, scaled, padded(np.ones(len(centres)), len(scaled)))


def boxes(slots: Sequence[int], bounds: np.ndarray) -> Boxes:
    """From bounds (k, slots, 2)."""
    lows, highs = (np.full((3, width_for(len(bounds))), end) for end in (-np.inf, np.inf))
    lows[:, len(bounds) :] = np.inf
    lows[: len(slots), : len(bounds)], highs[: len(slots), : len(bounds)] = bounds.T
    return Boxes(padded(np.array(slots, np.int32), 3), lows, highs)


def polynomial(
    system: int, left: np.ndarray, right: np.ndarray, columns: Sequence[Axis], cost: float
) -> Candidate:
    name = "quadratic in" if left.any() else "linear in"
    if system == RANKED:
        name += " the ranks of"
    axes = tuple(columns[slot - 1] for slot in np.union1d(left, right) if slot)
    return Candidate(name, axes, monomials(system, left, right), len(left), cost)


def kernels(
    count: int, axes: Sequence[Axis], width: float, centres: np.ndarray, cost: float
) -> Candidate:
    basis = bumps(count, [axis.slot for axis in axes], width, centres)
    # Choosing among the widths costs about a nat.
    return Candidate(f"kernels of width {width:.2g} in", tuple(axes), basis, len(centres), cost + 1)


def curves(count: int, axis: Axis) -> list[Candidate]:
    return [kernels(count, [axis], w, curve_centres(w), axis.cost) for w in CURVE_WIDTHS]


def surfaces(places: np.ndarray, axes: Sequence[Axis], cost: float) -> list[Candidate]:
    """Kernels at some rows' places (A, k). Narrow ones cannot fill many dimensions."""
    axes = sorted(axes, key=lambda axis: axis.slot)
    centres = places[[axis.slot for axis in axes]].T.astype(float)
    widths = SURFACE_WIDTHS[: 3 if len(axes) <= 3 else 2 if len(axes) <= 8 else 1]
    return [kernels(len(places), axes, w * len(axes) ** 0.5, centres, cost) for w in widths]


def steps(axis: Axis, bounds: np.ndarray, cost: float) -> Candidate:
    """On intervals (k, 2): spikes, point masses, far clusters and edges."""
    name = "steps in" if len(bounds) > 1 else "a step in"
    return Candidate(name, (axis,), boxes([axis.slot], bounds[:, None]), len(bounds), cost)


def point_masses(axis: Axis) -> Candidate:
    """A step on each common value, which makes a free function of a category."""
    values = axis.knots[axis.common]
    return steps(axis, np.c_[values, values], axis.cost + 1)


def table(axes: Sequence[Axis], bins: Sequence[np.ndarray], cost: float) -> Candidate:
    """A step on each joint bin of two or three axes, given the bin of each of their cells."""
    sides = [
        itertools.pairwise(np.unique([-np.inf, *axis.edges[1:-1][np.diff(of_cell) > 0], np.inf]))
        for axis, of_cell in zip(axes, bins, strict=True)
    ]
    bounds = np.array(list(itertools.product(*sides)))
    basis = boxes([axis.slot for axis in axes], bounds)
    in_order = tuple(sorted(axes, key=lambda axis: axis.slot))
    return Candidate("a table of", in_order, basis, len(bounds), cost)
