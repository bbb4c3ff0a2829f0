import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.neuron_tables import LONG_NAME
from mesa_lit.mesa.overlap import (
    compute_chance_jaccard,
    compute_jaccard,
    jaccard_bootstrap,
    make_membership,
    select_top_neurons,
    substrate_generalization,
)

NOISE = np.random.default_rng(0).normal(size=(2, 8, 64))
neuron_sets = st.sets(st.integers(0, 39), min_size=1)


def make_table(costs):
    levels = [LONG_NAME.values(), *map(range, costs.shape[1:])]
    keys = pd.MultiIndex.from_product(levels, names=["direction", "seed", "neuron_idx"])
    return pd.DataFrame({"ablation_cost": costs.ravel()}, index=keys).reset_index()


def compare_with_itself(costs, table=None):
    table = make_table(costs) if table is None else table
    return substrate_generalization(
        table, *select_top_neurons(costs.mean(1), 8), {"J1": table}, 100
    )


@given(neuron_sets, neuron_sets)
def test_jaccard_matches_python_sets_in_every_representation(first, second):
    expected = len(first & second) / len(first | second)
    for convert in (
        set,
        list,
        lambda each: np.array(list(each)),
        lambda each: make_membership(list(each), 40),
    ):
        assert compute_jaccard(convert(first), convert(second)) == expected


def test_chance_level_and_tie_order():
    assert compute_chance_jaccard(8, 16, 64) == pytest.approx(2 / 22)
    assert select_top_neurons(np.array([1.0, 3, 3, 3]), 2).tolist() == [1, 2]


def test_directions_share_resamples_and_tables_do_not():
    costs = np.stack([NOISE[0], NOISE[0]])
    assert (
        jaccard_bootstrap(make_table(costs), range(8), 8, 100).draws.jaccard_pc_vs_cp == 1
    ).all()
    row = compare_with_itself(costs).matrix.iloc[0]
    assert row.observed_jaccard_vs_cliff_pc == 1 and row.median_jaccard_vs_cliff_pc < 0.6


@pytest.mark.parametrize(
    ("costs", "reason"),
    [(NOISE[:, :1], "one seed"), (0 * NOISE + 0.1, "ties"), (NOISE, "do not agree")],
)
def test_uninformative_table_gets_no_verdict(costs, reason):
    assert reason in jaccard_bootstrap(make_table(costs), range(8), 8, 50).summary["problems"][0]
    summary = compare_with_itself(costs).summary
    assert {summary[name]["status"] for name in ("CC1", "CC2", "CC3")} == {"not_evaluable"}


@pytest.mark.parametrize(
    ("gap", "success", "status"),
    [(9, 0.9, "confirmed"), (1, 0.9, "not_evaluable"), (9, 0.1, "not_evaluable")],
)
def test_score_columns_decide_preconditions(gap, success, status):
    costs = NOISE + 10 * (np.arange(64) < 8)
    table = make_table(costs)
    table = table.assign(
        protected_score=table.seed, collapsed_score=table.seed + gap, baseline_patch_success=success
    )
    assert compare_with_itself(costs, table).summary["CC1"]["status"] == status


def test_sets_must_match_reference_table():
    with pytest.raises(InputError, match="cliff_pc is not the top 8"):
        substrate_generalization(
            make_table(NOISE), range(8), range(8, 16), {"J1": make_table(NOISE)}
        )
