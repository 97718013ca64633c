"""What every benchmark shares: timing, targets and the command line.

A benchmark is a generator. It prints its figures and yields a `Target` for each one that is judged.
Its parameters, whose defaults are whole numbers or booleans, are the command's options.
"""

import argparse
import inspect
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

ROOT = Path(__file__).resolve().parents[2]


class Target(NamedTuple):
    """A figure and any range in which it must lie. NaN lies in none."""

    name: str
    value: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def is_met(self):
        return bool(self.least <= self.value <= self.most)

    def __str__(self):
        bounds = {"at least": self.least, "at most": self.most}
        wanted = " and ".join(f"{word} {at:.3g}" for word, at in bounds.items() if np.isfinite(at))
        if not wanted:
            return f"{self.name}: {self.value:.3g}"
        return f"{self.name}: {self.value:.3g} ({'met' if self.is_met else 'MISSED'}: {wanted})"


class Process(NamedTuple):
    """A finished command. Its peak memory starts from that of the process that ran it."""

    output: str
    seconds: float
    processor_seconds: float
    gigabytes: float


def timed(fn, *arguments, clock=time.perf_counter):
    """A call's result, and the seconds until that result is ready."""
    began = clock()
    result = jax.block_until_ready(fn(*arguments))
    return result, clock() - began


def side_by_side(*calls, rounds=5):
    """The median seconds of each warm call. The calls take turns, so that drift affects all."""
    seconds = [[timed(call)[1] for call in calls] for _ in range(1 + rounds)]
    return np.median(seconds[1:], 0)


def python(*arguments, deadline=None, **variables):
    """Run Python in a fresh process, with these environment variables and no compile cache.

    It is stopped at any `deadline`, which is a value of `time.monotonic`.
    """
    environment = os.environ | variables
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:

        def run():
            child = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=errors
            )
            seconds = threading.TIMEOUT_MAX if deadline is None else deadline - time.monotonic()
            (timer := threading.Timer(seconds, child.kill)).start()
            try:
                _, child.returncode, usage = os.wait4(child.pid, 0)  # only this gives its memory
            finally:
                timer.cancel()
            return child.returncode, usage

        (status, usage), seconds = timed(run)
        output.seek(0)
        errors.seek(0)
        if status:
            raise subprocess.CalledProcessError(status, command, output.read() + errors.read())
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Process(output.read(), seconds, usage.ru_utime + usage.ru_stime, gigabytes)


def in_fresh_process(fn, *arguments, deadline=None):
    """Call a benchmark module's function before anything is compiled. Its result must suit JSON."""
    module = inspect.getmodule(fn).__spec__.name
    program = f"import json, {module} as m; print(json.dumps(m.{fn.__name__}(*{arguments!r})))"
    return json.loads(python("-c", program, deadline=deadline).output.splitlines()[-1])


def main(*benchmarks, out=None):
    """Run those named on the command line, or all, in this order. Exit with 1 if any misses."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parameters = {name: inspect.signature(fn).parameters for name, fn in by_name.items()}
    options = vars(_parser(by_name, parameters).parse_args())
    out = options.pop("out") or out
    chosen = options.pop("names") or by_name
    if unknown := set(chosen) - set(by_name):
        sys.exit(f"No benchmark is called {unknown.pop()}. Choose from: {', '.join(by_name)}.")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores")
    sys.stdout.reconfigure(line_buffering=True)
    targets = {}
    for name in filter(chosen.__contains__, by_name):
        print(f"\n== {name}")
        given = {key: options[key] for key in parameters[name] if options[key] is not None}
        targets[name] = list(_targets(by_name[name], given))
        for target in targets[name]:
            print(target)
        if out:
            _write(targets, out)
    missed = [name for name in targets if not all(target.is_met for target in targets[name])]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


def _targets(benchmark, options):
    """A command that fails ends its benchmark with a miss, and the others still run."""
    try:
        yield from benchmark(**options) or ()
    except subprocess.CalledProcessError as error:
        print(f"{error}\n{error.output}", file=sys.stderr)
        yield Target("exit status of a command", error.returncode, least=0, most=0)


def _write(targets, path):
    figures = {
        name: {target.name: {"value": float(target.value), "met": target.is_met} for target in some}
        for name, some in targets.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, indent=2))


def _parser(benchmarks, parameters):
    parser = argparse.ArgumentParser(
        description=sys.modules["__main__"].__doc__,
        epilog="Time it on an idle machine. It exits with 1 if a target is missed.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--out", type=Path, metavar="FILE", help="for the figures, as JSON")
    defaults = {}
    for name, of_benchmark in parameters.items():
        for key, parameter in of_benchmark.items():
            defaults.setdefault(key, {})[name] = parameter.default
    for key, by_benchmark in defaults.items():
        is_switch = any(isinstance(default, bool) for default in by_benchmark.values())
        kind = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": int}
        text = ", ".join(f"{default} in {name}" for name, default in by_benchmark.items())
        parser.add_argument("--" + key.replace("_", "-"), help=text, **kind)
    return parser
