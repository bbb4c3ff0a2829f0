"The ladder's study notebook, run at its smallest size."

import os
from pathlib import Path

import pandas as pd
import pytest
from conftest import read_json

SMALLEST = (
    "-p rounds 1 -p baseline_rounds 1 -p seeds 1 -p episodes 8 -p lambdas 0,1,9 "
    "-p severities '[0, 0.5]' -p silo_counts 2 -p horizons 2,4 -p dims 8 -p rates 0.003"
)
RELEASED_COLUMNS = "world rung seed drift_deg drift_trace_deg mpc_success effective_dim latent_std"


def test_study_writes_claims_and_comparison(cli):
    cli(f"run ladder {SMALLEST} -p worlds toy,push --out elsewhere")
    directory = Path("elsewhere/ladder")
    rungs = pd.read_csv(directory / "rungs.csv")
    assert list(rungs)[:8] == RELEASED_COLUMNS.split() and len(rungs) == 12
    summary = read_json(directory / "reports/summary.json")
    assert list(summary) == [f"L{number}" for number in range(1, 8)]
    assert summary["L1"]["toy"]["controlled"]["status"] == "unclear"
    assert summary["L2"]["toy"]["status"] == "not_evaluable"
    assert set(pd.read_csv(directory / "non_iid_severity_sweep.csv").severity) == {0, 0.5}
    assert pd.read_csv(directory / "comparison.csv").mpc_success.count() == 10
    assert set(pd.read_csv(directory / "targets.csv").status) == {"unclear"}
    manifest = read_json(directory / "manifest.json")
    assert manifest["drift_pairs"]["toy"]["0"] == [["silo-00", "silo-01"]]
    assert os.listdir() == ["elsewhere"]


def test_note_on_own_data_claims_neither_planning_nor_tuning(cli, silo_folder):
    (silo_folder / "a.npz").rename(silo_folder / "=a.npz")
    cli(f"run ladder {SMALLEST} -p data {silo_folder}")
    note = Path("results/ladder/LADDER_RESULTS.md").read_text()
    assert "planning is not measured" in note and "held-out frames" in note
    assert "No hyperparameter was tuned" in note and "development seeds" not in note
    rungs = pd.read_csv("results/ladder/rungs.csv")
    assert rungs.query("rung == 'frame-anchor'").drift_deg.notna().tolist() == [True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-p trainable_blocks 1", "trainable_blocks needs encoder"),
        ("""-p worlds toy -p factors '{"synthetic": 1}'""", "published settings"),
    ],
)
def test_option_that_cannot_apply_is_refused(refused, options, cause):
    assert cause in refused(f"run ladder {options}")
