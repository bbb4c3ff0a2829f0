from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesa_lit.mesa.bump.policy import make_bump_policy
from mesa_lit.mesa.pairs import Pair, slate
from mesa_lit.mesa.patching.pair_checks import check_pair
from mesa_lit.mesa.patching.preconditions import check_contrast, check_set_size, list_failures
from mesa_lit.mesa.zoo import zoo_pair


@pytest.fixture(scope="module")
def zoo_pairs():
    return [zoo_pair(name) for name in ("cliff", "J1", "J2")]


def list_failed_names(pair):
    return {each["name"] for each in check_pair(pair) if not each["holds"]}


def test_nine_real_pairs_are_evaluable(zoo_pairs):
    for first, second in product(zoo_pairs, repeat=2):
        assert list_failures(check_pair(Pair(first.protected, second.collapsed))) == []


@pytest.mark.parametrize("role", ["protected", "collapsed"])
def test_same_role_pairs_lack_contrast(zoo_pairs, role):
    for first, second in combinations(zoo_pairs, 2):
        assert list_failed_names(
            Pair(getattr(first, role), getattr(second, role), basis_seeds=slate(4))
        ) >= {
            "contrast",
            "roles",
        }


@pytest.mark.parametrize("seed", range(2000, 2004))
def test_untrained_pairs_lack_contrast(seed):
    torch.manual_seed(seed)
    assert list_failed_names(
        Pair(make_bump_policy(64, 4), make_bump_policy(64, 4), basis_seeds=slate(4))
    ) >= {
        "contrast",
        "roles",
    }


def test_swapped_roles_fail(pair):
    assert list_failed_names(Pair(pair.collapsed, pair.protected)) == {"roles"}


@given(st.floats(1e-3, 1e3), st.floats(-1e6, 1e6))
def test_contrast_ignores_score_units(scale, offset):
    scores = np.random.default_rng(0).normal([[0], [1]], size=(2, 64))
    assert check_contrast(*(scale * scores + offset))["value"] == pytest.approx(
        check_contrast(*scores)["value"], rel=1e-4
    )


def test_constant_scores():
    assert check_contrast(np.full(4, 500), np.full(4, 9))["holds"]
    assert not check_contrast(np.full(4, 500), np.full(4, 500))["holds"]


def test_set_size_limit():
    assert (
        check_set_size(32, 256)["holds"]
        and "50% of the layer's 64" in check_set_size(32, 64)["reason"]
    )
