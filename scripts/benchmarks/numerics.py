"""What each compiler option and hand-written function in `core/numerics/` gains on a batch."""

import contextlib
import sys
import time
from functools import partial, reduce
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import jaxbreg as jb
from jaxbreg.batch.cores import map_in_threads
from jaxbreg.batch.programs import Pipeline, forget_programs
from jaxbreg.core.numerics import compiling, device, linalg, special, sums
from scripts.benchmarks.harness import main, timed

ROUNDS, REPLICATES = 21, 32
RATIO, DIFFERENCE = (
    (jb.Logistic(), jb.ExpQuadraticRatio()),
    (jb.DensityPower(1), jb.GaussianDifference()),
)
CURVED = (
    jb.Logistic(),
    jb.RatioModel(lambda t, x: t[0] + t[1] * jnp.tanh(t[2] * x[0]), (1.0, 1.0, 1.0)),
)


def without_option(name):
    kept = {option: value for option, value in compiling.SERIAL.items() if option != name}
    return [mock.patch.dict(compiling.SERIAL, kept, clear=True)]


def replaced(*pairs):
    """Patches that put a plain function in place of ours, wherever that has been imported."""
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxbreg.")]
    return [
        mock.patch.object(module, name, plain)
        for ours, plain in pairs
        for module in modules
        for name, value in vars(module).items()
        if value is ours
    ]


class NeverSet:
    """A context whose value stays False."""

    value = False

    def __call__(self, value):
        return contextlib.nullcontext()


def plain_gram(left, right, weights):
    return (left * weights[None]) @ right.T


def plain_inverse(factor):
    return solve_triangular(factor, linalg.identity(factor), lower=True)


def plain_matmul(*matrices):
    return reduce(jnp.matmul, matrices)


def ablations():
    """For each, the method, rows and columns where it matters, and the patches that remove it."""
    long, ratio = (DIFFERENCE, 20_000, 1), (RATIO, 20_000, 3)
    for option in compiling.accepted_options(True).keys() & compiling.SERIAL:
        yield option, (RATIO, 4000, 3), without_option(option)
    factors = [(linalg._cholesky, jnp.linalg.cholesky), (linalg._invert_lower, plain_inverse)]
    for name, task, pairs in [
        ("cholesky and invert_lower", (DIFFERENCE, 2000, 2), factors),
        ("matmul", (DIFFERENCE, 2000, 2), [(linalg.matmul, plain_matmul)]),
        ("stored", (RATIO, 4000, 6), [(compiling.stored, lambda tree: tree)]),
        ("transform_columns", ratio, [(linalg.transform_columns, jnp.matmul)]),
        ("gram", long, [(linalg.gram, plain_gram)]),
        ("row_sums", long, [(sums.LOOP_EMITTER, NeverSet())]),
        ("fused_sums", (CURVED, 4000, 1), [(sums.fused_sums, lambda fn, *rows: fn(*rows))]),
        ("exact_precision", long, [(device.FOR_A_CPU, NeverSet())]),
        ("_log1p", (RATIO, 20_000, 1), [(special._log1p, jnp.log1p)]),
    ]:
        yield name, task, replaced(*pairs)


def compiled(task, patches=()):
    """A function that fits the task's chunks, and the processor time that compiling took."""
    (method, *shape), chunks, call = task, [], Pipeline.__call__
    xs, ys = np.random.default_rng(0).normal(size=(2, REPLICATES, *shape))

    def recording(pipeline, *arguments):
        chunks.append((pipeline, jax.tree.map(np.array, arguments)))
        return call(pipeline, *arguments)

    jax.clear_caches()
    forget_programs()
    compiling.accepted_options.cache_clear()
    with contextlib.ExitStack() as stack:
        for patch in *patches, mock.patch.object(Pipeline, "__call__", recording):
            stack.enter_context(patch)
        _, seconds = timed(
            jb.fit_batch, *method, 0.9 * xs + shape[1] ** -0.5, ys, clock=time.process_time
        )
    ready = [partial(pipeline, *jax.device_put(arguments)) for pipeline, arguments in chunks]
    return lambda: map_in_threads(lambda run: jax.block_until_ready(run()), ready), seconds


def gains():
    """The two programs take turns, so that drift affects both."""
    jax.config.update("jax_enable_x64", True)
    print(f"{'without':48}{'warm':>6}{'compiling':>11}")
    ours = {}
    compiled((RATIO, 1000, 1))  # which loads LAPACK and the compiler
    for name, task, patches in ablations():
        if task not in ours:
            ours[task] = compiled(task)
        runs, compiling_times = zip(ours[task], compiled(task, patches), strict=True)
        times = [[timed(run)[1] for run in runs] for _ in range(ROUNDS)]
        warm = np.median([plain / tuned for tuned, plain in times])
        print(f"{name:48}{warm:6.2f}{compiling_times[1] / compiling_times[0]:11.2f}", flush=True)


if __name__ == "__main__":
    main(gains)
