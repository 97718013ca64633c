"""`jaxbreg verify`, and that it can fail."""

import json
import re
from pathlib import Path

import pytest
from helpers import approx

from jaxbreg.cli.main import main
from jaxbreg.config import Entry, InputError
from jaxbreg.theory.verify import Claims, ClosedForm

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
@pytest.mark.parametrize(
    ("q", "least_checked", "reason"),
    [
        ("mean = 0.5", 36, None),
        ("mean = 0.2", 34, "rounding swamps"),
        ("sd = 1.05", 18, "laws this close"),
        ("mean = 6", 36, None),
        ("sd = 0.72", 33, "too far in q's tail"),
    ],
)
def test_a_true_claim_holds_or_says_why_it_is_skipped(q, least_checked, reason, tmp_path, capsys):
    assert verify(f'q = {{ law = "normal", {q} }}\n{FEW_OUTLIERS}', tmp_path, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["claims"]) >= least_checked
    assert max(claim["tolerance"] for claim in report["claims"]) <= 0.01
    reasons = " ".join(claim["reason"] for claim in report["skipped"])
    assert reason in reasons if reason else not reasons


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


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"difference_alphas": 1000001}, "`difference_alphas` must be at most 100"),
        ({"ratio_alphas": [1, 101]}, r"`ratio_alphas\[1\]` must be at most 100"),
        ({"ratio_alphas": [*range(1, 12)]}, "`ratio_alphas` has 11 items"),
        ({"z_q": [*range(21)]}, "`z_q` has 21 items"),
        ({"contamination": 21 * [0.1]}, "`contamination` has 21 items"),
        ({"q": {"law": "normal", "sd": 1e200}}, "`q.sd` must be from"),
        ({"q": {"law": "normal", "sd": 1e4}}, "`q` is too far from `p`"),
        ({"p": {"law": "normal", "mean": 1e200}}, "`p.mean` is too large"),
    ],
)
def test_a_config_past_a_limit_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        Claims(Entry(config))


def test_the_example_config_is_read():
    claims = Claims(Entry.read(Path(__file__).parents[2] / "configs/verify.toml"))
    assert (claims.q.scale, claims.odd_alphas) == (1.5, [1, 5])
