"""A user's function is known by what it computes.

`jax.jit` knows a function by its identity. So it misses a change in a variable that the function
reads, and compiles again for an equal lambda. Here each call traces the function afresh. Programs
are cached by the trace, and the numbers that it closes over are their arguments.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import Partial

from jaxbreg.core.numerics.program import Program, contents
from jaxbreg.core.numerics.pytree import CODE, Frozen, Node, has_default_tree, with_attributes

T = TypeVar("T")
N = TypeVar("N", bound=Node)


@jax.tree_util.register_static
class Trace(Frozen):
    """`fn` as it is now, on arguments of the shapes of `like`. A call replays it.

    It is static, so a batch of results holds one copy of its constants. `compiling.jit` passes
    those as arguments.
    """

    def __init__(self, fn: Callable[..., Any], *like: Any) -> None:
        leaves, inputs = jax.tree.flatten(like)
        outputs = []

        def on_leaves(*leaves: Any) -> list[Any]:
            # As under `jit`, the arrays of a `Partial` are JAX's, and so take traced indices.
            call = jax.tree.map(jnp.asarray, fn) if isinstance(fn, Partial) else fn
            found, structure = jax.tree.flatten(call(*jax.tree.unflatten(inputs, leaves)))
            outputs.append(structure)
            return found

        self.value, self.x64, self.shapes = fn, _x64(), list(map(_shape, leaves))
        self.program, self.constants = Program.of(jax.make_jaxpr(on_leaves)(*self.shapes))
        self.inputs, self.outputs = inputs, outputs[0]
        self.has_mesh = not jax.sharding.get_abstract_mesh().empty or self.holds_mesh_arrays
        self.slot: int | None = None  # see `hollow`

    @property
    def holds_mesh_arrays(self) -> bool:
        """Whether it closes over arrays of a mesh with Explicit axes."""
        arrays = (value for value in self.constants if isinstance(value, jax.Array))
        return any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)

    @property
    def replays(self) -> bool:
        """A trace holds for one precision, off any mesh. Elsewhere the function is called."""
        return self.x64 == _x64() and not self.has_mesh

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [like.shape for like in self.shapes]
        if not self.replays or (structure, list(map(jnp.shape, leaves))) != (self.inputs, shapes):
            return on_copies(self.value, *arguments)
        cast = (jnp.asarray(a, like.dtype) for a, like in zip(leaves, self.shapes, strict=True))
        return jax.tree.unflatten(self.outputs, self.program(*self.constants, *cast))

    def on_leaves(self) -> "Trace":
        """The same function, from the leaves of its arguments to a list of its result's."""

        def call(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(self(*jax.tree.unflatten(self.inputs, leaves)))

        inputs = jax.tree.structure(tuple(self.shapes))
        outputs = jax.tree.structure(len(self.program.jaxpr.outvars) * [0])
        return self.replace(value=call, inputs=inputs, outputs=outputs)

    def replace(self, **attributes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def has_constants_of(self, other: "Trace") -> bool:
        def same(a: Any, b: Any) -> bool:
            is_known = not isinstance(a, Tracer) and not isinstance(b, Tracer)
            return a is b or (is_known and contents(a) == contents(b))

        mine, theirs = self.constants, other.constants
        return len(mine) == len(theirs) and all(map(same, mine, theirs))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Trace) and self._form == other._form and self.has_constants_of(other)
        )

    def __hash__(self) -> int:
        return hash(self.program)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the function is traced again when it is loaded."""
        return _loaded, (self.value, *jax.tree.unflatten(self.inputs, self.shapes))

    @property
    def _form(self) -> tuple[Any, ...]:
        return self.slot, self.x64, self.inputs, self.outputs, self.program


def on_copies(fn: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call a user's function so that the caller's program keeps only copies of its NumPy arrays.

    While a program holds JAX's conversion of an array, no later trace sees a write to that array.
    """
    closed, like = jax.make_jaxpr(lambda: fn(*arguments, **options), return_shape=True)()
    program, constants = Program.of(closed)
    return jax.tree.unflatten(jax.tree.structure(like), program(*constants))


def methods_on_copies(cls: type, names: Iterable[str]) -> None:
    """Have these methods of a user's class run `on_copies`, in the instances from `with_code`."""

    def wrapped(method: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(method)
        def call(self: Node, *arguments: Any, **options: Any) -> T:
            bound = functools.partial(method, self, *arguments, **options)
            return on_copies(bound) if getattr(self, CODE, None) else bound()

        return call

    for name in names if _is_users(cls) else ():
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, wrapped(method))


def traced(fn: Callable[..., Any], *like: Any) -> Trace:
    """The trace of a part of a fit, in full precision. One that has these shapes stays as it is."""
    if isinstance(fn, Trace):
        leaves, structure = jax.tree.flatten(like)
        if (structure, list(map(_shape, leaves))) == (fn.inputs, fn.shapes):
            return fn
        fn = fn.value
    with jax.default_matmul_precision("highest"):
        return Trace(fn, *like)


def _loaded(fn: Callable[..., Any], *like: Any) -> Frozen:
    try:
        return traced(fn, *like)
    except Exception:  # it may read a global that is set only later
        return Frozen(fn)


def with_code(node: N, probes: Mapping[str, Callable[..., Any]], *like: Any) -> N:
    """A score or model that equals another only if the user's methods of both compute alike.

    Methods are called on many shapes, so their trace is not replayed, and is only compared.
    `probes` has a call `probe(node, *like)` for each method's name.
    """
    classes = [kind for kind in type(node).__mro__ if _is_users(kind)]
    wanted = [call for name, call in probes.items() if any(name in vars(k) for k in classes)]
    if not wanted or not has_default_tree(node):
        return node

    def attempt(probe: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return jax.tree.leaves(probe(*arguments))
        except Exception:  # a fit may never call this method, and if it does, it will raise too
            return None

    def run(*arguments: Any) -> list[Any]:
        return [attempt(probe, *arguments) for probe in wanted]

    code = Trace(run, with_attributes(node, **{CODE: None}), *like).replace(value=None)
    return with_attributes(node, **{CODE: Frozen(None, code)})


def traces_in(tree: Any) -> list[Trace]:
    """Those that can be replayed."""
    return [leaf for leaf in jax.tree.leaves(tree, _is_trace) if _is_trace(leaf) and leaf.replays]


def hollow(tree: T, traces: Sequence[Trace]) -> T:
    """The tree with a numbered slot, which has no constants, in place of each of these traces."""

    def slot(trace: Trace) -> Trace:
        if trace not in traces:
            return trace
        return trace.replace(value=None, constants=(), slot=traces.index(trace))

    return _map_traces(slot, tree) if traces else tree


def filled(tree: T, traces: Sequence[Trace]) -> T:
    """The tree that `hollow` was given."""

    def restored(trace: Trace) -> Trace:
        return trace if trace.slot is None else traces[trace.slot]

    return _map_traces(restored, tree) if traces else tree


@jax.tree_util.register_pytree_node_class
class Opened:
    """Arguments whose traces' constants are leaves, so that a transform or a `jit` sees them."""

    def __init__(self, tree: Sequence[Any], traces: Sequence[Trace] | None = None) -> None:
        self.traces = traces_in(tree) if traces is None else traces
        self.hollow = hollow(tree, self.traces)

    def apply(self, fn: Callable[..., T], *more: Any) -> T:
        """`fn` of these arguments and of `more`, which are hollow, as the result is."""
        return hollow(fn(*filled((*self.hollow, *more), self.traces)), self.traces)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Trace, ...]]:
        slots = tuple(trace.replace(value=None, constants=()) for trace in self.traces)
        return (self.hollow, [trace.constants for trace in self.traces]), slots

    @classmethod
    def tree_unflatten(cls, slots: Sequence[Trace], children: tuple[Any, ...]) -> Self:
        opened = object.__new__(cls)
        opened.hollow, constants = children
        opened.traces = [
            slot.replace(constants=own) for slot, own in zip(slots, constants, strict=True)
        ]
        return opened


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith("jaxbreg.")


def _is_trace(node: Any) -> bool:
    return type(node) is Trace


def _map_traces(fn: Callable[[Trace], Trace], tree: T) -> T:
    return jax.tree.map(lambda leaf: fn(leaf) if _is_trace(leaf) else leaf, tree, is_leaf=_is_trace)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), jax.dtypes.result_type(leaf))


def _x64() -> bool:
    return jax.enable_x64.value
