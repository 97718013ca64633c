"""What it costs to spread a study over processes, and over a Dask cluster on this host."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import jax

import jaxbreg as jb
from jaxbreg.batch.cores import cores
from jaxbreg.studies import executors
from scripts.benchmarks.harness import Target, main, timed

FITS_A_SECOND = 10, 1000, 10_000


def draw(key, n):
    x, y = jax.random.normal(key, (2, n, 3))
    return x, y + 0.3


def gap(x, y):
    return y.mean() - x.mean()


def processes(replicates=300):
    """A study of an estimator that does not trace, on a warm process pool and in one process."""
    study = partial(jb.study, draw, {"l1": jb.l1_distance}, {"n": 2000}, replicates=replicates)
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        runs = study, partial(study, executor=pool)
        alone, pooled = (min(timed(run)[1] for _ in range(2)) for run in runs)
    print(f"{replicates} distances: {alone:.1f} s in one process, and {pooled:.1f} s on a pool")
    yield Target(f"times faster on {cores()} cores", alone / pooled, least=0.6 * min(cores(), 2))


def blocks():
    """The processor time of the study's own process, which here runs the scheduler too."""
    from distributed import LocalCluster

    def seconds_each(replicates):
        with tempfile.TemporaryDirectory() as out:
            study = partial(jb.study, draw, {"gap": gap}, {"n": 5}, out=out, executor=executor)
            return (
                timed(lambda: study(replicates=replicates), clock=time.process_time)[1] / replicates
            )

    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 1, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(**private, **options) as cluster, cluster.get_client() as client:
        executor = client.get_executor()
        seconds_each(10)
        with mock.patch.object(executors, "_block_size", lambda *_: 1):
            block = seconds_each(1000)
        result = seconds_each(500_000)
    # A block's length is a power of 4, so it may take only half the time that is aimed at.
    shortest = executors.BLOCK_SECONDS / 2
    for rate in FITS_A_SECOND:
        workers = 1 / (block / shortest + rate * result)
        print(f"A client feeds {workers:.0f} workers that each give {rate:,} results a second.")
    yield Target("milliseconds a block", 1e3 * block, most=25)
    yield Target("microseconds a result", 1e6 * result, most=50)


if __name__ == "__main__":
    main(processes, blocks)
