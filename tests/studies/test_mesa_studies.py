"The study notebooks, run for real at small sizes."

import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from conftest import BIN, ROOT, read_json, snapshot

from mesa_lit.mesa.bump.policy import fit_surrogate_policy, make_bump_policy
from mesa_lit.mesa.bump.policy_files import save_policy

V34, V35 = Path("results/mesa/phase6-v3-4"), Path("results/mesa/phase6-v3-5")


@pytest.fixture
def small_options(policy_files):
    return "-p protected {protected} -p collapsed {collapsed} -p top_k 6 -p resamples 50".format(
        **policy_files
    )


def run_papermill(study, parameters):
    command = [
        BIN / "papermill",
        ROOT / f"nbs/studies/{study}.ipynb",
        "executed.ipynb",
        *shlex.split(parameters),
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_v34_killed_then_resumed_then_changed(cli, small_options):
    assert run_papermill("v34", f"{small_options} -p seeds 4 -p top_k 5").returncode == 0
    assert read_json(V34 / "manifest.json")["parameters"]["seeds"] == 4
    for path in Path("results").rglob("*.csv"):
        table = pd.read_csv(path)
        assert "seed" not in table or table.seed.nunique() == 4
    (V34 / "user_file.txt").write_text("user_file")
    before, stages = snapshot("results"), Path("results/.mesa-lit/stages")
    previous = set(stages.iterdir())

    line = f"run v34 {small_options} -p seeds 3"
    process = psutil.Popen([BIN / "mesa-lit", *shlex.split(line)])
    while len(set(stages.glob("[!.]*")) - previous) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    for each in [*process.children(recursive=True), process]:
        each.send_signal(signal.SIGKILL)
    process.wait()
    assert snapshot("results") == before
    finished = {path: path.stat().st_mtime_ns for path in stages.glob("[!.]*")}

    cli(line)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert len(list(stages.glob("[!.]*"))) == 2 * len(previous)
    after = snapshot("results")
    assert (
        not [name for name in after if "top-5" in name]
        and (V34 / "user_file.txt").read_text() == "user_file"
    )
    note = (V34 / "PHASE6_V34_RESULTS.md").read_text()
    summary = read_json(V34 / "reports/summary.json")
    assert (
        "Your pair is protected.safetensors" in note
        and "No gate" in note
        and "| published" not in note
    )
    assert f"{summary['BB1']['pc_mask_dissociation']:.3f}" in note and list(summary) == [
        "BB1",
        "BB2",
        "BB3",
    ]
    outputs = [
        output
        for cell in read_json(V34 / "PHASE6_V34_RESULTS.ipynb")["cells"]
        for output in cell.get("outputs", [])
    ]
    assert all({"text/markdown", "image/png"} & output["data"].keys() for output in outputs)


@pytest.mark.parametrize(
    ("parameters", "cause"), [("-p seedz 4", "Did you mean 'seeds'"), ("-p out 007", "with -r")]
)
def test_papermill_rejects_invalid_parameter_before_work(parameters, cause):
    process = run_papermill("v34", parameters)
    assert process.returncode != 0 and cause in process.stderr
    assert os.listdir() == ["executed.ipynb"]


def test_study_error_is_one_line(refused):
    assert "absent.json: no such file" in refused(
        "run v34 -p protected absent.json -p collapsed absent.json"
    )
    assert not os.listdir()


def test_v35_gate_on_user_pairs(cli, small_options, policy_files, pair):
    save_policy(pair.protected, "<b>p.safetensors")
    held_out = json.dumps([["<b>p.safetensors", policy_files["collapsed"]]])
    cli(f"run v35 {small_options} -p seeds 3 -p held_out '{held_out}'")
    assert read_json(V35 / "reports/gate.json")["status"] == "passed"
    assert pd.read_csv(V35 / "axis-r-generalization/jaccard-matrix.csv").pair.tolist() == [
        "H1",
        "H1",
    ]
    assert "&#60;b&#62;p.safetensors" in (V35 / "PHASE6_V35_RESULTS.md").read_text()

    constant = fit_surrogate_policy(
        "collapsed", steps=1
    )  # its readout ignores every neuron, so none has a cost
    constant.net[-1].weight.zero_()
    save_policy(constant, "constant.safetensors")
    cli(
        f"run v35 {small_options} -p seeds 3 -p held_out '{json.dumps([[policy_files['protected'], 'constant.safetensors']])}'"
    )
    statuses = [each["status"] for each in read_json(V35 / "reports/summary.json").values()]
    assert statuses == ["not_evaluable"] * 4
    assert (
        not (V35 / "axis-r-generalization").exists() and (V35 / "axis-p-cliffmask-on-h1").exists()
    )


def test_controls_on_user_pair(cli, small_options):
    cli(
        f"run controls {small_options} -p seeds 4 -p slate_sizes 2,4 -p random_sets 20 -p random_subspaces 20"
    )
    findings = pd.read_csv("results/mesa/controls/findings.csv")
    assert set(findings.check.str[0]) == set("123456")
    assert len(pd.read_csv("results/mesa/controls/random-sets.csv")) == 4 * 20


def test_default_v34_reproduces_committed_results(cli):
    cli("run v34")
    expected, actual = (read_json(root / V34 / "reports/summary.json") for root in (ROOT, Path()))
    assert actual == {name: pytest.approx(verdict, abs=0.02) for name, verdict in expected.items()}
    assert read_json(V34 / "reports/gate.json")["status"] == "passed"
    table = "results/mesa/phase6-v3-3-ablation/full/ablation-table.csv"
    column = "ablated_old_basin_pref"
    assert (pd.read_csv(table)[column] - pd.read_csv(ROOT / table)[column]).abs().median() < 1e-4


@pytest.mark.parametrize(
    "study", ["v34", "controls -p slate_sizes 2 -p random_sets 5 -p random_subspaces 5"]
)
def test_untrained_pair_note_opens_with_failed_precondition(cli, study):
    for name in ("p", "c"):
        save_policy(make_bump_policy(16, 2), f"{name}.safetensors")
    note = Path(
        cli(
            f"run {study} -p protected p.safetensors -p collapsed c.safetensors -p seeds 3 -p resamples 20"
        ).strip()
    )
    summary = read_json(note.parent / "reports/summary.json")
    verdicts = summary.get("findings") or summary.values()
    assert {each.get("status") or each["outcome"] for each in verdicts} == {"not_evaluable"}
    assert all("standardised mean difference is 0." in each["reason"] for each in verdicts)
    assert note.with_suffix(".md").read_text().split("\n\n")[2].startswith("**Not evaluable.**")
