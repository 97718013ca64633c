"""The file: a zip of one JSON record and the arrays that it refers to, with no code in it.

Records are named for what they mean, and not for the classes that hold them. So a change to a class
changes its reader and writer here, and never the files. A change to a record needs a new `FORMAT`,
and a conversion of the older records like those in `old_formats`.
"""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from jaxbreg.atomic import replacing
from jaxbreg.estimators.fitted import Fitted
from jaxbreg.saving import old_formats
from jaxbreg.saving.results import read_result, write_result

FORMAT = 5
#: A damaged zip, array or record raises one of these.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError),
    *(LookupError, ValueError, TypeError, AttributeError),
)


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write a fitted ratio, difference, density or weights to one file, whole or not at all.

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

    def reference(array: ArrayLike) -> dict[str, str]:
        arrays[name := str(len(arrays))] = np.asarray(array)
        return {"array": name}

    record = json.dumps({"format": FORMAT, "fitted": write_result(fitted)}, default=reference)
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
            if record["format"] in old_formats.FORMATS:
                return read_result(old_formats.converted(record["fitted"], arrays))
            if record["format"] == FORMAT:
                return read_result(_with_arrays(record["fitted"], arrays))
            release = "a newer" if record["format"] > FORMAT else "an unreleased"
        except DAMAGE as error:
            raise ValueError(f"{path} is damaged, or was not written by jb.save: {error}") from None
    raise ValueError(f"{path} has format {record['format']}, and needs {release} jaxbreg.")


def _checked_arrays(file: BinaryIO) -> dict[str, np.ndarray]:
    """A zip checks a member only once it is read to its end, so all are read before any is parsed.

    NumPy alone would trust an array's header, and could stop short of the check.
    """
    with zipfile.ZipFile(file) as archive:
        members = {member.filename: archive.read(member) for member in archive.infolist()}
    return {
        name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        for name, content in members.items()
    }


def _with_arrays(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A JSON value, with each reference replaced by its array."""
    if isinstance(value, list):
        return [_with_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    return {name: _with_arrays(item, arrays) for name, item in value.items()}
