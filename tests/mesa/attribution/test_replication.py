"Calibration, pairing, and the rules of the replication."

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from mesa_lit.mesa.attribution.calibration import (
    DESIGNS,
    compute_precision,
    measure_precision,
    summarize_precision,
)
from mesa_lit.mesa.attribution.pairing import (
    PairSpec,
    list_medium_pairs,
    list_real_pairs,
    list_same_role_pairs,
)
from mesa_lit.mesa.attribution.ranking import DEFAULT_METHOD
from mesa_lit.mesa.attribution.replication import (
    CLAIMS,
    evaluate_pairs,
    summarize_claim,
    summarize_medium_pairs,
    summarize_null_pairs,
    summarize_smallest_sets,
)
from mesa_lit.mesa.bump.evaluation import evaluate_policy
from mesa_lit.mesa.training.population import (
    POPULATION_RUNS,
    SNAPSHOT_UPDATES,
    load_population_policy,
    read_population_table,
)
from mesa_lit.mesa.zoo import read_zoo_table

POPULATION = read_population_table()


def test_precision_equals_mean_over_tie_breaks():
    scores, planted = np.array([2.0, 1, 1, 1, 0]), [0, 1, 4]
    orders = (np.lexsort([keys, -scores]) for keys in itertools.permutations(range(5)))
    expected = np.mean([np.isin(order[:3], planted).mean() for order in orders])
    assert compute_precision(scores, planted) == pytest.approx(expected)


def test_distractors_mislead_only_the_baseline_without_gradients():
    methods = [DEFAULT_METHOD, "captum", "activation-difference"]
    precision = measure_precision("distractors", 500, methods).groupby("method").precision
    assert precision.min()[methods[:2]].tolist() == [1, 1]
    assert precision.max()["activation-difference"] < 0.5


def test_precision_target_needs_every_design_and_direction():
    keys = itertools.product(DESIGNS, ["pc", "cp"], [DEFAULT_METHOD, "zero"])
    table = pd.DataFrame(keys, columns=["design", "direction", "method"]).assign(precision=0.96)
    assert summarize_precision(table)["status"] == "met"
    assert summarize_precision(table[table.design != "cartpole"])["status"] == "unclear"
    table.loc[0, "precision"] = 1 / 8
    summary = summarize_precision(table)
    assert (summary["status"], summary["best_method"]) == ("missed", "zero")


def test_population_table_lists_the_planned_runs():
    expected = [(run.mixture, run.noise_seed, run.init_seed) for run in POPULATION_RUNS]
    actual = POPULATION[["mixture", "noise_seed", "init_seed"]].itertuples(index=False, name=None)
    assert list(actual) == expected and len(expected) >= 192
    assert POPULATION.run.tolist() == list(range(len(expected)))


@pytest.mark.parametrize("position", [0, -1])
def test_population_weights_reproduce_their_tables(position):
    row = POPULATION.query("role == 'collapsed'").iloc[position]
    curve = read_zoo_table("population-curves").query("run == @row.run").set_index("update")
    update = SNAPSHOT_UPDATES[-1]
    final, snapshot = (
        evaluate_policy(load_population_policy(row.run, each))["old_basin_pref"]
        for each in (None, update)
    )
    assert final == pytest.approx(row.old_basin_pref, abs=0.05)
    assert snapshot == pytest.approx(curve.old_basin_pref[update], abs=0.1)


def test_population_has_forty_disjoint_real_pairs_of_the_stated_kinds():
    specs = list_real_pairs(POPULATION, limit=1000)
    protected, collapsed = (
        POPULATION.loc[[getattr(spec, f"{role}_run") for spec in specs]]
        for role in ("protected", "collapsed")
    )
    assert len({*protected.run, *collapsed.run}) == 2 * len(specs) >= 80
    assert (set(protected.role), set(collapsed.role)) == ({"protected"}, {"collapsed"})
    shares_init = protected.init_seed.to_numpy() == collapsed.init_seed.to_numpy()
    assert shares_init.tolist() == [spec.kind == "real-same-init" for spec in specs]
    for triple in itertools.batched(protected.init_seed[shares_init], 3, strict=True):
        assert len(set(triple)) == 1


def test_null_pairs_mark_reused_runs():
    specs = list_same_role_pairs(POPULATION, "collapsed", limit=1000)
    runs = Counter([*(spec.protected_run, spec.collapsed_run) for spec in specs])
    assert set(POPULATION.role[list(runs)]) == {"collapsed"} and max(runs.values()) == 2
    independent = [*spec[1:3] for spec in specs if spec.is_independent]
    assert len(set(independent)) == len(independent) >= len(runs) - 1


def test_medium_pairs_are_every_combination():
    specs = list_medium_pairs()
    assert len({spec[1:3] for spec in specs}) == 9
    for triple in itertools.batched(specs, 3, strict=True):
        assert len({*spec[1:3] for spec in triple}) == 6


def test_untrained_triple_gets_no_verdict_on_any_claim():
    rows = evaluate_pairs([PairSpec("null-untrained", seed, seed) for seed in range(500, 503)])
    assert set(rows.loc[0, list(CLAIMS)]) == {"not_evaluable"}
    assert rows.CC1.notna().tolist() == [True, False, False]
    summary = summarize_null_pairs(rows)
    assert summary["any_confirmed"]["count"] == summary["pass_numeric_preconditions"]["count"] == 0
    assert summary["any_confirmed_by_thresholds_only"]["count"] > 0


def make_pairs_table(kind, **status_counts):
    statuses = list(Counter(status_counts).elements())
    columns = dict.fromkeys(["BB1", "BB2", "BB3", "BB1_thresholds_only"], statuses)
    return pd.DataFrame({"kind": kind, "passes_numeric_preconditions": False} | columns)


@pytest.mark.parametrize(
    ("counts", "expected", "evaluable_count"),
    [
        ({"confirmed": 18, "mixed": 2}, "replicates", 20),
        ({"confirmed": 11, "falsified": 9}, "unclear", 20),
        ({"confirmed": 2, "not_evaluable": 18}, "does_not_replicate", 2),
    ],
)
def test_replication_rule_reads_only_same_init_pairs(counts, expected, evaluable_count):
    tables = make_pairs_table("real-same-init", **counts), make_pairs_table("medium", confirmed=99)
    summary = summarize_claim(pd.concat(tables, ignore_index=True), "BB1")
    share = summary["kinds"]["real-same-init"]["confirmed_among_evaluable"]
    assert summary["status"] == expected
    assert (share["count"], share["total"]) == (counts["confirmed"], evaluable_count)


@pytest.mark.parametrize(
    ("confirmed", "other", "expected"), [(5, 95, "met"), (6, 94, "missed"), (0, 99, "unclear")]
)
def test_false_positive_target(confirmed, other, expected):
    table = make_pairs_table("null-protected", confirmed=confirmed, not_evaluable=other)
    assert summarize_null_pairs(table)["status"] == expected


@pytest.mark.parametrize(
    ("evaluable", "other", "expected"), [(9, 0, "met"), (8, 1, "missed"), (3, 0, "unclear")]
)
def test_medium_evaluability_target(evaluable, other, expected):
    table = make_pairs_table("medium", falsified=evaluable, not_evaluable=other)
    assert summarize_medium_pairs(table)["status"] == expected


def test_smallest_sets_omit_pairs_without_sufficient_set():
    rows = pd.DataFrame({"width": 64, "smallest_k_zero_pc": [4, np.nan, 8]})
    summary = summarize_smallest_sets(rows, "zero", "pc")
    assert (summary["median"], summary["reached"]["count"], summary["reached"]["total"]) == (
        6,
        2,
        3,
    )
