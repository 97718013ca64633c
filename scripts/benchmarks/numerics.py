"""What each compiler option and hand-written function in `core/numerics/` gains on a batch."""

import contextlib
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxbreg as jb
from jaxbreg.batch.programs import Pipeline, forget_programs
from jaxbreg.core.numerics import compiling, linalg
from scripts.benchmarks.harness import main, timed

ROUNDS, REPLICATES = 21, 16
RATIO, DIFFERENCE = (
    (jb.Logistic(), jb.ExpQuadraticRatio()),
    (jb.DensityPower(1), jb.GaussianDifference()),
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


def plain_gram(left, right, weights):
    return (left * weights[None]) @ right.T


def plain_lifted_rows(matrix, rows):
    return jnp.pad(matrix, [(1, 0), (0, 0)], constant_values=1)[rows]


def ablations():
    """For each, the method, rows and columns where it matters, and the patches that remove it."""
    short, long = (DIFFERENCE, 1000, 1), (DIFFERENCE, 20_000, 1)
    ratio = RATIO, 20_000, 3
    for option in compiling.SERIAL:
        yield option, ratio, without_option(option)
    for name, task, pairs in [
        ("matvec", short, [(linalg.matvec, jnp.matmul)]),
        ("transform_columns", ratio, [(linalg.transform_columns, jnp.matmul)]),
        ("column_sums", ratio, [(linalg.column_sums, lambda matrix: matrix.sum(0))]),
        ("lifted_rows", ratio, [(linalg.lifted_rows, plain_lifted_rows)]),
        ("gram", long, [(linalg.gram, plain_gram)]),
        ("row_sums", long, [(compiling.for_our_options, lambda *_: contextlib.nullcontext())]),
    ]:
        yield name, task, replaced(*pairs)


def compiled(task, patches=()):
    """A function that fits one chunk of the task, and the processor time that compiling took."""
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
    pipeline, arguments = max(chunks, key=lambda chunk: chunk[1][0].sum())
    arguments = jax.device_put(arguments)
    return lambda: pipeline(*arguments), seconds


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
        times = [[timed(run, clock=time.process_time)[1] for run in runs] for _ in range(ROUNDS)]
        warm = np.median([plain / tuned for tuned, plain in times])
        print(f"{name:48}{warm:6.2f}{compiling_times[1] / compiling_times[0]:11.2f}", flush=True)


if __name__ == "__main__":
    main(gains)
