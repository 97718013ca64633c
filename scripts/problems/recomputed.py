"""Each finding's numbers and verbs, checked against its two data frames with pandas alone."""

import dataclasses
import itertools
import json
import re

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from scripts.problems.planted_faults import selected

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%?")
DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d(?:T[\d:]+(?:\.\d+)?)?")
CAUSES = re.compile(r"accounts? for|because|due to|explain|caused|as by")


def check_findings(findings, x, y):
    """For tables of numbers, words and ISO dates, which the findings call x and y."""
    x, y = (table.apply(_in_seconds) for table in (x, y))
    for finding in map(_with_seconds, findings):
        true = [*_recomputed(finding, (x, y)), *_of_place(finding, (x, y))]
        text = _without_users_text(finding, x, y)
        assert not CAUSES.search(text), finding.text
        for number in NUMBER.findall(text):
            assert any(_reads_as(value, number) for value in true), (number, true, finding.text)
    for first, second in itertools.combinations(findings, 2):
        if set(first.columns) == set(second.columns) and "value" not in first.details:
            rules = [finding.details.get("rule", finding.text) for finding in (first, second)]
            assert rules[0] != rules[1], (first.text, second.text)


def _in_seconds(column):
    if column.dtype.kind in "biufm" or not column.dropna().astype(str).str.match(DATE).all():
        return column
    return (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def _with_seconds(finding):
    def seconds(match):
        return str(pd.Timestamp(match[0].strip('"')).timestamp()).removesuffix(".0")

    details = DATE.sub(seconds, re.sub(f'"{DATE.pattern}"', seconds, json.dumps(finding.details)))
    text = DATE.sub(seconds, finding.text)
    return dataclasses.replace(finding, text=text, details=json.loads(details))


def _recomputed(finding, tables):
    """Checks the shares and the details, and yields every number that the text may give."""
    details, text = finding.details, finding.text
    shares = [rows.mean() for rows in _rows(finding, tables, "This leaves out" in text)]
    assert_allclose(finding.shares, shares, atol=1e-9, err_msg=text)
    assert shares[0] != shares[1], text
    yield from shares
    if verb := re.search(r" (rose|grew|appeared|fell|shrank|vanished)\b", text):
        rose = verb[1] in ("rose", "grew", "appeared")
        assert (shares[1] > shares[0]) == rose, text
        assert verb[1] not in ("appeared", "vanished") or min(shares) == 0, text
    # A list counts all its items, or those that it does not name.
    for items in finding.columns, details.get("categories", []), details.get("partners", []):
        yield from (len(items), len(items) - 3)
    yield from (details[key] for key in ("value", "step") if key in details)
    columns = [table[finding.columns[0]] for table in tables]
    if "one to one" in text:
        both = pd.concat(tables)[list(finding.columns)]
        assert (both.nunique(dropna=False) == len(both.drop_duplicates())).all(), text
        yield len(finding.columns) - 4
    if other := re.search(r"\. ['\"](.*)['\"] is [\d.]+%", text):
        yield from ((column.dropna().astype(str) == other[1]).mean() for column in columns)
    if "ranges" in details:
        assert_allclose(details["ranges"], [[c.min(), c.max()] for c in columns], err_msg=text)
        yield from np.ravel(details["ranges"])
    if "medians" in details or "offset" in details:
        yield from _of_quantiles(finding, *(column.dropna() for column in columns))
    if details.get("correlations"):
        true = [table[list(finding.columns)].corr("spearman").iloc[0, 1] for table in tables]
        assert_allclose(details["correlations"], true, atol=1e-4, err_msg=text)
        yield from true


def _rows(finding, tables, only_filled):
    """Whether each row of each table is one that the finding describes."""
    details, name = finding.details, finding.columns[0]
    x, y = tables = [table.dropna(subset=name) if only_filled else table for table in tables]
    for table, other in (x, y), (y, x):
        column = table[name]
        if "conditions" in details:
            yield selected(table, details["conditions"])
        elif finding.kind == "missing":
            yield table[list(finding.columns)].isna().all(axis=1)
        elif "categories" in details:
            yield column.notna() & column.astype(str).isin(details["categories"])
        elif "value" in details:
            yield np.isclose(
                column.astype(float), details["value"], 1e-7 * (details["value"] % 1 > 0), 0
            )
        elif "step" in details:
            yield np.isclose(column / details["step"], (column / details["step"]).round(), 1e-14, 0)
        elif finding.kind == "range":
            outside = (column < other[name].min()) | (column > other[name].max())
            yield outside & (finding.shares[table is y] > 0)
        else:  # The column lies on another grid.
            yield column.notna() & ~column.isin(x[name])


def _of_quantiles(finding, x, y):
    details, text, medians = finding.details, finding.text, [x.median(), y.median()]
    assert_allclose(details.get("medians", medians), medians, 1e-6, err_msg=text)
    assert " moved up" not in text or medians[1] > medians[0], text
    assert " moved down" not in text or medians[1] < medians[0], text
    yield from medians
    deciles = np.array(
        [np.quantile(c, np.arange(1, 10) / 10, method="averaged_inverted_cdf") for c in (x, y)]
    )
    if "deciles" in details:
        # Rounding may put a level on either side of a step of the distribution function.
        ends = pd.DataFrame(
            [np.ravel([c.quantile([0.1, 0.9], way) for c in (x, y)]) for way in ("lower", "higher")]
        )
        given = np.ravel(details["deciles"])
        slack = 1e-6 * np.abs(given)
        assert (ends.min() - slack <= given).all() and (given <= ends.max() + slack).all(), text
        of_x, of_y = np.ptp(details["deciles"], 1)
        assert "more spread" not in text or of_y > of_x, text
        assert "less spread" not in text or of_y < of_x, text
        yield from (*given, 0.8)
    if finding.kind == "rescaled":
        factor, offset = details["factor"], details["offset"]
        if "some of" not in text:
            assert_allclose(medians[1], factor * medians[0] + offset, 0.35, err_msg=text)
        yield from (factor, 1 / factor, abs(offset))
    elif "offset" in details:
        assert_allclose(deciles[1] - deciles[0], details["offset"], 0.25, err_msg=text)
        yield from abs(medians[1] - medians[0]) / np.array([1, 60, 3600, 86_400])


def _of_place(finding, tables):
    """The shares of a finding's rows, and of the others, that lie where it says."""
    if where := finding.details.get("where"):
        side = int("In y, " in finding.text)
        rows = np.array(list(_rows(finding, tables, False))[side])
        inside = selected(tables[side], where["conditions"])
        true = [inside[~rows].mean(), inside[rows].mean()]
        assert_allclose(where["shares"], true, atol=1e-9, err_msg=finding.text)
        yield from true


def _without_users_text(finding, x, y):
    """The text without its rules, whose shares are checked, and without names and categories."""
    text, details = finding.text, finding.details
    rules = [details.get("rule", ""), details.get("where", {}).get("rule", "")]
    rules.append(rules[0].removeprefix(f"{finding.columns[0]} is"))
    for rule in sorted(rules, key=len, reverse=True):
        text = text.replace(rule, "")
    text = re.sub(r"'.*?'|\".*?\"", "", text)
    names = sorted((name for name in x if re.search(r"\d", name)), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, names)), "", text)


def _reads_as(value, number):
    """Whether a value rounds to the number, at its last digit or, if it is whole, at the third."""
    scale = 100 if number.endswith("%") else 1
    figure, _, exponent = number.rstrip("%,").replace(",", "").partition("e")
    shown = float(f"{figure}e{exponent or 0}")
    unit = 10.0 ** (int(exponent or 0) - len(figure.partition(".")[2]))
    return abs(scale * value - shown) <= max(0.501 * unit, 0.005 * abs(shown) * ("." not in figure))
