"""Run the GPU strategy's tests and benchmarks in this Python, with nothing to install."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    runpy.run_module("scripts.benchmarks.gpu", run_name="__main__", alter_sys=True)
