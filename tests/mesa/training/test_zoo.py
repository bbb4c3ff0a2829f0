"""The rule that fills the zoo, and the shipped policies."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from mesa_lit.core.errors import InputError
from mesa_lit.mesa import zoo
from mesa_lit.mesa.batteries import pca_patch
from mesa_lit.mesa.bump.evaluation import classify_role, evaluate_policy
from mesa_lit.mesa.pairs import slate
from mesa_lit.mesa.training import zoo_building
from mesa_lit.mesa.training.config import TIERS
from mesa_lit.mesa.training.jobs import CheckpointStore, TrainingResult
from mesa_lit.mesa.training.zoo_building import ZOO_ENTRIES, build_zoo_files, fill_zoo, is_stuck


def test_rule_moves_lambda_and_uses_no_run_twice(pair, monkeypatch):
    def make_result(run):
        # At λ = 0.95 a policy stays where it starts: a low score, but no goal.
        score, signal = {0.95: (0.0, 0.2)}.get(
            run.mixture, (0.0, 1.0) if (run.mixture or 0) < 0.95 else (5.0, 0.3)
        )
        curve = pd.DataFrame({"update": [305], "old_basin_pref": [score], "final_signal": [signal]})
        return TrainingResult(run, pair.collapsed if score else pair.protected, curve)

    monkeypatch.setattr(
        zoo_building, "train_stacks", lambda _, stacks, *__: [make_result(run) for (run,) in stacks]
    )
    attempts = fill_zoo(
        TIERS["medium"], ZOO_ENTRIES["medium"], CheckpointStore(Path("checkpoints"))
    )
    files = build_zoo_files(attempts, TIERS["medium"])
    table = files["attempts.csv"]
    rows = table.query("pair == 'cliff' and role == 'protected'")
    assert rows[["mixture", "noise_seed"]].to_numpy().tolist() == [
        [0.95, 0],
        [0.95, 1],
        [0.95, 2],
        [0.9, 1],
    ]
    assert rows.policy_id.iloc[-1] == "mixed_lambda_0_9_medium_v4"
    assert table.query("kept").policy_id.nunique() == len(ZOO_ENTRIES["medium"])
    for name in ("attempts", "reference"):
        assert set(files[f"{name}.csv"]) == set(zoo.read_zoo_table(name)) - {"successes"}


@pytest.mark.parametrize(
    ("scores", "role", "expected"),
    [
        ({180: 4, 200: 4}, "protected", True),
        ({180: 2, 200: 4}, "protected", False),
        ({180: 4, 195: 4}, "protected", False),
        ({30: 4}, "protected", False),
        ({30: 2.5}, "collapsed", True),
        ({30: 4, 95: 2.5}, "collapsed", True),
        ({25: 2.5}, "collapsed", False),
        ({30: 2.7}, "collapsed", False),
    ],
)
def test_early_stop(scores, role, expected):
    curve = [
        {"update": update, "old_basin_pref": score, "final_signal": 0.5}
        for update, score in scores.items()
    ]
    assert is_stuck(curve, role) == expected


@pytest.mark.parametrize("name", ["attempts", "small-attempts"])
def test_shipped_policies_match_their_table(name):
    kept = zoo.read_zoo_table(name).query("kept")
    assert kept.policy_id.nunique() == 6
    for row in kept.itertuples():
        metrics = evaluate_policy(zoo.load_zoo_policy(row.policy_id))
        assert classify_role(metrics) == row.role
        assert metrics["old_basin_pref"] == pytest.approx(row.old_basin_pref, abs=0.05)


def test_editing_loaded_policy_does_not_change_zoo():
    zoo.load_zoo_policy("mixed_lambda_0_3_small").net[0].weight.zero_()
    assert torch.any(zoo.load_zoo_policy("mixed_lambda_0_3_small").net[0].weight)


def test_gate_stops_changed_patch():
    cliff = zoo.zoo_pair()
    table, column = pca_patch(cliff, slate(16)).per_seed, "patch_success_collapsed_to_protected"
    assert (
        zoo.check_reference_gate(cliff, table.assign(**{column: table[column] + 0.04}))["status"]
        == "passed"
    )
    with pytest.raises(InputError, match="gate failed"):
        zoo.check_reference_gate(cliff, table.assign(**{column: table[column] + 0.06}))
    assert (
        zoo.check_reference_gate(zoo.zoo_pair(num_components=3), table)["status"] == "no_reference"
    )
