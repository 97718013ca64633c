"""A traced function of small arrays, rewritten as arithmetic on single numbers."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

from jaxbreg.core.numerics.precision import CALLS
from jaxbreg.core.numerics.program import needed_for

MOST_ENTRIES, MOST_STEPS = 1024, 10_000  # of one array, and of the whole function

_ELEMENTWISE = re.compile(
    "abs|add|add_any|and|a?(sin|cos|tan)h?|clamp|convert_element_type|div|eq|erfc?|exp|expm1|ge|gt"
    "|integer_pow|is_finite|le|log|log1p|logistic|lt|max|min|mul|ne|neg|not|or|pow|r?sqrt"
    "|ceil|floor|round|select_n|sign|square|sub"
)
_REDUCTIONS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
# Each of these only moves entries. It takes its operands, and then its options by name.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda a, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(a, [i for i in range(len(shape)) if i not in broadcast_dimensions]), shape
    ),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "copy": lambda a: a,
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "reshard": lambda a, **_: a,
    "slice": lambda a, start_indices, limit_indices, strides: a[
        *map(slice, start_indices, limit_indices, strides or a.ndim * [1])
    ],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "stop_gradient": lambda a: a,
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}


class _Step(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    options: tuple[tuple[str, Hashable], ...] = ()


class Scalars:
    """A numbered list of constants, inputs and steps. An array is a NumPy array of their numbers.

    Its methods raise `NotImplementedError` for a function that is too large, or is not arithmetic.
    """

    def __init__(self) -> None:
        #: Each input's array, and its place there.
        self._inputs: dict[int, tuple[Array, tuple[int, ...]]] = {}
        self._items: list[_Step | np.generic | None] = []
        self._numbers: dict[Hashable, int] = {}

    def input(self, array: Array, shape: tuple[int, ...]) -> np.ndarray:
        """An array of inputs, which are these leading axes of `array`."""
        numbers = self._sized(shape)
        for place in np.ndindex(shape):
            numbers[place] = len(self._items)
            self._inputs[len(self._items)] = array, place
            self._items.append(None)
        return numbers

    def run(self, closed: ClosedJaxpr, *inputs: np.ndarray) -> list[np.ndarray]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, map(np.asarray, inputs), strict=True))
        for name, given in zip(jaxpr.constvars, closed.consts, strict=True):
            is_jaxs = isinstance(given, Array)
            values[name] = (
                self.input(given, given.shape) if is_jaxs else self._constant(given, name.aval)
            )

        def read(atom: Any) -> np.ndarray:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.val, atom.aval) if is_literal else values[atom]

        for equation in needed_for(jaxpr, jaxpr.outvars)[0]:
            results = self._apply(equation, list(map(read, equation.invars)))
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, map(np.asarray, results), strict=True))
        return list(map(read, jaxpr.outvars))

    def _needed_for(self, outputs: Sequence[int]) -> list[int]:
        """The items that lead to these, in order."""
        needed = set(outputs)
        for number in range(max(outputs), -1, -1):
            if number in needed and isinstance(item := self._items[number], _Step):
                needed.update(item.operands)
        return sorted(needed)

    def inputs_of(self, outputs: Sequence[int]) -> dict[int, Array]:
        """The inputs that lead to these. One that differs from row to row has shape (n,)."""
        needed = ((i, *self._inputs[i]) for i in self._needed_for(outputs) if i in self._inputs)
        return {number: array[place] for number, array, place in needed}

    def evaluate(self, outputs: Sequence[int], inputs: dict[int, Array]) -> list[Array]:
        values: dict[int, Any] = dict(inputs)
        for number in self._needed_for(outputs):
            if isinstance(item := self._items[number], _Step):
                operands = [values[operand] for operand in item.operands]
                shape = max(map(np.shape, operands))
                operands = [
                    a if np.shape(a) == shape else lax.broadcast(a, shape) for a in operands
                ]
                values[number] = item.primitive.bind(*operands, **dict(item.options))
            elif item is not None:
                values[number] = item
        return [values[number] for number in outputs]

    def _apply(self, equation: JaxprEqn, arrays: Sequence[np.ndarray]) -> Any:
        name, options = equation.primitive.name, equation.params
        if name in _MOVES:
            return _MOVES[name](*arrays, **options)
        if name in CALLS:
            return self.run(options[CALLS[name]], *arrays)
        if name == "cond":
            branches = [self.run(branch, *arrays[1:]) for branch in options["branches"]]
            select = partial(self._each, lax.select_n_p, {}, arrays[0])
            return [select(*cases) for cases in zip(*branches, strict=True)]
        if _ELEMENTWISE.fullmatch(name):
            return self._each(equation.primitive, options, *arrays)
        if name == "iota":
            (result,) = equation.outvars
            return self._constant(np.indices(options["shape"])[options["dimension"]], result.aval)
        if name == "dynamic_slice":
            return self._window(*arrays, sizes=options["slice_sizes"])
        if name == "scan":
            return self._mapped(options["jaxpr"], options["length"], equation, arrays)
        dtypes = {jnp.result_type(atom.aval) for atom in (*equation.invars, *equation.outvars)}
        is_numeric = len(dtypes) == 1 and np.dtype(bool) not in dtypes
        if name in _REDUCTIONS and is_numeric:
            return self._reduced(_REDUCTIONS[name], arrays[0], options["axes"])
        if name == "dot_general" and is_numeric:
            return self._dot(*arrays, *options["dimension_numbers"])
        raise NotImplementedError(name)

    def _mapped(
        self, body: ClosedJaxpr, length: int, scan: JaxprEqn, arrays: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """A scan that carries nothing, as that of `lax.map`."""
        results = zip(scan.outvars, body.out_avals, strict=True)
        if not length or any(name.aval == like for name, like in results):
            raise NotImplementedError("a loop")
        pairs = list(zip(arrays, body.in_avals, strict=True))
        turns = [
            self.run(body, *(a[turn] if a.ndim > np.ndim(like) else a for a, like in pairs))
            for turn in range(length)
        ]
        return list(map(np.stack, zip(*turns, strict=True)))

    def _window(self, array: np.ndarray, *starts: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
        """A slice from any corner, as a choice among those from each."""
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            last = array.shape[axis] - size
            cases = [array.take(range(first, first + size), axis) for first in range(last + 1)]
            if isinstance(known := self._items[start], np.integer):
                array = cases[np.clip(known, 0, last)]
                continue
            low, high = (self._constant(end, np.int32(0)) for end in (0, last))
            first = self._each(lax.clamp_p, {}, low, self._each(*_traced(_as_int32), start), high)
            array = self._each(lax.select_n_p, {}, first, *cases)
        return array

    def _dot(self, left: np.ndarray, right: np.ndarray, summed: Any, batch: Any) -> np.ndarray:
        def arranged(array: np.ndarray, side: int) -> np.ndarray:
            """The summed axes first, then the batch's, then the rest."""
            shared = *summed[side], *batch[side]
            return np.moveaxis(array, shared, range(len(shared)))

        left, right, first = arranged(left, 0), arranged(right, 1), len(summed[0] + batch[0])
        right = np.expand_dims(right, tuple(range(first, left.ndim)))
        left = np.expand_dims(left, tuple(range(left.ndim, right.ndim)))
        products = self._each(*_traced(lax.mul), left, right)
        return self._reduced(lax.add, products, range(len(summed[0])))

    def _reduced(self, combine: Callable, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        if not array.size:
            raise NotImplementedError("an empty array")
        array = np.moveaxis(array, axes, range(len(axes)))
        terms = array.reshape(-1, *array.shape[len(axes) :])
        return reduce(partial(self._each, *_traced(combine)), terms)

    def _each(self, primitive: Primitive, options: dict, *arrays: np.ndarray) -> np.ndarray:
        entries = np.broadcast(*arrays)
        numbers = self._sized(entries.shape)
        numbers.flat[:] = [self._step(primitive, options, *map(int, entry)) for entry in entries]
        return numbers

    def _step(self, primitive: Primitive, options: dict, *operands: int) -> int:
        """Most entries of a derivative are products with a constant 0, which XLA would keep."""
        items = [self._items[operand] for operand in operands]
        zeros = [isinstance(item, np.floating) and item == 0 for item in items]
        name = primitive.name
        if name == "mul" and any(zeros) and options.get("out_dtype") is None:
            return operands[zeros.index(True)]
        if name in ("add", "add_any", "sub") and zeros[1]:
            return operands[0]
        if name in ("div", "neg") and zeros[0]:
            return operands[0]
        if name == "select_n" and len(set(operands[1:])) == 1:
            return operands[1]
        step = _Step(primitive, operands, tuple(options.items()))
        return self._number(step, step)

    def _constant(self, value: Any, like: Any) -> np.ndarray:
        numbers, entries = self._sized(like.shape), np.asarray(value, like.dtype).flat
        numbers.flat[:] = [self._number((entry.dtype, entry.tobytes()), entry) for entry in entries]
        return numbers

    def _number(self, key: Hashable, item: _Step | np.generic) -> int:
        """Equal items share a number."""
        if key not in self._numbers:
            self._numbers[key] = len(self._items)
            self._items.append(item)
        return self._numbers[key]

    def _sized(self, shape: tuple[int, ...]) -> np.ndarray:
        if np.prod(shape) > MOST_ENTRIES or len(self._items) > MOST_STEPS:
            raise NotImplementedError("too large")
        return np.empty(shape, int)


def _as_int32(value: Array, _: Array) -> Array:
    return value.astype(np.int32)


@cache
def _traced(fn: Callable[[Array, Array], Array]) -> tuple[Primitive, dict]:
    """An operation's primitive and options, which differ between JAX's releases."""
    (equation,) = jax.make_jaxpr(fn)(np.float32(1), np.float32(1)).eqns
    return equation.primitive, equation.params
