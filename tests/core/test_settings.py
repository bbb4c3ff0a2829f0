"settings.ini and parameter values as people type them."

from pathlib import Path

import pytest

from mesa_lit.core.errors import InputError
from mesa_lit.core.parameters import parse_value
from mesa_lit.core.settings import read_settings, resolve_parameters


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_accept_windows_encodings(encoding):
    text = '; réglages\n[Ladder]\n  Seeds : 4  # four\n    severities = 0, 0.5\n[run]\nOUT = "my 100% results"\n'
    Path("settings.ini").write_text(text, encoding, newline="\r\n")
    values = resolve_parameters("ladder", {})
    assert (values["seeds"], values["severities"], values["out"]) == (
        4,
        [0, 0.5],
        "my 100% results",
    )
    assert resolve_parameters("ladder", {"seeds": 5})["seeds"] == 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[mesa]\nseedz = 4", "Did you mean 'seeds'"),
        ("[v43]\nablation = mean", "Unknown section"),
        ("seeds = 4", "no section headers"),
        ("[mesa]\ntop_k = 4\ntop_k = 5", "already exists"),
        ("[mesa]\ntop_k = 4\ntop-k = 5", "already exists"),
        ("[mesa]\nresamples =", "needs a value"),
        ("[ladder.quick]\nsize = full", "size belongs in"),
        ("[ladder]\nlambdas = 0, 2,5, 100", "is ambiguous"),
        ("[ladder]\nrates = 0,003", "is ambiguous"),
        ("[ladder]\ndims = 8 ; 16", "may be a comment"),
        ("[run]\nout = run #2", "may be a comment"),
        ("[mesa]\nresamples = 1.000", "whole number"),
        ("[run]\nout = résultats", "UTF-8"),
        ("[DEFAULT]\nseeds = 4", "Unknown section"),
    ],
)
def test_invalid_settings_are_refused(text, cause):
    Path("settings.ini").write_text(text, "cp1252")
    with pytest.raises(InputError, match=f"settings.ini: .*{cause}"):
        resolve_parameters("v34", {})


def test_settings_of_another_project_are_ignored():
    defaults = resolve_parameters("v34", {})
    Path("settings.ini").write_text("[DEFAULT]\nlib_name = theirs\n")
    assert resolve_parameters("v34", {}) == defaults


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('protected = "run #2" # the second', "run #2"),
        ("protected = Ada's ; Bo's is older", "Ada's"),
        ("protected = run#2", "run#2"),
        ("protected = 5'", "5'"),
        ('env_kwargs = {"color": "a #1"}  # red', {"color": "a #1"}),
        ("wrappers = a:B, c:D", ["a:B", "c:D"]),
    ],
)
def test_quotes_and_comments(line, expected):
    Path("settings.ini").write_text(f"[mesa]\n{line}\n")
    assert read_settings(Path("settings.ini"))["mesa"] == {line.split()[0]: expected}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("held_out", "[" * 100_000),
        ("seeds", 10**400),
        ("dims", "8,,16"),
        ("env_kwargs", "[]"),
        ("out", ""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_malformed_value_raises_a_short_input_error(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .{{1,400}}$"):
        parse_value(name, value)
