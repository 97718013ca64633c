"""A user's function is known by what it computes.

`jax.jit` knows a function by its identity. So it misses a change in a variable that the function
reads, and compiles again for an equal lambda. Here each call traces the function afresh. Programs
are cached by the trace, and the numbers that it closes over are their arguments.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.core import Tracer
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxbreg.core.numerics.program import Program, contents
from jaxbreg.core.numerics.pytree import CODE, Frozen, Node, PyTree, with_attributes

T = TypeVar("T")
N = TypeVar("N", bound=Node)


@jax.tree_util.register_static
class Trace(Frozen):
    """`fn` as it is now, on arguments of the shapes of `like`. A call replays it.

    It is static, so a batch of results holds one copy of its constants. `compiling.jit` passes
    those as arguments.
    """

    def __init__(self, fn: Callable[..., PyTree], *like: PyTree) -> None:
        leaves, inputs = jax.tree.flatten(like)
        outputs = []

        def on_leaves(*leaves: Array) -> list[Array]:
            # As under `jit`, the arrays of a `Partial` are JAX's, and so take traced indices.
            call = jax.tree.map(jnp.asarray, fn) if isinstance(fn, Partial) else fn
            results, structure = jax.tree.flatten(call(*jax.tree.unflatten(inputs, leaves)))
            outputs.append(structure)
            return results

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
        """Whether a call can use the trace. Under a mesh or another precision it calls `fn`."""
        return self.x64 == _x64() and not self.has_mesh

    def __call__(self, *arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = [like.shape for like in self.shapes]
        if not self.replays or (structure, list(map(jnp.shape, leaves))) != (self.inputs, shapes):
            return on_copies(self.value, *arguments)
        cast = (jnp.asarray(a, like.dtype) for a, like in zip(leaves, self.shapes, strict=True))
        return jax.tree.unflatten(self.outputs, self.program(*self.constants, *cast))

    def on_leaves(self) -> "Trace":
        """The same function, from the leaves of its arguments to a list of its result's."""

        def call(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(self(*jax.tree.unflatten(self.inputs, leaves)))

        inputs = jax.tree.structure(tuple(self.shapes))
        outputs = jax.tree.structure(len(self.program.jaxpr.outvars) * [0])
        return self.replace(value=call, inputs=inputs, outputs=outputs)

    def replace(self, **attributes: object) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def has_constants_of(self, other: "Trace") -> bool:
        def same(a: ArrayLike, b: ArrayLike) -> bool:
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

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A jaxpr cannot be pickled, so the function is traced again when it is loaded."""
        return _loaded, (self.value, *jax.tree.unflatten(self.inputs, self.shapes))

    @property
    def _form(self) -> tuple[object, ...]:
        return self.slot, self.x64, self.inputs, self.outputs, self.program


def on_copies(fn: Callable[..., T], *arguments: object, **options: object) -> T:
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
        def call(self: Node, *arguments: object, **options: object) -> T:
            bound = functools.partial(method, self, *arguments, **options)
            return on_copies(bound) if getattr(self, CODE, None) else bound()

        return call

    for name in names if _is_users(cls) else ():
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, wrapped(method))


def traced(fn: Callable[..., PyTree], *like: PyTree) -> Trace:
    """The trace of a part of a fit, in full precision. A trace for these shapes is reused."""
    if isinstance(fn, Trace):
        leaves, structure = jax.tree.flatten(like)
        if (structure, list(map(_shape, leaves))) == (fn.inputs, fn.shapes):
            return fn
        fn = fn.value
    with jax.default_matmul_precision("highest"):
        return Trace(fn, *like)


def _loaded(fn: Callable[..., PyTree], *like: PyTree) -> Frozen:
    try:
        return traced(fn, *like)
    except Exception:  # it may read a global that is set only later
        return Frozen(fn)


def with_code(node: N, probes: Mapping[str, Callable[..., PyTree]], *like: PyTree) -> N:
    """A score or model that equals another only if the user's methods of both compute alike.

    Methods are called on many shapes, so their trace is only compared, and never replayed.
    `probes` has a call `probe(node, *like)` for each method's name.
    """
    classes = [kind for kind in type(node).__mro__ if _is_users(kind)]
    wanted = [call for name, call in probes.items() if any(name in vars(k) for k in classes)]
    if not wanted or not node._has_default_tree():
        return node

    def attempt(probe: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        try:
            return jax.tree.leaves(probe(*arguments))
        except Exception:  # a fit may never call this method, and if it does, it will raise too
            return None

    def run(*arguments: PyTree) -> list[PyTree]:
        return [attempt(probe, *arguments) for probe in wanted]

    code = Trace(run, with_attributes(node, **{CODE: None}), *like).replace(value=None)
    return with_attributes(node, **{CODE: Frozen(None, code)})


def traces_in(tree: object) -> list[Trace]:
    """The traces in a tree that can be replayed."""
    return [leaf for leaf in jax.tree.leaves(tree, _is_trace) if _is_trace(leaf) and leaf.replays]


def hollow(tree: T, traces: Sequence[Trace]) -> T:
    """The tree with a numbered slot in place of each of these traces.

    A slot holds no constants, so a hollow tree can leave a `jit` in which they were tracers.
    """

    def slot(trace: Trace) -> Trace:
        if trace not in traces:
            return trace
        return trace.replace(value=None, constants=(), slot=traces.index(trace))

    return _map_traces(slot, tree) if traces else tree


def filled(tree: T, traces: Sequence[Trace]) -> T:
    """The inverse of `hollow`: the tree with these traces back in their slots."""

    def restored(trace: Trace) -> Trace:
        return trace if trace.slot is None else traces[trace.slot]

    return _map_traces(restored, tree) if traces else tree


@jax.tree_util.register_pytree_node_class
class Opened:
    """Arguments whose traces' constants are leaves, so that a transform or a `jit` sees them."""

    def __init__(self, tree: Sequence[PyTree], traces: Sequence[Trace] | None = None) -> None:
        self.traces = traces_in(tree) if traces is None else traces
        self.hollow = hollow(tree, self.traces)

    def apply(self, fn: Callable[..., T], *more: PyTree) -> T:
        """`fn` of these arguments followed by `more`. Both `more` and the result are hollow."""
        return hollow(fn(*filled((*self.hollow, *more), self.traces)), self.traces)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], tuple[Trace, ...]]:
        slots = tuple(trace.replace(value=None, constants=()) for trace in self.traces)
        return (self.hollow, [trace.constants for trace in self.traces]), slots

    @classmethod
    def tree_unflatten(cls, slots: Sequence[Trace], children: tuple[PyTree, ...]) -> Self:
        opened = object.__new__(cls)
        opened.hollow, constants = children
        opened.traces = [
            slot.replace(constants=values) for slot, values in zip(slots, constants, strict=True)
        ]
        return opened


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith("jaxbreg.")


def _is_trace(node: object) -> bool:
    return type(node) is Trace


def _map_traces(fn: Callable[[Trace], Trace], tree: T) -> T:
    return jax.tree.map(lambda leaf: fn(leaf) if _is_trace(leaf) else leaf, tree, is_leaf=_is_trace)


def _shape(leaf: ArrayLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), jax.dtypes.result_type(leaf))


def _x64() -> bool:
    return jax.enable_x64.value


def traced_optimiser(
    given: optax.GradientTransformation, parameters: PyTree, seen_as: str
) -> optax.GradientTransformationExtraArgs:
    """An optimiser that acts as `given` does, and equals any with the same trace on these shapes.

    Each call of `optax.adam` makes new functions, which `jit` would compile for again. A line
    search takes the loss as a function, so the trace is not replayed, and is only compared.
    """
    if not isinstance(given, optax.GradientTransformation):  # such as `optax.MultiSteps`
        given = optax.GradientTransformationExtraArgs(given.init, given.update)
    optimiser = optax.with_extra_args_support(given)

    def loss(theta: PyTree) -> ArrayLike:
        return sum((leaf * leaf).sum() for leaf in jax.tree.leaves(theta)) / 2

    def step(theta: PyTree) -> PyTree:
        value, gradient = loss(theta), theta
        first = optimiser.init(theta)

        # A loop traces the update for any state, and checks that it keeps the state's types.
        def update(_: int, carry: PyTree) -> PyTree:
            extras = {"value": value, "grad": gradient, "value_fn": loss}
            updates, state = optimiser.update(gradient, carry[1], carry[0], **extras)
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 2, update, (theta, first))

    try:
        trace = Trace(step, parameters)
    except Exception as error:
        raise ValueError(
            f"This optimiser cannot work on θ as {seen_as}, given its gradient and the score's "
            f"value. It raised {type(error).__name__}: {error}"
        ) from error
    init, update = (Frozen(functools.partial(on_copies, fn), trace) for fn in optimiser)
    return optax.GradientTransformationExtraArgs(init, update)
