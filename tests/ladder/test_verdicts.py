"The verdicts on the published claims and on the recommended rung's targets."

import math

import numpy as np
import pandas as pd
import pytest

from mesa_lit.ladder.claims import CLAIMS, MIN_SEEDS, evaluate_claims
from mesa_lit.ladder.config import Config
from mesa_lit.ladder.experiments import list_comparison_points
from mesa_lit.ladder.targets import evaluate_targets

STATED, CONTROLLED = ("naive-fedavg", "frame-anchor"), ("shared-sketch", "anchor-only")
TABLE_NAMES = (
    "rungs",
    "lambda_anc",
    "non_iid_severity",
    "participant_horizon",
    "equal_steps",
    "scale",
)


def make_claim_table(names, sign, seed_count=MIN_SEEDS):
    index = pd.MultiIndex.from_product([names, range(seed_count), range(3)])
    grid = index.to_frame(index=False, name=["rung", "seed", "level"])
    is_naive, effect = grid.rung == names[0], sign + 0.01 * (grid.seed - grid.seed.mean())
    return grid.assign(
        drift_deg=is_naive * (1 + grid.level) * effect,
        effective_dim=~is_naive * effect,
        mpc_success=~is_naive * (grid.level == 1) * effect,
        silos=2,
        encoder="built-in",
        **dict.fromkeys(["severity", "horizon", "latent_dim", "lambda_anc"], grid.level),
    )


def list_statuses(table, controlled):
    verdicts = evaluate_claims(dict.fromkeys(TABLE_NAMES, table), controlled)
    return [verdict["status"] for verdict in verdicts.values()]


@pytest.mark.parametrize("names", [STATED, CONTROLLED])
@pytest.mark.parametrize(
    ("sign", "status"),
    [(1, "confirmed"), (-1, "falsified"), (0, "mixed"), (math.nan, "not_evaluable")],
)
def test_every_claim_can_take_every_verdict(names, sign, status):
    assert list_statuses(make_claim_table(names, sign), names == CONTROLLED) == [status] * len(
        CLAIMS
    )


@pytest.mark.parametrize("seed_count", [1, MIN_SEEDS - 1])
def test_claims_are_unclear_with_few_seeds(seed_count):
    assert set(list_statuses(make_claim_table(STATED, 1, seed_count), False)) == {"unclear"}


def test_controlled_claims_ignore_the_stated_rungs():
    table = pd.concat([make_claim_table(STATED, 1), make_claim_table(CONTROLLED, -1)])
    assert list_statuses(table, False)[:6] == ["confirmed"] * 6
    assert list_statuses(table, True)[:6] == ["falsified"] * 6


def test_noise_is_seldom_confirmed():
    table, rng, statuses = make_claim_table(STATED, 0), np.random.default_rng(0), []
    for _ in range(30):
        table[["drift_deg", "effective_dim", "mpc_success"]] = rng.normal(size=(len(table), 3))
        statuses += list_statuses(table, False)
    assert statuses.count("confirmed") <= 0.05 * len(statuses)


def evaluate_curves(world, curves, seed_count=MIN_SEEDS):
    "Return the targets for success `curves[rung](round)`; other rungs stay at 0.5."
    log = pd.DataFrame(
        {"world": world, "rung": point.rung.name, "seed": seed, "round": number}
        | {"uploaded_bytes": 100}
        | {
            "mpc_success": curves.get(point.rung.name, lambda _: 0.5)(number)
            if number in point.evaluation_rounds
            else math.nan
        }
        for point in list_comparison_points(Config(), 12)
        for seed in range(seed_count)
        for number in range(1, point.config.rounds + 1)
    )
    return evaluate_targets(log)


def test_targets_are_met_by_a_fast_rung():
    curves = {"action-anchor": lambda n: 1 - 0.5 * (n < 2), "centralized": lambda _: 1}
    results = evaluate_curves("novel", curves)
    assert [result.status for result in results] == ["met"] * 6
    assert results[2].measured.value == pytest.approx(2 / 13)
    assert {result.status for result in evaluate_curves("novel", curves, 3)} == {"unclear"}


def test_baseline_is_charged_its_earliest_possible_round():
    curves = {"action-anchor": lambda n: 1 - 0.5 * (n < 2), "scaffold": lambda n: float(n >= 8)}
    result = evaluate_curves("novel", curves)[2]
    assert result.measured.value == pytest.approx(2 / 7)
    assert (result.reference, result.status) == ("scaffold", "missed")


def test_targets_are_missed_by_a_rung_without_effect():
    curves = {"centralized+anchor": lambda _: 1, "gram-merge": lambda _: 0.6}
    results = evaluate_curves("novel", curves)
    assert [result.status for result in results] == ["missed"] * 6
    assert [result.reference for result in results[-2:]] == ["centralized+anchor", "gram-merge"]


def test_gap_target_needs_a_gap():
    assert evaluate_curves("push", {"action-anchor": lambda _: 0.9})[0].status == "not_evaluable"
