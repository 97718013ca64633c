"""What a traced function computes, apart from the numbers that it closes over."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Atom
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.typing import ArrayLike

_CUSTOM_DERIVATIVES = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p
_CORE = str(Path(__file__).parents[1])
_BODIES = WeakKeyDictionary[ClosedJaxpr, dict[bool, Hashable]]()
_COPIES = WeakValueDictionary[Hashable, np.ndarray]()
_SHARED_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr whose constants are its first inputs. It equals any that has the same steps."""

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    steps: Hashable

    @classmethod
    def of(cls, closed: ClosedJaxpr) -> tuple["Program", list[ArrayLike]]:
        """The program, less any steps that have no effect, and the values of its constants."""
        jaxpr = closed.jaxpr
        equations, needed = needed_for(jaxpr, jaxpr.outvars)
        constants = {
            name: value
            for name, value in zip(jaxpr.constvars, closed.consts, strict=True)
            if id(name) in needed
        }

        def named(atom: Atom) -> Var:
            if not isinstance(atom, Literal):
                return atom
            constants[name := Var(atom.aval)] = atom.val
            return name

        equations = [step.replace(invars=list(map(named, step.invars))) for step in equations]
        outputs = list(map(named, jaxpr.outvars))
        opened = _jaxpr(jaxpr, [*constants, *jaxpr.invars], equations, outputs)
        # JAX reuses its conversion of a NumPy array while that is alive, even after the array
        # is written to. So only copies are kept.
        values = [_copy(v) if isinstance(v, np.ndarray) else v for v in constants.values()]
        return cls(opened, _steps(opened, derivatives=True)), values

    def __call__(self, *inputs: ArrayLike) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *inputs)


def needed_for(jaxpr: Jaxpr, outputs: Sequence[Atom]) -> tuple[list[JaxprEqn], set[int]]:
    """The steps that lead to these outputs or have an effect, and the ids of all that they read."""
    equations, needed = [], set(map(id, outputs))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            equations.append(equation)
            needed.update(map(id, equation.invars))
    return equations[::-1], needed


def alone(jaxpr: Jaxpr, equation: JaxprEqn) -> Jaxpr:
    """One step of a jaxpr, as a jaxpr of its own."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    return _jaxpr(jaxpr, inputs, [equation.replace(invars=[*inputs])], equation.outvars)


def contents(value: ArrayLike) -> bytes:
    """An array's numbers, or those of a random key."""
    if isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _copy(array: np.ndarray) -> np.ndarray:
    """A copy. Every fit keeps its constants, so those that read one large array share a copy."""
    if array.nbytes < _SHARED_BYTES:
        return array.copy()
    key = jax.typeof(array), array.flat[:: array.size // 64].tobytes()
    kept = _COPIES.get(key)
    if kept is None or (np.ravel(kept).view(np.uint8) != np.ravel(array).view(np.uint8)).any():
        kept = _COPIES[key] = array.copy()
    return kept


def _jaxpr(
    source: Jaxpr, inputs: Sequence[Var], equations: Sequence[JaxprEqn], outputs: Sequence[Atom]
) -> Jaxpr:
    unnamed = source.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr([], inputs, outputs, equations, debug_info=unnamed)


def _steps(jaxpr: Jaxpr, derivatives: bool) -> Hashable:
    """A jaxpr as nested tuples, with its variables numbered."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = [name for equation in jaxpr.eqns for name in equation.outvars]
    places = {id(name): place for place, name in enumerate(inputs + made)}

    def numbered(atoms: Iterable[Atom]) -> Hashable:
        return tuple(
            (atom.aval, contents(atom.val)) if isinstance(atom, Literal) else places[id(atom)]
            for atom in atoms
        )

    def options(equation: JaxprEqn) -> Hashable:
        if equation.primitive is primitives.jit_p:
            body = _jitted(equation.params["jaxpr"], derivatives)
            return tuple((equation.params | {"jaxpr": body}).items())
        if equation.primitive in _CUSTOM_DERIVATIVES:
            rule = _derivative(jaxpr, equation) if derivatives else None
            return _option(equation.params["call_jaxpr"], derivatives), rule
        return _option(tuple(equation.params.items()), derivatives)

    steps = tuple(
        (equation.primitive, equation.ctx, options(equation), numbered(equation.invars))
        for equation in jaxpr.eqns
    )
    return tuple(name.aval for name in inputs), steps, numbered(jaxpr.outvars)


def _jitted(closed: ClosedJaxpr, derivatives: bool) -> Hashable:
    """The key for the body of a `jit`: its steps, as `jnp.piecewise` makes a new body every call.

    JAX gives equal calls of one `jit` the same jaxpr, so each is read only once. jaxbreg's own
    bodies are long and already cached by what they compute, so they are keyed by identity.
    """
    if (closed.jaxpr.debug_info.func_filename or "").startswith(_CORE):
        return closed
    known = _BODIES.setdefault(closed, {})
    if derivatives not in known:
        known[derivatives] = frozenset([_option(closed, derivatives)])  # a set keeps its hash
    return known[derivatives]


def _option(value: Hashable, derivatives: bool) -> Hashable:
    """The key for a step's option. A loop's or a branch's holds jaxprs, new in every trace."""
    if isinstance(value, ClosedJaxpr):
        return _steps(value.jaxpr, derivatives), tuple(map(contents, value.consts))
    if isinstance(value, Jaxpr):
        return _steps(value, derivatives)
    if isinstance(value, tuple):
        return tuple(_option(part, derivatives) for part in value)
    return value


def _derivative(jaxpr: Jaxpr, equation: JaxprEqn) -> Hashable:
    """The key for a custom derivative: its own trace, as its function is new in every trace."""
    step, fixed = alone(jaxpr, equation), equation.params["num_consts"]

    def pulled_back(*values: Array) -> tuple[Array, ...]:
        call = partial(jax.core.eval_jaxpr, step, [], *values[:fixed])
        outputs, back = jax.vjp(call, *values[fixed:])
        return back(outputs)

    try:
        traced = jax.make_jaxpr(pulled_back)(*(name.aval for name in step.invars))
        return _option(traced, derivatives=False)
    except Exception:  # a rule that cannot be traced here is known by its identity
        return tuple(equation.params.items())
