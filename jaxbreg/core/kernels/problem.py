"""The score of a kernel sum at any width and ridge, and its value on held-out rows."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxbreg.core.models.kernel import KernelsOfDistances, linked, squared_distances
from jaxbreg.core.numerics.calculus import Expansion, expand_columns
from jaxbreg.core.numerics.linalg import gram, matmul, matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.thinning import drawn
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Signed

FOLDS = 5
Sums = TypeVar("Sums")


def pooled(samples: Sequence[Sample]) -> Rows:
    return Rows._make(map(jnp.concatenate, zip(*map(Rows.of, samples), strict=True)))


def drawn_centres(samples: Sequence[Sample], key: Array, count: int) -> Array:
    """Rows (count, d) of two samples, one drawn from each equal part of their pooled weight."""
    points, weights = pooled(samples)
    uniforms = jax.random.uniform(key, (count,), jnp.float32)
    return points[drawn(lax.stop_gradient(weights), uniforms)]


def gaussian_kernel(squared_distance: Array, width: Array | float) -> Array:
    return jnp.exp(squared_distance / (-2 * width**2))


@dataclasses.dataclass(frozen=True)
class Witness(Score):
    """2 E_q f − 2 E_p f. With ∫ f² it is the least-squares score of a density difference."""

    def data_term(self, g: Signed) -> Array:
        return 2 * g.value

    base_term = data_term


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class IndexScore:
    """A score as a function of the index, which is r − 1 if `linear` and otherwise log r.

    Attributes:
        null, factors: the two samples' terms at no difference, and the score's slopes in them.
        curvature: the score's second derivative there, which is the unit of the ridges.
        allows_long_steps: whether a long Newton step can be trusted. It can if the terms are convex
            in a linear index, or have equal curvatures in log r, as the logistic score's do.
    """

    score: Score
    linear: bool = dataclasses.field(metadata={"static": True})
    null: Array
    factors: Array
    curvature: Array
    allows_long_steps: Array

    @classmethod
    def of(cls, score: Score, linear: bool, dtype: DTypeLike) -> Self:
        at_null, zero = linked(jnp.zeros(1, dtype), linear), jnp.zeros((), dtype)
        null = jnp.concatenate([score.data_term(at_null), score.base_term(at_null)])
        factors = jax.grad(lambda means: score.combine(*means))(null)
        draft, probes = (
            cls(score, linear, null, factors, zero, zero),
            jnp.arange(-3, 4, dtype=dtype),
        )
        of_x, of_y = (draft.expanded(side, probes).hessian for side in range(2))
        # A difference's kernels overlap more than a ratio's vary, so they need more of a ridge.
        unit = jnp.asarray(10, dtype) if isinstance(score, Witness) else of_x[3] + of_y[3]
        faults = -jnp.minimum(of_x, of_y) if linear else jnp.abs(of_x - of_y)
        return cls(score, linear, null, factors, unit, (faults <= 1e-3 * unit).all())

    def terms(self, index: Array) -> tuple[Array, Array]:
        """The score's term for a row of x at each index, and its term for a row of y."""
        g, score = linked(index.ravel(), self.linear), self.score
        return score.data_term(g).reshape(index.shape), score.base_term(g).reshape(index.shape)

    def expanded(self, side: int, index: Array) -> Expansion:
        """The score of rows of one sample, and its derivatives. Each is (n,)."""
        parts = expand_columns(lambda at: self.terms(at[0])[side], index[None], 2)
        return Expansion(*(self.factors[side] * part.ravel() for part in parts))

    def derivatives(self, side: Array, index: Array) -> tuple[Array, Array]:
        """The slope of a row's score, and its curvature.

        Where long steps are not allowed, the curvature is its mean over the two samples, as in
        Fisher scoring. A step would otherwise overshoot where y has few rows.
        """
        x, y = self.expanded(0, index), self.expanded(1, index)
        chance_of_y = 1 / (1 + jnp.maximum(linked(index, self.linear).value, 0))
        chance_of_y = jnp.where(self.allows_long_steps, side, chance_of_y)
        curvature = jnp.maximum((1 - chance_of_y) * x.hessian + chance_of_y * y.hessian, 0)
        return jnp.where(side, y.gradient, x.gradient), curvature


class Step(NamedTuple):
    """The minima of the score's quadratic model, one for each ridge.

    With folds, each field has a leading axis of the fits without each fold, and then the whole fit.

    Attributes:
        axes: (1 + k, 1 + k), in whose columns the Hessian is diagonal. The offset's is the first.
        inverses: (ridges, 1 + k), the inverse curvatures along them.
        thetas: (ridges, 1 + k), which are NaN where there is no minimum.
    """

    axes: Array
    inverses: Array
    thetas: Array


class _Tile(NamedTuple):
    """Some rows of one sample, each with the score slope · index + curvature · index² / 2."""

    side: Array
    features: Array
    weights: Array
    slope: Array
    curvature: Array
    share: Array  # One observation is this share of its row.
    fold: Array


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelProblem:
    """Two samples, as squared distances from k centres.

    Attributes:
        score: of `Witness()` for a density difference, whose weights then sum to 0.
        samples: for each row a 0, which makes the offset's feature, and its k distances; then its
            fold, if `folded`. Otherwise rows are held out one at a time.
        between: the distances between the centres, (k, k).
        sizes: for each sample of counts its size, and otherwise 0.
        columns: how many columns vary.
    """

    score: IndexScore
    samples: Tiles
    between: Array
    sizes: Array
    columns: Array
    folded: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        score: Score,
        samples: Sequence[Sample],
        centres: Array,
        linear: bool,
        spread: Array | None = None,
        folds: Array | None = None,
    ) -> Self:
        """`spread` (d,) has the columns' units, inf for a constant. `folds` has shape (2, n)."""
        tiles = Tiles.of_samples(samples, padded=True)
        spread = jnp.ones_like(centres[0]) if spread is None else spread
        lifted = jnp.concatenate([centres[:1], centres])
        scales = (jnp.arange(len(lifted)) > 0)[:, None] / spread[None]
        points = squared_distances(tiles.points, lifted, scales)
        if folds is not None:
            points = jnp.concatenate([points, folds[:, None].astype(points.dtype)], 1)
        sizes = [0 if sample.given_size is None else sample.given_size for sample in samples]
        return cls(
            score=IndexScore.of(score, linear, spread.dtype),
            samples=dataclasses.replace(tiles, points=points),
            between=squared_distances(centres.T[None], centres, scales[1:])[0],
            sizes=jnp.asarray(sizes, tiles.weights.dtype),
            columns=jnp.isfinite(spread).sum().astype(spread.dtype),
            folded=folds is not None,
        )

    @property
    def is_difference(self) -> bool:
        return isinstance(self.score.score, Witness)

    def model(self, width: Array) -> KernelsOfDistances:
        """The kernels of this width, less their means, so that wide ones keep their digits."""
        means = gaussian_kernel(self.between, width).mean(1)
        shift = jnp.append(0 * width, 0 * means if self.is_difference else means)
        basis = jnp.zeros((len(shift), len(shift)), shift.dtype)
        return KernelsOfDistances(width, shift, basis, self.score.linear, self.is_difference)

    def with_ridge(self, model: KernelsOfDistances, ridge: Array) -> Problem:
        """The score plus (ridge / 2) ‖weights‖²."""
        overlaps = self._overlaps(model) if self.is_difference else None
        penalty = Partial(_penalty, ridge, overlaps)
        return Problem(self.score.score, penalty, model, None, self.samples)

    def cross_validated(
        self, model: KernelsOfDistances, ridges: Array, around: KernelsOfDistances, theta: Array
    ) -> tuple[Step, Array, Array]:
        """For each ridge, a Newton step of `model` from the fit (`around`, θ).

        It also returns each step's held-out gain over no difference, and its standard error.
        """

        def sums(fn: Callable[[_Tile], Sums]) -> Sums:
            return self.samples.sums(
                lambda *rows: fn(self._tile(model, around, theta, *rows)),
                jnp.arange(2, dtype=jnp.int32),
            )

        step = self._step(model, ridges, *sums(self._expansions))
        moments = sums(partial(self._moments, step))
        means, total, first, second, implied = jnp.moveaxis(moments, 1, 0)
        variances = jnp.maximum(second - 2 * means * first + means**2 * total, 0)
        # Where x has rows and y has none, y's terms show none of a huge ratio's variance. So their
        # variance is taken to be at least what the fitted ratio implies.
        of_y = jnp.maximum(variances[1], (implied[0] - means[1] ** 2) * total[1])
        error = jnp.sqrt(self.score.factors**2 @ jnp.stack([variances[0], of_y]))
        null, combine = self.score.null, self.score.score.combine
        gain = combine(*null) - combine(*(null[:, None] + means))
        if self.is_difference:
            gain -= _squares(self._overlaps(model), self.whole(step).thetas)
        elif not self.folded:  # Leaving a row out moves the offset against it, in a null fit too.
            slope = self.score.expanded(0, jnp.zeros(1, gain.dtype)).gradient
            gain += slope**2 * (total[0] + total[1]) / self.score.curvature
        return step, gain, error

    def held_out(self, model: KernelsOfDistances, theta: Array, step: Step) -> Array:
        """Each row's index (2, n) in the fit without it, given this fit's step for one ridge."""
        samples, counts = self.samples, [self.samples.count(side) for side in range(2)]

        def fill(place: Array, indices: Array) -> Array:
            side = (place >= counts[0]).astype(place.dtype)
            at = place - side * counts[0]
            tile = self._tile(model, model, theta, *samples.tile(side, at), side)
            start = side, at * samples.width
            return lax.dynamic_update_slice(indices, self._left_out(step, tile), start)

        total = jnp.asarray(sum(counts), jnp.int32)
        return lax.fori_loop(0 * total, total, fill, jnp.zeros_like(samples.weights))

    def row_scores(self, indices: Array) -> Array:
        """Each row's part of the score, for indices (2, n)."""
        return jnp.stack([self.score.expanded(side, indices[side]).value for side in range(2)])

    def whole(self, step: Step) -> Step:
        """The step with no fold left out."""
        return Step(*(part[-1] for part in step)) if self.folded else step

    def _overlaps(self, model: KernelsOfDistances) -> Array:
        """The integral of each product of two kernels, over that of one's square."""
        overlaps = gaussian_kernel(self.between / 2, model.width)
        return jnp.where(overlaps > 1e-12, overlaps, 0)  # Subnormal products are slow.

    def _tile(
        self,
        model: KernelsOfDistances,
        around: KernelsOfDistances,
        theta: Array,
        points: Array,
        weights: Array,
        side: Array,
    ) -> _Tile:
        index = theta @ around.features(points)
        slope, curvature = self.score.derivatives(side, index)
        slope, curvature = (
            jnp.where(weights != 0, weights * p, 0) for p in (slope - curvature * index, curvature)
        )
        share = 1 / jnp.maximum(weights * self.sizes[side], 1)
        return _Tile(side, model.features(points), weights, slope, curvature, share, points[:, -1])

    def _expansions(self, tile: _Tile) -> tuple[Array, Array, Array]:
        """A tile's weight, gradient and Hessian. With folds, each has a leading axis of them."""

        def expansion(kept: Array | int) -> tuple[Array, Array, Array]:
            features, mass = tile.features, (kept * tile.weights).sum()
            gradient = features @ (kept * tile.slope)
            if self.is_difference:  # The rows' terms are linear in the index.
                return mass, gradient, 0 * mass
            return mass, gradient, gram(features, features, kept * tile.curvature)

        if not self.folded:
            return expansion(1)
        # The last fold is empty, so that the fit without it is the whole fit.
        return lax.map(lambda fold: expansion(tile.fold == fold), jnp.arange(FOLDS + 1))

    def _step(self, model: KernelsOfDistances, ridges: Array, *expansions: Array) -> Step:
        """The step, from each sample's total of `_expansions`."""
        if not self.folded:
            return self._minima(model, ridges, *(x + y for x, y in expansions[1:]))
        mass, *parts = (part.sum(1, keepdims=True) - part for part in expansions)
        parts = [jnp.einsum("sf...,sf->f...", part, 1 / mass) for part in parts]
        # A batched `eigh` waits for XLA's threads, and for ever if other fits hold them all.
        return lax.map(lambda of_fold: self._minima(model, ridges, *of_fold), parts)

    def _minima(
        self, model: KernelsOfDistances, ridges: Array, gradient: Array, hessian: Array
    ) -> Step:
        """One fit's step for each ridge. The offset has no ridge, so it is eliminated first."""
        k, dtype = len(self.between), gradient.dtype
        if self.is_difference:
            centring = jnp.eye(k, dtype=dtype) - 1 / k
            block = 2 * matmul(centring, self._overlaps(model), centring)
            stiffness, means = jnp.ones((), dtype), jnp.zeros(k, dtype)
        else:
            stiffness, means = hessian[0, 0], hessian[0, 1:] / hessian[0, 0]
            block = hessian[1:, 1:] - stiffness * jnp.outer(means, means)
        finite = jnp.isfinite(block).all()
        values, vectors = jnp.linalg.eigh(jnp.where(finite, block, 0), symmetrize_input=False)
        lead = jnp.eye(k + 1, 1, dtype=dtype)
        axes = jnp.hstack([lead, jnp.vstack([-matmul(means[None], vectors), vectors])])
        curvatures = values[None] + ridges[:, None]
        usable = (
            finite & (stiffness > 0) & (curvatures[:, 0] > 4 * jnp.finfo(dtype).eps * values[-1])
        )
        curvatures = jnp.hstack([jnp.full((len(ridges), 1), stiffness), curvatures])
        inverses = jnp.where(usable[:, None], 1 / curvatures, jnp.nan)
        return Step(axes, inverses, -matmul(inverses * matvec(axes.T, gradient)[None], axes.T))

    def _left_out(self, step: Step, tile: _Tile) -> Array:
        """The rows' indices (ridges, n), each in the step that was taken without it."""
        if self.folded:
            each = jnp.einsum("frk,kn->frn", step.thetas[:FOLDS], tile.features)
            return jnp.select([tile.fold[None] == fold for fold in range(FOLDS)], list(each))
        index = matmul(step.thetas, tile.features)
        leverage = matmul(step.inverses, jnp.square(matmul(step.axes.T, tile.features)))
        leverage, curvature = leverage * tile.share[None], tile.curvature[None]
        slope = tile.slope[None] + curvature * index
        return index + leverage * slope / jnp.maximum(1 - leverage * curvature, 1e-4)

    def _moments(self, step: Step, tile: _Tile) -> Array:
        """Sums (5, ridges) that give the mean and variance of the held-out terms' gains.

        The last sum, taken over x, is the mean square of y's term if the fitted ratio is right.
        """
        index, null = self._left_out(step, tile), self.score.null
        of_x, of_y = (term - null[side] for side, term in enumerate(self.score.terms(index)))
        ratio = jnp.maximum(linked(index, self.score.linear).value, 1)
        implied = 0 * of_y if self.is_difference else of_y**2 / ratio
        parts = jnp.where(tile.side, of_y, of_x), implied
        terms, implied = [jnp.where(tile.weights[None] != 0, part, 0) for part in parts]
        weights, spread = tile.weights, tile.weights**2 * tile.share
        total = jnp.broadcast_to(spread.sum(), len(terms))
        return jnp.stack(
            [terms @ weights, total, terms @ spread, terms**2 @ spread, implied @ weights]
        )


def _squares(overlaps: Array, thetas: Array) -> Array:
    """∫ f² for each of `thetas`."""
    weights = thetas[:, 1:] - thetas[:, 1:].mean(1, keepdims=True)
    return (matmul(weights, overlaps) * weights).sum(1)


def _penalty(ridge: Array, overlaps: Array | None, theta: Array) -> Array:
    total = ridge / 2 * theta[1:] @ theta[1:]
    if overlaps is None:
        return total
    # A difference has no offset, so a ridge holds that at 0.
    return total + theta[0] ** 2 / 2 + _squares(overlaps, theta[None])[0]
