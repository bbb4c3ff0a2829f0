"""The README's example runs, and its figures are those in results/.

A figure is followed by a comment that computes it: `62%<!-- = csv("ladder-full/rungs.csv").… -->`.
`csv` and `json` read a file under results/. A number must equal the result to its printed digits; `%`
multiplies the result by 100, and `×` and `°` are units. A word must equal the result.
"""

import re

import pandas as pd
import pytest
from conftest import ROOT, read_json

README = (ROOT / "README.md").read_text()
PROSE = re.sub(r"(?s)```.*?```", "", README)
CLAIM = re.compile(
    r"(?P<shown>[-−+]?\d[\d,]*(?:\.\d+)?|[a-z]+)(?P<unit>[%×°]?)\**<!-- = (?P<source>.+?) -->"
)
READERS = {
    "csv": lambda name: pd.read_csv(ROOT / "results" / name),
    "json": lambda name: read_json(ROOT / "results" / name),
}


def find_mismatches(text):
    mismatches = []
    for shown, unit, source in CLAIM.findall(text):
        expected = eval(source, dict(READERS))
        if not isinstance(expected, str):
            digits = len(shown.partition(".")[2])
            shown = shown.replace(",", "").replace("−", "-").removeprefix("+")
            expected = f"{expected * (100 if unit == '%' else 1):z.{digits}f}"
        if shown != expected:
            mismatches.append(f"{shown}{unit} should be {expected}{unit}: {source}")
    return mismatches


@pytest.mark.parametrize(
    ("text", "count"), [("62%<!-- = 0.616 -->", 0), ("61%<!-- = 0.616 -->", 1)]
)
def test_find_mismatches_compares_printed_digits(text, count):
    assert len(find_mismatches(text)) == count


def test_readme_figures_equal_results():
    assert len(CLAIM.findall(PROSE)) == PROSE.count("<!-- =") > 0
    assert find_mismatches(PROSE) == []


def test_readme_has_no_unchecked_figure():
    unchecked = re.sub(r"`[^`]*`|\]\([^)]*\)|95%", "", CLAIM.sub("", PROSE))
    assert re.findall(r"\d[\d.]*[%×°]|\b0\.\d+", unchecked) == []


def test_readme_example_runs():
    examples = re.findall(r"(?s)```python\n(.*?)```", README)
    assert examples
    for example in examples:
        exec(example, {"__name__": "__main__"})


def test_readme_links_exist():
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PROSE)
    assert [target for target in targets if not (ROOT / target).exists()] == []
