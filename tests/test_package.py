"""The package as installed, and the programs that its docs show."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxbreg as jb
from scripts.examples import breast_cancer

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_is_whole_and_importing_it_touches_nothing(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    assert (tmp_path / "jaxbreg/py.typed").exists()
    (tmp_path / "table1").mkdir()  # as `--out table1` leaves it
    program = """
import sys, pathlib, jax
before = dict(jax.config.values)
import jaxbreg
jaxbreg.fit
assert pathlib.Path(jaxbreg.__file__).parents[1].samefile(".")
assert dict(jax.config.values) == before
assert not {"matplotlib", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started

from jaxbreg.config import Entry
from jaxbreg.studies.configs import design, report
config = design.find_config(pathlib.Path("table1"))
assert config.samefile("jaxbreg/configs/table1.toml")
print(len(report.paper_figures(design.Design.parse(Entry.read(config)))))
"""
    assert python("-c", program, cwd=tmp_path) == "112\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        page.relative_to(ROOT).as_posix()
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
        if "```python" in page.read_text("utf-8")
    ],
)
def test_the_programs_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_outliers_in_real_data_move_the_ratio_route_and_not_the_difference():
    _, results = breast_cancer.compare()
    difference, ratio = (abs(spoilt.l1 - clean.l1) for clean, spoilt in results.values())
    assert difference.shape == (30,)
    assert difference.max() < 0.1
    assert np.nanmedian(ratio) > 0.3


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^\| `(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(jb.__all__)
