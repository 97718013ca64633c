"""The GPU strategy: a wide `vmap` on every local device, in chunks that suit its memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial

from jaxbreg.batch.cores import replicates_at, shape_of
from jaxbreg.batch.programs import Pipeline
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.compiling import Signature, for_a_batch
from jaxbreg.core.numerics.pytree import PyTree

T = TypeVar("T")

UNKNOWN_MEMORY = 2**30  # bytes, for a device that reports none, as a CPU does
# These shares of a device's memory leave room for a study's estimators to run side by side.
DATA_SHARE, WORK_SHARE = 1 / 32, 1 / 8


def local_devices() -> list[jax.Device]:
    """This process's devices, or the one that the caller has made JAX's default."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def local_sharding() -> NamedSharding:
    """Replicates dealt over the local devices."""
    return NamedSharding(Mesh(np.array(local_devices()), "replicates"), PartitionSpec("replicates"))


def device_memory() -> int:
    return min((d.memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY) for d in local_devices())


def replicates_that_fit(data_bytes: int) -> int:
    """How many replicates, each with this much data, all the devices take at once."""
    return max(1, int(DATA_SHARE * device_memory() / max(data_bytes, 1))) * len(local_devices())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Devices:
    """Workers that each take `size` replicates at once."""

    sharding: NamedSharding
    size: int

    @classmethod
    def for_replicates(cls, count: int, replicate_bytes: int) -> "Devices":
        sharding, chunk = local_sharding(), even_share(count, replicates_that_fit(replicate_bytes))
        return cls(sharding, -(-chunk // sharding.num_devices))

    @property
    def capacity(self) -> int:
        """The replicates in a chunk."""
        return self.size * self.sharding.num_devices

    def apply(self, stage: Partial, *arguments: PyTree) -> PyTree:
        with for_a_batch(wide=True):
            return jax.shard_map(
                # The inner jit keeps constants inside. As unused inputs they crash jax 0.11.
                jax.jit(lambda stage, arguments: stage(self, *arguments)),
                mesh=self.sharding.mesh,
                in_specs=(PartitionSpec(), self.sharding.spec),
                out_specs=self.sharding.spec,
                check_vma=False,  # or the gradient at a start that devices share is summed
            )(stage, arguments)

    def each(self, fn: Callable[..., T], active: Array, *arguments: PyTree) -> T:
        return jax.vmap(fn)(*arguments)

    def shapes_of(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda part: shape_of(part, self.sharding), tree)

    def compile(self, stages: Sequence[Partial], arguments: PyTree, count: int) -> Pipeline:
        """The stages, for these workers or for smaller ones whose work fits a device's memory."""
        like = jax.tree.map(
            lambda part: jax.ShapeDtypeStruct((self.capacity, *part.shape[1:]), part.dtype),
            arguments,
        )
        inputs = Signature.of(self.shapes_of((np.zeros(self.capacity, bool), like)))
        pipeline = Pipeline.compile(self, stages, inputs)
        # A user's function, or a model's quadrature, can need any amount of room.
        excess = _scratch_bytes(pipeline) / (WORK_SHARE * device_memory())
        if excess <= 1 or self.size == 1:
            return pipeline
        # The margin spares a third compilation, as scratch is not quite in proportion to size.
        most = max(1, int(0.9 * self.size / excess))
        smaller = Devices(self.sharding, even_share(-(-count // self.sharding.num_devices), most))
        return smaller.compile(stages, arguments, count)

    def run(
        self, stages: Sequence[Partial], arguments: PyTree, indices: np.ndarray
    ) -> list[PyTree]:
        """The last stage's results for consecutive chunks of these replicates, on the host."""

        def sent(first: int) -> tuple[tuple[Array, PyTree], np.ndarray]:
            """A chunk on its way to the devices, and the slots of its new replicates."""
            # The last chunk reaches back into the one before, since padding would copy it.
            start = max(min(first, len(indices) - size), 0)
            chosen, slots = indices[start : start + size], np.arange(size)
            chunk = replicates_at(arguments, np.pad(chosen, (0, size - len(chosen)), "edge"))
            is_new = (first - start <= slots) & (slots < len(chosen))
            return jax.device_put((is_new, chunk), self.sharding), slots[is_new]

        with jax.set_mesh(None):
            arguments = jax.tree.map(_with_auto_axes, arguments)
            stages = jax.device_put(stages, self.sharding.update(spec=PartitionSpec()))
            pipeline = self.compile(stages, arguments, len(indices))
            size = pipeline.workers.capacity
            results, ahead = [], sent(0)
            for first in range(size, len(indices) + size, size):
                inputs, slots = ahead
                if first < len(indices):  # the next chunk travels while this one is worked on
                    ahead = sent(first)
                results.append(replicates_at(jax.device_get(pipeline(*inputs)), slots))
            return results


def _with_auto_axes(part: Array | np.ndarray) -> Array | np.ndarray:
    """The array where it lies, but without Explicit axes, along which JAX refuses to gather."""
    sharding = getattr(part, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return part
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return jax.device_put(part, NamedSharding(mesh, sharding.spec))


def _scratch_bytes(pipeline: Pipeline) -> int:
    """The memory that the stages' outputs and temporaries take on each device."""
    reports = list(filter(None, (program.memory_analysis() for program in pipeline.programs)))
    outputs = sum(report.output_size_in_bytes for report in reports)
    return outputs + max((report.temp_size_in_bytes for report in reports), default=0)
