"""Compile the programs that users run for an NVIDIA H100, on a machine that needs no GPU.

Prints what a solver's step costs in each: kernels, waits for the host and bytes moved, and the
program's scratch memory. These come from XLA's compiler, and are not timings. A figure over its
limit is marked with a star. Exits with 1 if a program does not compile.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies

import jaxbreg as jb
from jaxbreg.batch import devices
from jaxbreg.batch.cores import cores
from jaxbreg.batch.map_batch import trace_of_one
from jaxbreg.config import Entry
from jaxbreg.core.numerics import compiling, lanes
from jaxbreg.studies.configs.design import Design, setting_keys
from jaxbreg.studies.draws import Draws, map_trace
from scripts.benchmarks.engine import PEER_TASKS
from scripts.benchmarks.harness import ROOT
from scripts.benchmarks.hlo import Cost, Module

BANDWIDTH, MEMORY = 3_352_320_000_000, 84_942_979_072  # bytes a second, and bytes
# The card's figures are those of XLA's h100_sxm.txtpb.
CARD = f"""
platform_name: "CUDA" dnn_version_info {{major: 9 minor: 10}} runtime_version {{major: 12 minor: 9}}
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  memory_bandwidth: {BANDWIDTH} device_memory_size: {MEMORY} cuda_compute_capability {{major: 9}}
}}"""
MOST_KERNELS, MOST_TRAFFIC, MOST_SCRATCH = 120, 3, 4
DIFFERENCE = jb.DensityPower(1), jb.GaussianDifference()
RATIO = jb.Logistic(), jb.ExpQuadraticRatio()


class Figures(NamedTuple):
    """One program on one card. `lanes` of its `replicates` take a step together."""

    step: Cost
    data: int
    scratch: int
    replicates: int | None
    lanes: int | None

    @classmethod
    def of(cls, program, replicates=None, lanes=None):
        memory = program.memory_analysis()
        sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes
        return cls(Module(program.as_text()).step(), *sizes, replicates, lanes)


def zeros_like(tree):
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), tree)


@contextlib.contextmanager
def on_h100s(count=1, runs=False):
    """Within this, each program is compiled for the cards, and joins the list that is yielded.

    Its results are zeros, unless it also `runs` on the CPU, as it must if they steer a search.
    """
    topology = f"1x1x{count}"
    cards = topologies.get_topology_desc(platform="cuda", target_config=CARD, topology=topology)
    one_card = jax.NamedSharding(jax.sharding.Mesh(cards.devices[:1], "card"), jax.P())
    figures, widths = {}, {}
    call, lane_count = compiling.Jitted.__call__, lanes.lane_count

    def single(self, *arguments):
        if not compiling.at_top_level():
            return call(self, *arguments)
        jitted, leaves, _ = self._look_up(arguments)
        types = tuple(map(jax.typeof, leaves))
        if (jitted, types) not in figures:
            likes = (jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=one_card) for t in types)
            figures[jitted, types] = Figures.of(jitted(None).lower(*likes).compile(compiling.SAFE))
        return call(self, *arguments) if runs else zeros_like(self.eval_shape(*arguments))

    def batch(self, stages, arguments, indices):
        pipeline = self.compile(stages, arguments, len(indices))
        (program,), size = pipeline.programs, pipeline.workers.size
        if program not in figures:
            figures[program] = Figures.of(program, size, widths.get(size))
        shapes = jax.tree.unflatten(pipeline.results, program.out_info)
        return [jax.tree.map(lambda a: np.zeros((len(indices), *a.shape[1:]), a.dtype), shapes)]

    def counted(replicates, total_bytes):
        widths[replicates] = lane_count(replicates, total_bytes)
        return widths[replicates]

    with (
        patch.object(jax, "default_backend", lambda: "gpu"),
        patch.object(devices, "local_devices", lambda: cards.devices),
        patch.object(devices, "device_memory", lambda: 0.75 * MEMORY),  # as JAX reserves
        patch.object(compiling.Jitted, "__call__", single),
        patch.object(devices.Devices, "run", batch),
        patch.object(lanes, "lane_count", counted),
        patch.object(jb, "fit_batch", functools.partial(jb.fit_batch, strategy="gpu")),
    ):
        yield figures.values()


def normals(*shape):
    x, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return x, y + 1


def repeated(parts, count):
    """So many replicates, which take the memory of one."""
    return [np.broadcast_to(part, (count, *part.shape)) for part in parts]


def paper(cards=1):
    jb.fit_batch(*DIFFERENCE, *repeated(normals(1000), cards * 2**17))


def peer_task(name):
    from scripts.benchmarks.batch_peers import task_named

    jax.config.update("jax_enable_x64", True)
    task = task_named(name)
    first = [part[0] for part in task.data]
    task.ours(*repeated(first, 2**28 // first[0].nbytes))


def table1():
    """The setting of 1,000 rows and 100 outliers, with 10,000 replicates."""
    jax.config.update("jax_enable_x64", True)
    design = Design.parse(Entry.read(ROOT / "configs/table1.toml"))
    arguments, setting = design.arguments("gpu"), {"n": 1000, "outliers": 100}
    draws = Draws(arguments["draw"], setting, setting_keys(design.seed, **setting), "gpu")
    samples = draws.draw(range(10_000)).stacked
    for estimator in dict.fromkeys(arguments["estimators"].values()):
        with compiling.for_a_batch(wide=True):
            trace = trace_of_one(estimator, samples)
        map_trace(trace, samples, "gpu")


def regression():
    x, y = normals(1000, 5)
    jb.fit_batch(jb.KullbackLeibler(), jb.GLM("logistic"), *repeated((x, y[:, 0] > 1), 2**14))


def influence():
    x, y = normals(10_000)
    theta = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    jb.influence(*DIFFERENCE, theta, x, y, 5.0, 5.0)


def gradient(loss):
    compiling.jit(jax.grad(loss))(*normals(512, 5))


def corner():
    """Samples that need every part of the search, trees included."""
    x, y = np.random.default_rng(0).random((2, 4000, 6))
    x[:800, :4] /= 2
    return x, y


class Case(NamedTuple):
    call: functools.partial
    cards: int = 1
    runs: bool = False


def case(fn, *arguments, **options):
    return Case(functools.partial(fn, *arguments), **options)


CASES = {
    "l1_distance": case(lambda: jb.l1_distance(*corner()), runs=True),
    "two_sample_test": case(lambda: jb.two_sample_test(*corner()), runs=True),
    "table1": case(table1),
    "fit_difference": case(lambda: jb.fit(*DIFFERENCE, *normals(10**6))),
    "fit_ratio": case(lambda: jb.fit(*RATIO, *normals(10**6))),
    "paper": case(paper),
    "four_cards": case(paper, 4, cards=4),
    **{name: case(peer_task, name) for name in PEER_TASKS},
    "regression": case(regression),
    "bootstrap": case(lambda: jb.bootstrap(*RATIO, *normals(30_000), strategy="gpu")),
    "influence": case(influence),
    "kernel_fit": case(lambda: jb.kernel_fit(RATIO[0], *normals(2000, 3), key=jax.random.key(0))),
    **{name: case(gradient, getattr(jb, name)) for name in jb.__all__ if name.endswith("_loss")},
}


def compiled(name):
    """The figures of a case's programs, or the error that stopped one."""
    call, cards, runs = CASES[name]
    jax.config.update("jax_enable_x64", False)
    try:
        with on_h100s(cards, runs) as figures:
            call()
        return list(figures) or "It compiled no program."
    except Exception:
        return traceback.format_exc()


def starred(value, most, form):
    return f"{value:{form}}{'*' if most and value > most else ' '}"


def line(name, figures, programs):
    """Limits apply to searches. Only a batch's bytes are given as multiples of its data."""
    (kernels, waits, moved), data, scratch, replicates, width = figures
    text = f"{name:20}{programs:9}{starred(kernels, MOST_KERNELS, '8')}{waits:6}"
    text += f"{moved / 1e6:10.1f}{scratch / 1e6:12.1f}"
    if not width:
        return text
    text += starred(moved / (data * width / replicates), MOST_TRAFFIC, "12.1f")
    text += starred(scratch / data, MOST_SCRATCH, "13.1f")
    return f"{text}{BANDWIDTH / moved * width:16,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"No program is called {unknown.pop()}.")
    os.environ |= {
        "JAX_PLATFORMS": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        # Triton's products cannot be tuned without a card, so cuBLAS takes them all.
        "XLA_FLAGS": f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}",
    }
    print(f"jax {jax.__version__}. A call of many programs shows the one with most kernels.")
    print(
        f"{'':20}{'programs':>9}{'kernels':>8}{'waits':>7}{'MB moved':>10}{'MB scratch':>12}"
        f"{'moved/data':>12}{'scratch/data':>14}{'steps a second':>17}"
    )
    failed = []
    with ProcessPoolExecutor(min(cores(), 4), multiprocessing.get_context("spawn")) as pool:
        for name, found in zip(names, pool.map(compiled, names), strict=True):
            if isinstance(found, str):
                failed.append(name)
                print(f"{name} did not compile:\n{found}", flush=True)
                continue
            for figures in [one for one in found if one.lanes and one.replicates > 1] or [
                max(found)
            ]:
                print(line(name, figures, len(found)), flush=True)
    return f"Did not compile: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
