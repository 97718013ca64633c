"""Category codes that count an observation's copies, or a group's rows, once.

Codes are in order of frequency. If one sample's rows repeat more, its rare categories would all
come first, and the code alone would tell the samples apart.
"""

import dataclasses

import numpy as np

from jaxbreg.data.copies import merge_copies
from jaxbreg.data.frames.encoding import Encoding, category_codes
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data


def recode(x: Data, y: Data, encoding: Encoding) -> Encoding:
    """The new encoding. The samples' points are changed in place."""
    if not any(field.kind == "text" for field in encoding.fields):
        return encoding
    raw = x.expanded(), y.expanded()
    pool = Pool(*merge_copies(*raw))
    is_merged = len(pool.points) < sum(len(sample.points) for sample in raw)
    if not is_merged and pool.groups is None and pool.origins is None:
        return encoding
    fields = list(encoding.fields)
    for k, (field, (j, *_)) in enumerate(zip(fields, encoding.places.values(), strict=True)):
        if field.kind != "text":
            continue
        old = np.array([*field.codes.values(), field.fill])  # ascending
        levels = np.searchsorted(old, pool.points[:, j])
        *counts, missing = pool.observations_in(levels, len(old))
        codes, fill = category_codes(dict(zip(field.codes, counts, strict=True)), missing)
        new = np.array([*map(codes.get, field.codes), fill])
        for sample in x, y:
            sample.points[:, j] = new[np.searchsorted(old, sample.points[:, j])]
        fields[k] = dataclasses.replace(field, codes=codes, fill=fill)
    return dataclasses.replace(encoding, fields=fields)
