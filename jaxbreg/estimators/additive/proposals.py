"""Cheap statistics of a fit's residuals, which say which terms to try."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.estimators.additive.directions import find_directions
from jaxbreg.estimators.additive.scan import Residuals, Scan
from jaxbreg.estimators.additive.terms import Polynomial, Term, curves, point_masses, surfaces
from jaxbreg.estimators.additive.views import Axis, View

CENTRES, HARMONICS = 100, 5
MOST_MONOMIALS, MOST_PAIRED = 231, 64


class Proposer:
    """Proposes terms for the rows of `view`, which have these weights in the pool."""

    def __init__(self, view: View, weights: np.ndarray, rng: np.random.Generator) -> None:
        self.view, self.weights, self.rng = view, weights, rng
        self.centre_rows = rng.choice(len(weights), min(CENTRES, len(weights)), False, weights)
        # Between nearly collinear columns, the samples can differ where no column shows it.
        thin = view.bulk.axes.T[view.bulk.deviations < 0.2][:5]
        axes = view.columns + [self._axis(direction, np.log(len(direction))) for direction in thin]
        self.scans = [Scan(axis, view.along(axis).value) for axis in axes]
        self.coordinates = ["clipped", "ranked"] + ["faded"] * bool(view.far.any())

    def simple(self, residuals: Residuals) -> Iterator[Term]:
        """Polynomials, and functions of one axis."""
        for coordinates in self.coordinates:
            yield from self._polynomials(coordinates, residuals)
        predicted = {scan: scan.predicted_gain(residuals) for scan in self.scans}
        self.scans.sort(key=lambda scan: -predicted[scan])
        for scan in self.scans[:2]:
            if predicted[scan] > -3:
                yield scan.steps(residuals)
            if predicted[scan] > -3 or scan is self.scans[0]:
                yield from curves(scan.axis)
        # Many categories that each differ a little make no interval stand out.
        tied = max(self.scans, key=lambda scan: scan.predicted_gain_of_ties(residuals))
        if tied.predicted_gain_of_ties(residuals) > 0:
            yield from point_masses(tied.axis, self.view.along(tied.axis).value)

    def joint(self, residuals: Residuals, used: list[Axis]) -> Iterator[Term]:
        """Functions of several columns, which cost more to find. `used` are the fit's axes."""
        d = len(self.view.columns)
        if d < 2:
            return
        yield from self._surfaces(self.view.columns, 0)
        yield from self._surfaces(used, 1) if len(used) > 1 else ()
        gain, pair = self._best_pair(residuals)
        if gain > 12 + (charge := sum(axis.charge for axis in pair) - np.log(2)):
            yield from self._surfaces(pair, charge)

        window, white = self.view.faded[:, 0], self.view.faded[:, 1:]
        directions, height = find_directions(white, residuals.excess * window, self.rng)
        charge = 1.5 * d + 1  # for the numbers that were fitted in a direction
        if height / residuals.variance.sum() > charge:
            axes = [
                self._axis(self.view.bulk.whitening @ direction, charge) for direction in directions
            ]
            yield from curves(axes[0])
            yield Scan(axes[0], self.view.along(axes[0]).value).steps(residuals)
            yield from self._surfaces(axes, 2 * charge)[:2] if d > 2 else ()

    def _surfaces(self, axes: Sequence[Axis], charge: float) -> list[Term]:
        axes = sorted(axes, key=lambda axis: axis.direction.tolist(), reverse=True)
        return surfaces(axes, self.view.places(axes)[self.centre_rows], charge)

    def _axis(self, direction: np.ndarray, charge: float) -> Axis:
        return Axis.of(direction, self.view.z, self.weights, None, charge)

    def _polynomials(self, coordinates: str, residuals: Residuals) -> Iterator[Polynomial]:
        """Among linear terms, squares and all products: the whole family, and the few best."""
        lifted, variance = getattr(self.view, coordinates), residuals.variance
        squares = lifted * lifted
        explained = ((lifted.T * variance) @ lifted) ** 2 / variance.sum()
        spread = (squares.T * variance) @ squares - explained
        left, right = (part[1:] for part in np.triu_indices(lifted.shape[1]))
        gains = (((lifted.T * residuals.excess) @ lifted) ** 2 / (2 * spread + 2))[left, right]

        def term(chosen: np.ndarray, charge: float) -> Polynomial:
            first, second = (tuple(part[np.sort(chosen)].tolist()) for part in (left, right))
            return Polynomial(coordinates, first, second, charge + 2 * (coordinates == "ranked"))

        for family in map(np.flatnonzero, (left == 0, left == right, left > 0)):
            # Noise gains half a nat a monomial.
            size, linear = len(family), left[family[0]] == 0
            if gains[family].sum() > size / 2 + 1.5 * size**0.5 and (
                linear or size <= MOST_MONOMIALS
            ):
                yield term(family, 0 if linear else 1)
            order = family[np.argsort(-gains[family])][:64]
            counts = np.arange(1, len(order) + 1)
            charges = np.cumsum(np.log((size + 1 - counts) / counts) + 0.5) - 0.5 * linear
            predicted = np.cumsum(gains[order] - 2) - charges
            if predicted.max() > 0 or linear:
                yield term(order[: predicted.argmax() + 1], charges[predicted.argmax()])

    def _best_pair(self, residuals: Residuals) -> tuple[float, list[Axis]]:
        """The two axes in which products of low harmonics of the ranks gain the most."""
        axes = [scan.axis for scan in self.scans[:MOST_PAIRED]]
        angles = np.pi / (1 + np.exp(-1.7 * self.view.scores(axes).T.astype(np.float32)))
        waves = np.cos(angles[:, None] * np.arange(1, HARMONICS + 1, dtype=np.float32)[:, None])
        waves = waves.reshape(-1, angles.shape[1])
        waves -= waves.mean(1, keepdims=True)
        waves /= waves.std(1, keepdims=True) + 1e-3
        moments = (waves * residuals.excess.astype(np.float32)) @ waves.T
        blocks = (moments**2 / residuals.variance.sum()).reshape(2 * (len(axes), HARMONICS))
        gains = np.triu(np.maximum(blocks - 1, 1e-3).sum((1, 3)) / 2, 1)
        return gains.max(), [axes[j] for j in np.unravel_index(gains.argmax(), gains.shape)]
