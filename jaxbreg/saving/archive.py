"""Fitted functions in files: a zip of one JSON record and its arrays, with no code in it.

Each part is stored as its class's name and fields. To add a field, give it a default and raise
`FORMAT`. To rename either, also convert the older records in `old_formats`.
"""

import dataclasses
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxbreg.atomic import replacing
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.core.standardise import Frame
from jaxbreg.data.frames.cells import Format, Spelling
from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.density.bounds import Reflection
from jaxbreg.estimators.density.kde import KDE
from jaxbreg.estimators.density.kernel_average import KernelAverage
from jaxbreg.estimators.density.penalised_density import GridDensity, PenalisedDensity
from jaxbreg.estimators.density.poles import Poles
from jaxbreg.estimators.density.strata import Layout, Strata
from jaxbreg.estimators.density_difference import DensityDifference
from jaxbreg.estimators.density_ratio import DensityRatio
from jaxbreg.estimators.fitted import Fitted
from jaxbreg.estimators.kernels.choice import KernelSum
from jaxbreg.estimators.kernels.methods import KernelDifferenceFit, KernelLogRatio
from jaxbreg.estimators.kernels.normal_scores import NormalScores
from jaxbreg.estimators.kernels.telescoping import Telescope
from jaxbreg.estimators.kernels.waymarks import Correction, Normal
from jaxbreg.estimators.learner.terms import (
    Boxes,
    Bumps,
    Linear,
    Lookup,
    Monomials,
    RowKeys,
    RowLookup,
    TermSum,
)
from jaxbreg.estimators.learner.trees import Tree, Trees
from jaxbreg.estimators.learner.view import Coordinates
from jaxbreg.estimators.named_fit import NamedFit, NamedLogRatio
from jaxbreg.estimators.weights.calibration import Moments, Tilt
from jaxbreg.estimators.weights.importance_weights import Weights
from jaxbreg.saving.old_formats import CONVERTERS, LAST_CONVERTED

FORMAT = 5
PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        *(DensityRatio, DensityDifference, KDE, PenalisedDensity, Encoding, Field, Scaling, Bulk),
        *(TermSum, Coordinates, Linear, Monomials, Bumps, Boxes, Lookup, Trees, Tree),
        *(RowKeys, RowLookup),
        *(Weights, Tilt, Moments),
        *(Format, Spelling),
        *(Poles, Strata, Layout),
        *(KernelAverage, Reflection, GridDensity, Telescope, NormalScores, Normal, Correction),
        *(KernelDifferenceFit, KernelLogRatio, KernelSum, NamedFit, NamedLogRatio, Fit, Frame),
        *(ExpQuadraticRatio, GaussianDifference, KernelDifference, KernelRatio, Scaled),
    )
}


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write a fitted ratio, difference or density to one file, whole or not at all.

    The file holds some of the data: quantiles, kernel centres, category names, and for a KDE
    every row.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jb.save(jb.kde(x, bandwidth=0.3), pathlib.Path(folder, "density.npz"))
    ...     jb.load(pathlib.Path(folder, "density.npz")).bandwidth
    array([0.3])
    """
    if not isinstance(fitted, Fitted):
        raise TypeError(f"save takes a fitted ratio, difference or density, not {type(fitted)}.")
    arrays: dict[str, Any] = {}
    record = json.dumps({"format": FORMAT, "fitted": _record(fitted, arrays)})
    with replacing(Path(path)) as file:
        np.savez(file, jaxbreg=np.frombuffer(record.encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. It runs no code from the file.

    >>> jb.load(jb.__file__)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: ... is damaged, or was not written by jb.save...
    """
    with open(path, "rb") as file:
        try:
            arrays = _checked_arrays(file)
            record = json.loads(arrays["jaxbreg"].tobytes())
            if record["format"] <= FORMAT:
                makers = PARTS | CONVERTERS if record["format"] <= LAST_CONVERTED else PARTS
                return _restored(record["fitted"], arrays, makers)
        except (
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            EOFError,
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{path} is damaged, or was not written by jb.save: {error}") from None
    raise ValueError(f"{path} has format {record['format']}, and needs a newer jaxbreg.")


def _checked_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """A zip checks a member only once it is read to its end, so all are read before any is parsed.

    NumPy alone would trust an array's header, and could stop short of the check.
    """
    with zipfile.ZipFile(file) as archive:
        members = {one.filename: archive.read(one) for one in archive.infolist()}
    return {
        name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        for name, content in members.items()
    }


def _record(value: Any, arrays: dict[str, Any]) -> Any:
    """Plain values stand for themselves. All else is a list that starts with its kind."""
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return ["array", name]
    if value is None or isinstance(value, str | int | float | np.generic):
        return value.item() if isinstance(value, np.generic) else value
    if type(value) in (list, tuple):
        return [type(value).__name__, [_record(item, arrays) for item in value]]
    if isinstance(value, dict):
        kind, fields = "dict", value
    elif PARTS.get(kind := type(value).__name__) is not type(value):
        raise TypeError(f"{value} cannot be saved: a file holds no code. Save its theta instead.")
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        fields = value._asdict()
    return [kind, {name: _record(field, arrays) for name, field in fields.items()}]


def _restored(record: Any, arrays: dict[str, Any], makers: dict[str, Any]) -> Any:
    if not isinstance(record, list):
        return record
    kind, content = record
    if kind == "array":
        return arrays[content]
    if kind in ("list", "tuple"):
        items = (_restored(item, arrays, makers) for item in content)
        return list(items) if kind == "list" else tuple(items)
    fields = {name: _restored(field, arrays, makers) for name, field in content.items()}
    return fields if kind == "dict" else makers[kind](**fields)
