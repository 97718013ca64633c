"""The kinds of term. Each is a group of features, whose coefficients share one ridge.

A term's `charge` is minus the logarithm of its prior probability among those of its kind.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jaxbreg.estimators.additive.views import Axis, View

COMMON_VALUES = 100
CURVE_WIDTHS = 1.2, 0.48, 0.2, 0.08
SURFACE_WIDTHS = 0.7, 0.35, 0.17  # times the root of the number of axes


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """Products of two of a view's coordinates, of which the first is the constant."""

    coordinates: str  # "clipped", "faded" or "ranked"
    left: tuple[int, ...]
    right: tuple[int, ...]
    charge: float = dataclasses.field(compare=False)
    axes: tuple[Axis, ...] = ()  # the one column that it is of, if it stands for that column

    @property
    def kind(self) -> str:
        degree = "quadratic in" if any(self.left) else "linear in"
        return degree + " the ranks of" * (self.coordinates == "ranked")

    def features(self, view: View) -> np.ndarray:
        lifted = getattr(view, self.coordinates)
        left, right = np.array(self.left), np.array(self.right)
        by_column = np.ascontiguousarray(lifted.T)
        products = by_column[left] * by_column[right]
        products[left == right] /= 2
        return products.T

    def describe(self, names: Sequence[str]) -> str:
        used = [j - 1 for j in sorted({*self.left, *self.right} - {0})]
        return f"{self.kind} {_listed(used, names)}"


@dataclasses.dataclass(frozen=True)
class Bumps:
    """Gaussian kernels in the normal scores along some axes."""

    axes: tuple[Axis, ...]
    width: float
    centres: np.ndarray = dataclasses.field(compare=False)
    charge: float = dataclasses.field(compare=False)

    @property
    def kind(self) -> str:
        return "smooth" if self.width > 0.3 else "rough"

    def features(self, view: View) -> np.ndarray:
        rows, centres = view.places(self.axes) / self.width, self.centres / self.width
        exponent = rows @ centres.T
        exponent -= (rows * rows).sum(1, keepdims=True) / 2
        exponent -= (centres * centres).sum(1) / 2
        # The floor keeps out subnormal numbers, which slow every product they enter.
        return np.exp(np.maximum(exponent, -30, out=exponent), out=exponent)

    def describe(self, names: Sequence[str]) -> str:
        columns = [axis.column for axis in self.axes]
        return f"kernels of width {self.width:.2g} in {_listed(columns, names)}"


@dataclasses.dataclass(frozen=True)
class Steps:
    """Steps up or down on intervals: spikes, point masses, far clusters and edges."""

    axis: Axis
    lows: tuple[float, ...]
    highs: tuple[float, ...]
    charge: float = dataclasses.field(compare=False)
    kind: ClassVar[str] = "steps"

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.axis,)

    def features(self, view: View) -> np.ndarray:
        value = view.along(self.axis).value[:, None]
        return ((np.array(self.lows) < value) & (value <= np.array(self.highs))).astype(float)

    def describe(self, names: Sequence[str]) -> str:
        return (
            f"{'steps' if len(self.lows) > 1 else 'a step'} in {_listed([self.axis.column], names)}"
        )


Term = Polynomial | Bumps | Steps


def curves(axis: Axis) -> list[Term]:
    return [
        Bumps((axis,), w, np.linspace(-2.4, 2.4, round(4.8 / w) + 1)[:, None], axis.charge + 1)
        for w in CURVE_WIDTHS
    ]


def surfaces(axes: Sequence[Axis], centres: np.ndarray, charge: float) -> list[Term]:
    """Narrow kernels cannot fill many dimensions, so those get only the wide ones."""
    widths = SURFACE_WIDTHS[: 3 if len(axes) <= 3 else 2 if len(axes) <= 8 else 1]
    return [Bumps(tuple(axes), w * len(axes) ** 0.5, centres, charge + 1) for w in widths]


def is_common(counts: np.ndarray) -> np.ndarray:
    return counts > max(2, counts.sum() / 4000)


def point_masses(axis: Axis, values: np.ndarray) -> list[Steps]:
    """A step on each common value, which makes a free function of a category."""
    distinct, counts = np.unique(values, return_counts=True)
    tied = distinct[
        np.argsort(-counts, kind="stable")[
            : min(np.count_nonzero(is_common(counts)), COMMON_VALUES)
        ]
    ]
    if len(distinct) <= 2 or not len(tied):  # with two values, a line takes any shape
        return []
    return [Steps(axis, tuple(np.nextafter(tied, -np.inf)), tuple(tied), axis.charge + 1)]


def _listed(columns: Sequence[int | None], names: Sequence[str]) -> str:
    shown = dict.fromkeys("a mix of columns" if j is None else names[j] for j in columns)
    return " and ".join(shown) if len(shown) <= 3 else f"{len(shown)} columns"
