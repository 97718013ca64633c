"""Run a task in a private environment under `.venv`, which is set up on first use.

python scripts/run.py table1      the paper's Table 1, into results/table1
python scripts/run.py test        the quick tests; further arguments go to pytest
python scripts/run.py slow        the statistical and many-process tests
python scripts/run.py lint        ruff and mypy
python scripts/run.py h100        compile for an H100, with no GPU, and count the kernels
python scripts/run.py example     a batch of fits on real data

The other tasks are benchmarks. Each lists its parts and options with --help.

benchmark    the engine's speed against its peers
robust       breakdowns under heavy contamination, against MCD and MM estimators
regression   batches of regressions and Riesz weights against their peers
cluster      a study's gain from every core, and the cost of its blocks on Dask
numerics     what each compiler option and hand-written function gains
gpu          the GPU strategy's tests and speed
estimators   the model-free estimators' accuracy and speed against peers
tables       the default model on real tables, against LightGBM
published    the test's power and the weights' errors on published problems
kernels      kernel fits, telescoping and the training losses
findings     planted faults and false alarms on real tables, against evidently
changes      change points' accuracy, false alarms and speed against ruptures
many         thirty groups in one command, against thirty commands
files        the halves of 300 public tables, as files
"""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

PYTEST = "-m pytest -n auto --maxprocesses 4"

# The extras that each task needs, and its Python commands.
TASKS = {
    "table1": ("plot", ["-m jaxbreg study configs/table1.toml --out results/table1"]),
    "test": ("test", [f"{PYTEST} --dist loadfile -m 'not slow'"]),
    "slow": ("test", [f"{PYTEST} --dist worksteal -m slow"]),
    "lint": ("lint,plot,tables", ["-m ruff check .", "-m ruff format --check .", "-m mypy"]),
    "example": ("examples", ["-m scripts.examples.breast_cancer"]),
    "benchmark": ("benchmark", ["-m scripts.benchmarks.engine"]),
    "robust": ("benchmark", ["-m scripts.benchmarks.robust"]),
    "regression": ("benchmark", ["-m scripts.benchmarks.regression"]),
    "cluster": ("dask", ["-m scripts.benchmarks.cluster"]),
    "gpu": ("benchmark,test", ["-m scripts.benchmarks.gpu"]),
    "h100": ("h100", ["-m scripts.benchmarks.h100"]),
    "findings": ("drift,examples", ["-m scripts.benchmarks.findings"]),
    **{
        name: ("benchmark", [f"-m scripts.benchmarks.{name}"])
        for name in ("estimators", "tables", "published", "kernels", "changes", "numerics")
    },
    **{
        name: ("benchmark", [f"-m scripts.benchmarks.commands {name}"])
        for name in ("many", "files")
    },
}


def environment(extras):
    """The environment's Python, with the project and these extras installed."""
    name = "cuda" if extras == "h100" else "python"  # other tasks must not find CUDA's plugin
    home = ROOT / ".venv" / f"{name}{sys.version_info.major}.{sys.version_info.minor}"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = home / f"installed-{extras}", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Setting up {home} ...", file=sys.stderr)
        venv.create(home, with_pip=True, symlinks=os.name != "nt")
        subprocess.run(
            [python, "-m", "pip", "install", "-qe", f".[{extras}]"], cwd=ROOT, check=True
        )
        stamp.write_bytes(wanted)
    return python


def main(task=None, *arguments):
    if task not in TASKS:
        return __doc__
    if sys.version_info < (3, 11):  # noqa: UP036
        return "jaxbreg needs Python 3.11 or newer."
    extras, commands = TASKS[task]
    try:
        python = environment(extras)
        for command in commands:
            subprocess.run([python, *shlex.split(command), *arguments], cwd=ROOT, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
