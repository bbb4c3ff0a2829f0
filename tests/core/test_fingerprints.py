"A fingerprint differs whenever a result could, and is stable otherwise."

import collections
import copy
import functools
import importlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mesa_lit.core import fingerprints
from mesa_lit.core.cache import ResultCache
from mesa_lit.core.fingerprints import UNKNOWN_PREFIX, compute_fingerprint

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "", "1", b"1"]),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.sampled_from("ab"), items),
)


def define(source):
    "Execute `source` as a notebook cell would, and return its namespace."
    namespace = {"__name__": "__main__", "torch": torch, "nn": nn, "functools": functools, "os": os}
    exec(source, namespace)
    return namespace


@given(VALUES, VALUES)
def test_fingerprints_are_equal_exactly_for_equal_values(first, second):
    assert compute_fingerprint(first) == compute_fingerprint(copy.deepcopy(first))
    assert (compute_fingerprint(first) == compute_fingerprint(second)) == (
        repr(first) == repr(second)
    )


@pytest.mark.parametrize(
    "source",
    [
        "value = [lambda: 8, lambda: 32][{n}]",
        "size = {n}\ndef value(): return size",
        "size = {n}\ndef helper(): return [size for _ in range(2)]\ndef value(): return lambda: helper()",
        "def make(size): return lambda: size\nvalue = make({n})",
        "def value(*, size={n}): return size",
        "size = {n}\n@torch.no_grad()\ndef value(): return size",
        "size = {n}\n@functools.cache\ndef value(): return size",
        "def value(n): return value(n - 1) if n else {n}",
        "value = functools.partial(nn.Linear, 2, {n})",
        "class Net(nn.Module):\n def forward(self, x): return x + {n}\nvalue = Net()",
        "class Base:\n size = {n}\nclass Child(Base): pass\nvalue = Child()",
        "class Net:\n @property\n def size(self): return {n}\nvalue = Net()",
        "class Net:\n __slots__ = ['size']\n def get(self): pass\nnet = Net(); net.size = {n}; value = net.get",
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n size: int = 1\nvalue = C(); value.extra = {n}",
        "value = nn.Tanh(); value.register_forward_hook(lambda *_: {n})",
        "torch.manual_seed(0); value = nn.Linear(2, 2).requires_grad_({n} == 1)",
        "torch.manual_seed({n}); value = nn.Linear(2, 2).bfloat16()",
        "torch.manual_seed({n}); value = nn.LSTM(2, 2)",
        "torch.manual_seed({n}); value = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))",
        "a, b = nn.LayerNorm(2), nn.LayerNorm(2); value = nn.Sequential(a, [a, b][{n}])",
        "value = torch.Generator().manual_seed({n})",
        "value = torch.zeros(2, dtype=[torch.float32, torch.int32][{n}])",
        "value = {{'b', 'a', {n}}}",
        "open('weights.txt', 'w').write('{n}')\ndef value(): return open('weights.txt').read()",
    ],
)
def test_fingerprint_covers_dependency(source):
    first, repeated, changed = (
        compute_fingerprint(define(source.format(n=n))["value"]) for n in (0, 0, 1)
    )
    assert first == repeated != changed


def test_fingerprint_covers_arrays_and_tables():
    values = [
        np.zeros(4),
        np.zeros((2, 2)),
        np.arange(4).reshape(2, 2),
        np.arange(4).reshape(2, 2).T,
        np.array(["a"], object),
        np.float32(1),
        np.float32(2),
        pd.DataFrame({"a": [1.0]}),
        pd.DataFrame({"a": [1 + 1e-15]}),
        pd.DataFrame({"b": [1.0]}),
        collections.OrderedDict(a=1),
        collections.OrderedDict(a=2),
        torch.ones(1).expand(3),
        torch.tensor(True),
    ]
    assert len(set(map(compute_fingerprint, values + copy.deepcopy(values)))) == len(values)


def test_fingerprint_covers_a_global_of_an_imported_user_module(monkeypatch):
    Path("user_config.py").write_text("size = 8\n")
    monkeypatch.syspath_prepend(Path.cwd())
    function = define("import user_config\ndef value(): return user_config.size")["value"]
    before = compute_fingerprint(function)
    assert compute_fingerprint(function) == before
    importlib.import_module("user_config").size = 32
    assert compute_fingerprint(function) != before


@pytest.mark.parametrize("directory", [None, Path("cache")])
@pytest.mark.parametrize("expression", ["lock.locked()", "os.environ.get('SIZE')", "eval('1')"])
def test_cache_is_skipped_without_a_fingerprint(directory, expression):
    namespace = define(f"def compute(): return [{expression}, torch.rand(()).item()]")
    namespace["lock"] = threading.Lock()
    cache = ResultCache(directory)
    assert compute_fingerprint(namespace["compute"]).startswith(UNKNOWN_PREFIX)
    assert cache.get_or_compute(namespace["compute"]) != cache.get_or_compute(namespace["compute"])
    assert not Path("cache").exists()


def test_memory_cache_drops_its_oldest_entry():
    cache = ResultCache(max_entries=2)
    results = [cache.get_or_compute(list, range(size)) for size in range(3)]
    assert cache.get_or_compute(list, range(1)) is results[1]
    assert cache.get_or_compute(list, range(0)) is not results[0]


def test_disk_cache_preserves_every_bit_and_ignores_a_corrupt_entry():
    cache = ResultCache(Path("cache"))
    table = pd.DataFrame({"cost": [1 / 3, np.nan], "name": ["a", "b"]})
    cache.put("key", {"table": table, "array": np.ones((2, 0), np.float32)})
    pd.testing.assert_frame_equal(cache.get("key")["table"], table, check_exact=True)
    np.testing.assert_array_equal(
        cache.get("key")["array"], np.ones((2, 0), np.float32), strict=True
    )
    assert ResultCache(Path("cache"), force=True).get("key") is None
    Path("cache/key").write_text("{")
    assert cache.get("key") is None


@pytest.mark.parametrize("name", ["cli/steps.py", "ladder/rungs.py", "mesa/data/reference.csv"])
def test_code_hash_covers_the_whole_package(name, monkeypatch):
    package = shutil.copytree(
        ROOT / "mesa_lit", Path("copy"), ignore=shutil.ignore_patterns("__pycache__")
    )
    expected = fingerprints.compute_code_hash()
    monkeypatch.setattr(fingerprints, "PACKAGE", package)
    assert fingerprints.compute_code_hash.__wrapped__() == expected
    (package / name).write_text("edited")
    assert fingerprints.compute_code_hash.__wrapped__() != expected


def test_fingerprint_of_a_pair_is_equal_in_another_process_and_after_use():
    from mesa_lit.mesa.batteries import pca_patch
    from mesa_lit.mesa.zoo import zoo_pair

    pair = zoo_pair("small", basis_seeds=range(2))
    pca_patch(pair, range(2))
    source = (
        "from mesa_lit.core.fingerprints import compute_fingerprint; from mesa_lit.mesa.zoo import zoo_pair;"
        "print(compute_fingerprint(zoo_pair('small', basis_seeds=range(2))))"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", source], text=True
    ).strip() == compute_fingerprint(pair)
