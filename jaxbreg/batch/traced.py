"""A function that is traced afresh on every use, and compiled again only if it has changed.

`jax.jit` knows a function by its identity, and so misses a change in a variable that it reads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.tree_util import Partial

from jaxbreg.batch.map_batch import Strategy, map_batch


class Traced:
    """`fn`, from one replicate of each array to a list of arrays."""

    def __init__(self, fn: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> None:
        one = [jax.ShapeDtypeStruct(part.shape[1:], _dtype(part)) for part in arrays]
        closed = jax.make_jaxpr(lambda *parts: fn(*parts))(*one)  # a new function has no cache
        self.arrays, self.jaxpr, self.constants = arrays, closed.jaxpr, closed.consts

    def run(self, strategy: Strategy) -> list[Any]:
        """The outputs for all replicates. One that is an input is neither computed nor copied."""
        found = {id(v): part for v, part in zip(self.jaxpr.invars, self.arrays, strict=True)}
        if wanted := [i for i, v in enumerate(self.jaxpr.outvars) if id(v) not in found]:
            program = _Program(self.jaxpr, wanted)
            count, used = np.arange(len(self.arrays[0])), [self.arrays[i] for i in program.inputs]
            made = map_batch(Partial(program, self.constants), count, *used, strategy=strategy)
            found |= {id(self.jaxpr.outvars[i]): part for i, part in zip(wanted, made, strict=True)}
        return [found[id(v)] for v in self.jaxpr.outvars]

    def has_constants_of(self, other: "Traced") -> bool:
        """False for two traces of a function that draws random numbers outside JAX."""
        mine, theirs = self._numbers(), other._numbers()
        return len(mine) == len(theirs) and all(
            a is b or _bytes(a) == _bytes(b) for a, b in zip(mine, theirs, strict=True)
        )

    def _numbers(self) -> list[Any]:
        atoms = [v for equation in self.jaxpr.eqns for v in equation.invars] + self.jaxpr.outvars
        return [*self.constants, *(v.val for v in atoms if isinstance(v, Literal))]


class _Program:
    """Some outputs of a jaxpr. It equals any other that computes them in the same way."""

    def __init__(self, jaxpr: Any, outputs: Sequence[int]) -> None:
        self.jaxpr, self.outputs = jaxpr, outputs
        results = [jaxpr.outvars[i] for i in outputs]
        equations: list[Any] = []
        needed = set(map(id, results))
        for equation in reversed(jaxpr.eqns):
            if equation.effects or needed & set(map(id, equation.outvars)):
                equations.insert(0, equation)
                needed |= set(map(id, equation.invars))
        self.inputs = [i for i, v in enumerate(jaxpr.invars) if id(v) in needed]

        given = [*jaxpr.constvars, *(jaxpr.invars[i] for i in self.inputs)]
        made = [v for equation in equations for v in equation.outvars]
        places = {id(v): place for place, v in enumerate(given + made)}

        def names(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                (v.aval, _bytes(v.val)) if isinstance(v, Literal) else places[id(v)] for v in atoms
            )

        steps = ((e.primitive, tuple(e.params.items()), names(e.invars)) for e in equations)
        self.key = tuple(v.aval for v in given), tuple(steps), names(results)

    def __call__(self, constants: Sequence[Any], _: Array, *used: Array) -> list[Array]:
        given = dict(zip(self.inputs, used, strict=True))
        arguments = [
            given[i] if i in given else jax.lax.empty(v.aval.shape, v.aval.dtype)
            for i, v in enumerate(self.jaxpr.invars)
        ]
        found = jax.core.eval_jaxpr(self.jaxpr, constants, *arguments)
        return [found[i] for i in self.outputs]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def _dtype(part: Any) -> Any:
    return part.dtype if isinstance(part, Array) else jax.dtypes.canonicalize_dtype(part.dtype)


def _bytes(value: Any) -> bytes:
    if isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
