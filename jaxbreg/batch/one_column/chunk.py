"""One-column replicates and their summaries, laid out in arrays of one shape."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbreg.batch.cores import Cores, cores, in_slots
from jaxbreg.batch.one_column import summary
from jaxbreg.batch.one_column.buffers import MIN_CAPACITY, WIDE, Spans, buffers, pack, padded_length
from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.sample import Sample
from jaxbreg.core.standardise import Margins

SLOTS = 50  # replicates in a chunk
BLOCK_POINTS = 130_000  # summarised at once; fewer cost more in calls than they save in cache

# One thread, because several that make short NumPy calls spend longer passing the GIL than they
# save. It lasts between calls, because a new one must fault in a heap of its own.
_summariser = ThreadPoolExecutor(1)


class Chunk(NamedTuple):
    points: Array
    weights: Array
    spans: Array  # (slot, summary or data, sample, 3); empty in unused slots
    margins: Margins  # (slot, sample, 1)
    finite: Array
    init: Theta

    def tiles(self, spans: Array, width: int) -> Spans:
        return Spans(self.points, self.weights, spans, width)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Summarisers(Cores):
    """Cores whose chunks hold at most `filled` replicates. That does not affect the programs."""

    filled: int = dataclasses.field(compare=False)
    spare_threads = 2  # they summarise the next chunks while the cores solve these

    @classmethod
    def for_samples(cls, samples: Sequence[Sample]) -> "Summarisers":
        return cls(SLOTS, min(SLOTS, _capacity(samples) // _room_needed(samples)))

    def share(self, count: int) -> int:
        return even_share(-(-count // cores()), self.filled)

    @contextlib.contextmanager
    def laid_out(self, replicates: Any) -> Iterator[Chunk]:
        """Nothing may read the chunk after the block ends."""
        samples, init = replicates
        with buffers(_capacity(samples), samples[0].points.dtype) as room:
            fill = np.errstate(all="ignore")(list)
            blocks = _summariser.submit(fill, _fill(room, samples)).result()
            slots = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
            yield Chunk._make((*room, *in_slots((*slots, init), SLOTS)))


def _room_needed(samples: Sequence[Sample]) -> int:
    """For one replicate's data and summaries, if the summaries keep every point."""
    return sum(2 * padded_length(sample.points.shape[1]) + WIDE for sample in samples)


def _capacity(samples: Sequence[Sample]) -> int:
    return MIN_CAPACITY << (_room_needed(samples) // MIN_CAPACITY).bit_length()


def _fill(room: np.ndarray, samples: Sequence[Sample]) -> Iterator[Any]:
    """Write into `room`, and yield the spans, margins and finiteness of each block in turn."""
    size, used = max(1, BLOCK_POINTS // max(sample.points.shape[1] for sample in samples)), 0
    for first in range(0, len(samples[0].points), size):
        summaries, data, margins, finite = [], [], [], []
        for sample in jax.tree.map(lambda part, at=first: part[at : at + size], samples):
            rows, is_finite = summary.cleaned(sample.points[..., 0], sample.given_weights)
            nodes, lengths, centre, spread = summary.summarise(rows)
            summaries.append((nodes, lengths))
            data.append((rows, rows.points.shape[1]))
            margins.append((centre, spread))
            finite.append(is_finite)
        spans, used = pack(summaries + data, room[0], room[1], used)
        stacked = Margins._make(np.moveaxis(np.array(margins), 0, 2))
        yield spans.reshape(-1, 2, len(samples), 3), stacked, np.all(finite, 0)
