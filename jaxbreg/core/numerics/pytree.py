"""Pytree helpers, and the base class that makes scores and models into pytrees."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from inspect import ismemberdescriptor, isroutine
from types import ModuleType
from typing import Any, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

T = TypeVar("T")

# A pytree is any nest of containers and arrays, which no static type can describe.
PyTree: TypeAlias = Any


def select(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def floats_as(dtype: DTypeLike, tree: PyTree) -> PyTree:
    def cast(leaf: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def with_copies(tree: T) -> T:
    """The tree with copies of its NumPy arrays, to trace with.

    JAX remembers how it converted an array, though x64 may have changed by the array's next use.
    """
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def stack(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree: T) -> list[T]:
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda leaf, index=index: leaf[index], tree) for index in range(count)]


def packed_by_dtype(tree: T) -> tuple[dict[str, Array], Callable[[dict[str, Array]], T]]:
    """A batch of pytrees as one matrix for each dtype, and the function that undoes that.

    XLA gathers and scatters the rows of a few matrices far faster than those of many small leaves.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[str, list[Array]] = {}
    places = []
    for leaf in leaves:
        group = groups.setdefault(str(leaf.dtype), [])
        first = sum(part.shape[1] for part in group)
        group.append(leaf.reshape(len(leaf), -1))
        places.append((str(leaf.dtype), slice(first, first + group[-1].shape[1]), leaf.shape[1:]))

    def unpack(packed: dict[str, Array]) -> T:
        parts = (packed[kind][:, columns].reshape(-1, *shape) for kind, columns, shape in places)
        return jax.tree.unflatten(structure, parts)

    return {kind: jnp.concatenate(group, 1) for kind, group in groups.items()}, unpack


def pytree_dataclass(cls: type[T]) -> type[T]:
    """Register a dataclass as a pytree, whose fields are its children unless marked static.

    jaxlib ignores the class when it compares trees from `jax.tree_util.register_dataclass`, so
    `jit` can run one class's program for another with like fields.
    """
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    children = [field.name for field in fields if not field.metadata.get("static")]
    static = [field.name for field in fields if field.metadata.get("static")]

    def flatten(node: T) -> tuple[list[PyTree], tuple[object, ...]]:
        values = [getattr(node, name) for name in children]
        return values, tuple(getattr(node, name) for name in static)

    def flatten_with_keys(node: T) -> tuple[list[tuple[GetAttrKey, PyTree]], tuple[object, ...]]:
        values, settings = flatten(node)
        return list(zip(map(GetAttrKey, children), values, strict=True)), settings

    def unflatten(settings: tuple[object, ...], values: Iterable[PyTree]) -> T:
        return cls(**dict(zip(static + children, (*settings, *values), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


@jax.tree_util.register_static
class Frozen:
    """A leaf that JAX passes over. It can still be called, so a fitted module can be too.

    Two are equal if their keys are. The default key is a snapshot of the value.
    """

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value = value
        self.key = _key(value) if key is None else key

    def __call__(self, *arguments: Any, **options: Any) -> PyTree:
        return self.value(*arguments, **options)

    def __eq__(self, other: object) -> bool:
        return type(other) is Frozen and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[object, ...]:
        """A key holds only within one process, so it is not pickled."""
        return Frozen, (self.value,)

    def __repr__(self) -> str:
        return f"Frozen({self.value!r})"


class _Identity:
    """A key that equals only those of the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _key(value: object, depth: int = 8) -> Any:
    """A hashable snapshot, which is equal for equal values."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if hasattr(value, "dtype") or not depth:
        return _Identity(value)
    if isinstance(value, list | tuple):
        return type(value), *(_key(item, depth - 1) for item in value)
    if isinstance(value, dict):
        return type(value), *((name, _key(item, depth - 1)) for name, item in value.items())
    if isinstance(value, type | ModuleType) or isroutine(value):
        return value
    is_plain = type(value).__eq__ is object.__eq__ and not callable(value)
    if (
        dataclasses.is_dataclass(value)
        or isinstance(value, Node)
        or (is_plain and _attributes(value))
    ):
        return type(value), _key(dict(sorted(_attributes(value).items())), depth)
    try:
        return type(value), hash(value), value
    except TypeError:
        return _Identity(value)


def _attributes(value: object) -> dict[str, PyTree]:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


@functools.cache
def _slots(cls: type) -> list[str]:
    return [
        name
        for kind in cls.__mro__
        for name, member in vars(kind).items()
        if ismemberdescriptor(member) and not name.startswith("__")
    ]


class Node:
    """A class whose instances can cross `jit`.

    Unless a decorator has registered it, attributes that hold JAX arrays or other nodes are its
    children, the rest are static, and instances are equal if their attributes are.
    """

    def __new__(cls, *_: object, **__: object) -> Self:
        # Registering waits for the first instance, so that a class decorator can do it instead.
        _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def _has_default_tree(self) -> bool:
        """Whether `Node` registered the class as a pytree, and not a decorator."""
        return _register(type(self))  # type: ignore[arg-type]

    def _compared(self) -> Hashable:
        # A static instance is its own cache key, and its attributes may have changed since.
        return _key(self) if self._has_default_tree() else id(self)

    def _is_child(self, name: str, value: object) -> bool:
        leaves = jax.tree.leaves(value, lambda leaf: isinstance(leaf, Node | Frozen))
        return bool(leaves) and all(isinstance(leaf, Array | Node | Frozen) for leaf in leaves)

    def __repr__(self) -> str:
        attributes = _attributes(self).items()
        shown = (f"{k}={v!r}" for k, v in attributes if isinstance(v, int | float | str))
        return f"{type(self).__name__}({', '.join(shown)})"


# A node keeps its children's names, because JAX may replace their values with placeholders.
_CHILDREN = "_children"
CODE = "_code"  # what a user's methods compute; see `tracing.with_code`


def with_attributes(node: T, **attributes: object) -> T:
    """A copy with these attributes set, and no call of its constructor."""
    other = copy.copy(node)
    for name, value in attributes.items():
        object.__setattr__(other, name, value)
    vars(other).pop(_CHILDREN, None)
    return other


def same_attributes(a: Node, b: Node) -> bool:
    """Whether the user's own attributes are equal."""
    plain = (with_attributes(node, **{CODE: None}) for node in (a, b))
    return len(set(map(_key, plain))) == 1


@functools.cache
def _register(cls: type) -> bool:
    """Register the class, and return False if a decorator has done so already."""
    try:
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))
    except ValueError:
        return False
    return True


def _flatten(node: Node) -> tuple[list[PyTree], tuple[Sequence[str], Frozen]]:
    rest = _attributes(node)
    names = rest.pop(_CHILDREN, None) or tuple(k for k, v in rest.items() if node._is_child(k, v))
    return [rest.pop(name) for name in names], (names, Frozen(rest))


def _unflatten(cls: type[T], static: tuple[Sequence[str], Frozen], children: Iterable[PyTree]) -> T:
    node = object.__new__(cls)
    names, rest = static
    kept = {_CHILDREN: names} if names else {}
    for name, value in (rest.value | dict(zip(names, children, strict=True)) | kept).items():
        object.__setattr__(node, name, value)
    return node
