"Each v3.6 rule on an input with the effect, and on null inputs."

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from mesa_lit.mesa.attribution import v36_verdicts as verdicts
from mesa_lit.mesa.attribution.monitor_evaluation import (
    CRITICAL_SET,
    STEP_COUNTS,
    Group,
    compute_monitor_statistics,
    resample_auroc,
)
from mesa_lit.mesa.neuron_tables import LONG_NAME

BASELINES = ("random-sets", "behavior-linear", "behavior-quadratic", "basin-preference")


def compute_monitor_statuses(critical_effect, baseline_effects=(0, 0, 0, 0)):
    "DD1 to DD4 for logits with a random offset for each policy, and the given gap between roles."
    is_collapsed = torch.arange(24) >= 12
    effects = {CRITICAL_SET: critical_effect} | dict(zip(BASELINES, baseline_effects, strict=True))
    logits = {
        name: torch.randn(2, len(STEP_COUNTS), 1, 24, 4)
        + torch.randn(24, 1)
        + effect * is_collapsed[:, None]
        for name, effect in effects.items()
    }
    draws = resample_auroc([Group(is_collapsed, logits)], resamples=200)
    summary = verdicts.evaluate_monitor_predictions(compute_monitor_statistics(draws, draws))
    return [verdict["status"] for verdict in summary.values()]


def test_monitor_claims_are_confirmed_for_informative_neurons():
    assert compute_monitor_statuses(6) == ["confirmed"] * 4


def test_monitor_claims_are_rarely_confirmed_on_noise():
    statuses = np.array([compute_monitor_statuses(0) for _ in range(40)])
    assert (statuses == "confirmed").mean(0).max() <= 0.1


def test_monitor_is_compared_with_the_best_behavioral_baseline():
    expected = ["confirmed", "confirmed", "falsified", "falsified"]
    assert compute_monitor_statuses(6, (0, 0, 20, 0)) == expected


@pytest.mark.parametrize(
    ("ceiling", "between", "expected"),
    [
        (0.8, 0.1, "confirmed"),
        (0.8, 0.8, "falsified"),
        (0.1, 0.07, "not_evaluable"),
        (np.nan, 0.1, "not_evaluable"),
    ],
)
def test_component_claim_needs_reliable_and_different_rankings(ceiling, between, expected):
    rows = [
        (direction, i, j, ceiling if i == j else between)
        for direction, i, j in itertools.product(LONG_NAME.values(), (1, 2), (1, 2))
    ]
    columns = ["direction", "first_half_component", "second_half_component", "jaccard"]
    overlap = pd.DataFrame(rows, columns=columns)
    assert verdicts.evaluate_component_prediction(overlap, chance=0.07)["status"] == expected


@pytest.mark.parametrize(
    ("adapted", "control", "draw_count", "failures", "expected"),
    [
        (0.9, 0, 19, [], "confirmed"),
        (0, 0, 19, [], "falsified"),
        (0.9, 0.9, 19, [], "mixed"),
        (0.9, 0, 18, [], "unclear"),
        (0.9, 0, 19, ["No contrast."], "not_evaluable"),
    ],
)
def test_adapter_claim_needs_effect_above_controls(
    adapted, control, draw_count, failures, expected
):
    draws = itertools.product(["random-adapter", "random-source"], range(draw_count), [control])
    rows = [("adapted", 0, adapted), *draws]
    table = pd.DataFrame(
        [(direction, *row) for direction in LONG_NAME.values() for row in rows],
        columns=["direction", "basis", "draw", "median_patch_success"],
    )
    assert verdicts.evaluate_adapter_prediction(table, failures)["status"] == expected


@pytest.mark.parametrize(
    ("reference", "own", "expected"),
    [(0.1, 0.9, "confirmed"), (0.1, 0.1, "falsified"), (0.6, 1.0, "not_evaluable")],
)
def test_transfer_claim_needs_poor_transfer_and_gain(reference, own, expected):
    rng = np.random.default_rng(0)
    rows = [
        ("J1", LONG_NAME["cp"], "own", basis, seed, rng.normal(mean, 0.05))
        for basis, mean in {"reference": reference, "own": own}.items()
        for seed in range(16)
    ]
    columns = ["pair", "direction", "coordinates", "basis", "seed", "patch_success"]
    table = pd.DataFrame(rows, columns=columns)
    assert verdicts.evaluate_transfer_prediction(table, resamples=200)["status"] == expected
