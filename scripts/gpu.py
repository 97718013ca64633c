"""The GPU strategy's tests and benchmarks, in under 8 minutes and with no network.

    python scripts/gpu.py [--out figures.json]

It needs the `benchmark` extra and pytest, and uses the checkout's jaxbreg. Without a GPU it
runs the same steps on the CPU at a small size, and judges no speed. It exits with status 1 if a
step fails or a target is missed.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = time.monotonic() + 470
FITS_A_SECOND, TABLE_SECONDS = 200_000, 60  # the targets on an H100


def python(*arguments, **variables):
    """The output and seconds of a step. It has its own process, and so all the GPU's memory."""
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables,
        stdout=subprocess.PIPE,
        text=True,
        timeout=max(DEADLINE - began, 0),
        check=True,
    )
    return done.stdout, time.monotonic() - began


def measure_batch():
    """Warm density-power fits at n = 1,000 in float64, starts included, on data on the device."""
    import jax
    import numpy as np

    import jaxbreg as jb

    jax.config.update("jax_enable_x64", True)
    on_gpu = jax.default_backend() != "cpu"
    count = 2**18 if on_gpu else 2**10
    xs, ys = (mean + jax.random.normal(jax.random.key(mean), (count, 1000)) for mean in (0, 1))
    method, seconds = (jb.DensityPower(1), jb.GaussianDifference()), []
    for _ in range(4):
        began = time.perf_counter()
        fits = jax.block_until_ready(jb.fit_batch(*method, xs, ys, strategy="gpu"))
        seconds.append(time.perf_counter() - began)
    expected = jb.fit_batch(*method, xs[:1000], ys[:1000], strategy="cpu")
    rate, gap = count / np.median(seconds[1:]), np.abs(fits.l1[:1000] - expected.l1).max()
    return {
        "jax": jax.__version__,
        "devices": [device.device_kind for device in jax.local_devices()],
        "on_gpu": on_gpu,
        "replicates": count,
        "first_call_seconds": seconds[0],
        "fits_a_second": float(rate),
        "failed": int((~fits.converged).sum()),
        "largest_gap_to_cpu": float(gap),
        "passed": bool(gap < 1e-6 and (rate >= FITS_A_SECOND or not on_gpu)),
    }


def batch(_):
    return json.loads(python(__file__, "--measure-batch")[0])


def measure_peers():
    """The eight tasks of batch_peers.py. optimistix runs on the same device, and scikit-learn,
    which has no GPU solver, on the host.
    """
    import batch_peers
    import jax
    import numpy as np

    import jaxbreg as jb

    on_gpu = jax.default_backend() != "cpu"
    with patch.object(jb, "fit_batch", partial(jb.fit_batch, strategy="gpu")):
        for task in batch_peers.tasks(np.random.default_rng(0), 2000 if on_gpu else 1000):
            task = task if on_gpu else task._replace(data=[part[:4] for part in task.data])
            (ours, theirs), compiling, gap = batch_peers.measure(task)
            found = {
                "fits_a_second": ours,
                "times_the_peer": ours / theirs,
                "compile_seconds": compiling.tolist(),
                "gap": float(gap),
                "passed": bool(gap <= 1e-4 and (ours >= 2 * theirs or not on_gpu)),
            }
            print(json.dumps({task.name: found}), flush=True)


def peers(_):
    """It comes last, and keeps the tasks that end before the deadline."""
    try:
        lines, whole = python(__file__, "--measure-peers")[0], True
    except subprocess.TimeoutExpired as error:
        lines, whole = (error.output or b"").decode(), False
    tasks = {name: one for line in lines.splitlines() for name, one in json.loads(line).items()}
    return tasks | {"passed": whole and all(one["passed"] for one in tasks.values())}


def table(figures):
    """Table 1 from a fresh process, with no cache and then with one, against the CPU strategy."""
    on_gpu = figures["batch"].get("on_gpu")
    text, count = (ROOT / "configs/table1.toml").read_text(), 10_000 if on_gpu else 4
    with tempfile.TemporaryDirectory() as scratch:

        def study(name, strategy, replicates, **variables):
            config, out = Path(scratch, f"{name}.toml"), Path(scratch, name)
            config.write_text(text.replace("replicates = 100", f"replicates = {replicates}"))
            command = "-m", "jaxbreg", "study", config, "--out", out, "--strategy", strategy
            _, seconds = python(*command, XDG_CACHE_HOME=scratch, **variables)
            with (out / "replicates.csv").open() as file:
                return seconds, {tuple(row[:5]): row[5] for row in list(csv.reader(file))[1:]}

        first, found = study("first", "gpu", count)
        second, _ = study("second", "gpu", count)
        _, expected = study("cpu", "cpu", min(count, 100), JAX_PLATFORMS="cpu")
    # Rounding can lead a fit to another of several close minima.
    same = [abs(float(found[key] or -1) - float(l1 or -1)) < 1e-4 for key, l1 in expected.items()]
    share = sum(same) / len(same)
    return {
        "replicates": count,
        "first_run_seconds": first,
        "second_run_seconds": second,
        "share_equal_to_cpu": share,
        "passed": share > 0.98 and (first < TABLE_SECONDS or not on_gpu),
    }


ESTIMATORS = """
import json, time, numpy as np, jaxbreg as jb
x, y = np.random.default_rng(0).random((2, 20_000, 6))
x[:4000, :4] /= 2  # L1 is 0.375, and the fit needs trees
found = {}
for call in jb.l1_distance, jb.two_sample_test:
    for turn in "first", "warm":
        began, result = time.perf_counter(), call(x, y)
        found[f"{call.__name__}_{turn}_seconds"] = time.perf_counter() - began
    found |= {"l1": result.value} if call is jb.l1_distance else {"pvalue": result.pvalue}
print(json.dumps(found | {"passed": abs(found["l1"] - 0.375) < 0.05 and found["pvalue"] < 0.01}))
"""


def estimators(_):
    return json.loads(python("-c", ESTIMATORS)[0].splitlines()[-1])


def tests(_):
    output, seconds = python("-m", "pytest", "-q", "tests/batch/test_wide.py")
    return {"seconds": seconds, "result": output.splitlines()[-1], "passed": True}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=ROOT / "results/gpu.json")
    parser.add_argument("--measure-batch", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--measure-peers", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure_peers:
        return measure_peers()
    if options.measure_batch:
        print(json.dumps(measure_batch()))
        return 0
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figures = {}
    for step in batch, tests, estimators, table, peers:
        try:
            figures[step.__name__] = step(figures)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            figures[step.__name__] = {"passed": False, "error": f"{error}\n{error.output or ''}"}
        options.out.write_text(json.dumps(figures, indent=2))
    print(options.out.read_text())
    return not all(found["passed"] for found in figures.values())


if __name__ == "__main__":
    sys.exit(main())
