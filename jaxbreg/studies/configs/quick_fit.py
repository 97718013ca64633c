"""A config's fits, which spend as little as they can on tracing.

JAX's compile cache knows a program by its trace, and tracing would be a third of a second run of
Table 1. A config runs only jaxbreg's code, so its fits are kept there too, by that code's text.
"""

import contextlib
import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import export
from jax.tree_util import PyTreeDef

from jaxbreg.atomic import replacing
from jaxbreg.batch.map_batch import Strategy, is_wide
from jaxbreg.core.arguments import checked_method, checked_solver
from jaxbreg.core.fit import fit_values
from jaxbreg.core.models.base import Model
from jaxbreg.core.numerics.compiling import for_one_core, jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score

_fit_values = jit(fit_values)


def quick_fit(
    strategy: Strategy, score: Score, model: Model, x: Sample, y: Sample | None = None
) -> Fit:
    """`fit` without its derivatives, which take several times as long to trace as its value."""
    score, _, model, samples = checked_method(score, None, model, x, y)
    arguments = score, None, model, checked_solver(None, model, samples, None), samples, None
    options = jax.config.values
    folder = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    if not folder or is_wide(strategy):  # An exported program has no rule for `vmap`.
        return _fit_values(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    shapes = [(jnp.shape(leaf), jnp.result_type(leaf).name) for leaf in leaves]
    pickler = pickle.Pickler(signature := io.BytesIO())
    pickler.fast = True  # Without a memo, equal signatures have equal bytes.
    pickler.dump((structure, shapes))
    return _kept(Path(folder), signature.getvalue())(*leaves)


@functools.cache
def _kept(folder: Path, signature: bytes) -> Callable[..., Fit]:
    """The fit for arguments of this structure and these shapes, from the folder if it is there."""
    path = folder / f"fit-{hashlib.sha256(_code_digest() + signature).hexdigest()}"
    try:
        fields = pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        fields = _exported(*pickle.loads(signature))
        with contextlib.suppress(OSError), replacing(path) as file:
            pickle.dump(fields, file)
    # With `jit`, every call has the same trace, and so they share one compiled program.
    return jax.jit(export.Exported(**fields).call)


def _exported(structure: PyTreeDef, shapes: Sequence[tuple]) -> dict[str, Any]:
    """The fields of an `Exported`, less the function for its derivatives, which does not pickle."""
    flat = jax.jit(lambda *leaves: _fit_values(*jax.tree.unflatten(structure, leaves)))
    with for_one_core():
        exported = export.export(flat, platforms=["cpu"])(*starmap(jax.ShapeDtypeStruct, shapes))
    return {name: None if callable(value) else value for name, value in vars(exported).items()}


@functools.cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(jax.default_backend().encode())
    for package in "jax", "jaxlib", "optax", "numpy":
        digest.update(metadata.version(package).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
