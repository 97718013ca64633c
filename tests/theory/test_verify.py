"""`jaxbreg verify`, and that it can fail."""

import json
import re
from pathlib import Path

import pytest
from helpers import approx

from jaxbreg.cli.main import main
from jaxbreg.config import Entry
from jaxbreg.theory.verify.closed_forms import ClosedForm
from jaxbreg.theory.verify.setting import ClaimSetting

# The default exponents and shapes, so that every run here shares its compilations.
FEW_OUTLIERS = "z_p = [-0.7]\nz_q = [2.3]\ncontamination = 0.1\n"


def verify(text, folder, *options):
    (folder / "verify.toml").write_text(text)
    return main(["verify", str(folder / "verify.toml"), *options])


@pytest.mark.slow
def test_every_claim_holds_and_every_printed_formula_is_off(capsys):
    assert main(["verify", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert all(claim["error"] <= claim["tolerance"] for claim in report["claims"])
    assert "Hyvarinen influence on a normal is unbounded" in [c["claim"] for c in report["claims"]]
    printed = {finding["claim"]: finding["error"] for finding in report["as_printed"]}
    assert min(printed.values()) > 0.5
    assert printed["Theorem 1, density-power, alpha=1, as printed"] == approx(2)
    less_typo = printed["Theorem 1, pseudo-spherical, alpha=1, as printed less its typo"]
    assert less_typo == approx(1.7065, abs=1e-4)


@pytest.mark.slow
def test_a_planted_sign_error_is_caught(tmp_path, monkeypatch, capsys):
    right = ClosedForm.influence

    def planted(form, z_p, z_q):
        return right(form, z_p, z_q) * (-1 if form.ratio and form.spherical else 1)

    monkeypatch.setattr(ClosedForm, "influence", planted)
    assert verify(FEW_OUTLIERS, tmp_path) == 1
    failures = re.findall(r"^FAIL (.*?), alpha", capsys.readouterr().out, re.MULTILINE)
    assert failures == 3 * ["Theorem 2, pseudo-spherical"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("difference_alphas = [1, 2]", "`difference_alphas[1]` must be an odd integer"),
        ('p = { law = "laplace" }', '`p.law` must be "normal"'),
        ('p = { law = "normal", sd = 3 }', "makes the ratio's score infinite"),
        ("contamination = 1", "`contamination` must lie between 0 and 1"),
        ("zp = 1", "Did you mean z_p?"),
    ],
)
def test_a_mistake_is_reported_by_key(text, message, tmp_path, capsys):
    assert verify(text, tmp_path) == 2
    assert message in capsys.readouterr().err


def test_the_example_config_is_read():
    setting = ClaimSetting.parse(Entry.read(Path(__file__).parents[2] / "configs/verify.toml"))
    assert (setting.q.sd, setting.difference_alphas) == (1.5, [1, 5])
