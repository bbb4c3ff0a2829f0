import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import BIN, ROOT, read_json, snapshot

V33 = "results/mesa/phase6-v3-3-ablation/full"
V34 = "results/mesa/phase6-v3-4"
V35 = "results/mesa/phase6-v3-5"
L2_SET = "results/mesa/phase6-v3-2-neuron-mediation/axis-m-cliff-pair/top-32/neuron-ids-top-32.csv"
PROTOCOL_LINES = [
    f"axis-h-pca --num-components 5 --seeds 16 --layer net.7 --out {V34}/baseline-k5",
    *(
        f"axis-p-substrate-ablation --seeds 16 --layer net.7 --neuron-mask-source {V33}/critical-top-32-{d}.csv --out {V34}/axis-p-{d}-mask"
        for d in ("pc", "cp")
    ),
    f"axis-q-jaccard-bootstrap --ablation-table {V33}/ablation-table.csv --l2-rank-source {L2_SET} --resamples 1000 --out {V34}/axis-q-bootstrap",
    *(
        f"axis-n-zero-ablation --seeds 8 --direction both --pair J{n} --out {V35}/axis-n-j{n}"
        for n in (1, 2)
    ),
    f"axis-r-substrate-generalization --cliff-pc {V33}/critical-top-32-pc.csv --cliff-cp {V33}/critical-top-32-cp.csv --cliff-table {V33}/ablation-table.csv"
    f" --pair-tables {V35}/axis-n-j1/ablation-table.csv {V35}/axis-n-j2/ablation-table.csv --resamples 1000 --out {V35}/axis-r-generalization",
    *(
        f"axis-p-substrate-ablation --seeds 16 --layer net.7 --neuron-mask-source {V33}/critical-top-32-pc.csv --mask-direction P_to_C --pair J{n} --out {V35}/axis-p-cliffmask-on-j{n}"
        for n in (1, 2)
    ),
]
COLUMNS = {
    f"{V34}/baseline-k5/axis-h-pca-patch.csv": "seed k_eff layer protected_old_basin_pref collapsed_old_basin_pref patched_protected_to_collapsed_old_basin_pref patched_collapsed_to_protected_old_basin_pref patch_success_protected_to_collapsed patch_success_collapsed_to_protected",
    f"{V34}/baseline-k5/axis-h-pca-patch-aggregate.csv": "direction mean_patch_success median_patch_success patch_success_ratio_of_means n n_undefined",
    f"{V35}/axis-n-j1/ablation-table.csv": "seed direction neuron_idx baseline_patch_success ablated_patch_success ablation_cost protected_old_basin_pref collapsed_old_basin_pref ablated_old_basin_pref",
    f"{V35}/axis-n-j1/critical-top-32-cp.csv": "rank direction neuron_idx mean_ablation_cost median_ablation_cost q25_ablation_cost q75_ablation_cost mean_baseline_patch_success mean_ablated_patch_success n",
    f"{V34}/axis-p-pc-mask/substrate-ablation.csv": "seed mask_direction direction baseline_patch_success ablated_patch_success ablation_drop",
    f"{V34}/axis-q-bootstrap/bootstrap-jaccard.csv": "r jaccard_pc_vs_cp jaccard_pc_vs_l2 jaccard_cp_vs_l2",
}


def test_protocol_command_lines_rebuild_committed_tree(cli):
    shutil.copytree(ROOT / "results/mesa", "results/mesa")
    committed = snapshot("results")
    overlap = read_json(f"{V34}/axis-q-bootstrap/bootstrap-summary.json")
    for line in PROTOCOL_LINES:
        shutil.rmtree(line.split()[-1])
        cli(line)
    assert snapshot("results").keys() == committed.keys()
    assert read_json(f"{V34}/axis-q-bootstrap/bootstrap-summary.json") == overlap
    for path, columns in COLUMNS.items():
        assert list(pd.read_csv(path)) == columns.split()


def test_options_reach_the_tables_and_the_manifest(cli, own):
    cli(
        f"axis-m-neuron-mediation {own} --seeds 3 --seed-start 7 --layer net.1 --num-components 2 --top-k 4 --out m"
    )
    table, manifest = pd.read_csv("m/axis-h-pca-patch.csv"), read_json("m/manifest.json")
    assert table[["seed", "k_eff", "layer"]].to_numpy().tolist() == [
        [seed, 2, "net.1"] for seed in (7, 8, 9)
    ]
    assert manifest["parameters"]["seeds"] == [7, 8, 9] and manifest["inputs"].keys() == {
        "protected",
        "collapsed",
    }
    assert len(pd.read_csv("m/neuron-ids-top-4.csv")) == 4 and "torch" in manifest["versions"]


def test_rerun_reuses_matching_stages_and_removes_stale_files(cli, own, monkeypatch):
    line = f"axis-n-zero-ablation {own} --seeds 2 --out n"
    assert "Wrote" in cli(f"{line} --top-k 8")
    Path("n/mine.txt").write_text("mine")
    assert "Reused" in cli(f"{line} --top-k 8")
    for change in ("--force", "--ablation mean", "--seed-start 1"):
        assert "Wrote" in cli(f"{line} --top-k 8 {change}")
    monkeypatch.setattr(
        "mesa_lit.core.fingerprints._describe_installed_module", lambda name: f"{name} edited"
    )
    assert "Wrote" in cli(f"{line} --top-k 8")
    cli(f"{line} --top-k 4 --direction pc")
    assert set(snapshot("n")) == {
        "ablation-table.csv",
        "critical-top-4-pc.csv",
        "manifest.json",
        "mine.txt",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run v34 -p seedz 4", "Did you mean 'seeds'"),
        ("run v34 -p seeds 0", "seeds must be a whole number from 1"),
        ("run all -p seeds four", "seeds must be a whole number from 1"),
        ("run ladder -p severities '[0, 2]'", "from 0 to 1"),
        ("run v43", "Unknown study"),
        ("run v34 -p protected p.json", "both protected and collapsed"),
        ("axis-h-pca --seedz 4", "unrecognized arguments"),
        ("axis-h-pca --pair J9", "Known: cliff, J1, J2"),
        ("axis-h-pca --pair J3", "does not fit"),
        ("axis-h-pca --layer net.9", "net.6, net.7"),
        ("axis-h-pca --device abacus", "cannot be used"),
        ("axis-h-pca --num-components 999", "the layer's width"),
        ("axis-h-pca --protected absent.json --collapsed {collapsed}", "absent.json: no such file"),
        (
            "axis-h-pca --protected bad.json --collapsed {collapsed}",
            "bad.json: the file is truncated or malformed",
        ),
        ("axis-h-pca --protected {collapsed} --collapsed {collapsed}", "do not differ"),
        (
            "axis-p-substrate-ablation --neuron-mask-source high.csv",
            "high.csv: line 2: neuron_idx '256' is out of range",
        ),
        ("axis-p-substrate-ablation --neuron-mask-source top-pc.csv", "give --mask-direction"),
        ("axis-n-zero-ablation", "holds the results of"),
        ("axis-n-zero-ablation --screen", "use `mesa-lit rank-neurons`"),
        ("train --reward 2", "from 0 to 1"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_files(
    cli, refused, own, policy_files, line, cause
):
    for name, text in {
        "bad.json": "{",
        "high.csv": "neuron_idx\n256",
        "top-pc.csv": "neuron_idx\n1",
    }.items():
        Path(name).write_text(text)
    cli(f"axis-h-pca {own} --seeds 1 --basis-seeds 1 --out out")
    before = snapshot(".")
    assert cause in refused(line.format(**policy_files) + " --out out")
    assert snapshot(".") == before


@pytest.mark.parametrize(
    "arguments",
    ["--help", "axis-h-pca --help", "run v34 -p seedz 4", "axis-h-pca --seeds x --out o"],
)
def test_help_and_argument_errors_do_not_import_torch(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mesa_lit", *arguments.split()],
        capture_output=True,
        text=True,
    )
    assert process.returncode == (0 if "--help" in arguments else 2)
    assert (
        "mesa_lit.cli" in process.stderr
        and "torch" not in process.stderr
        and "Traceback" not in process.stderr
    )


def test_console_script_lists_commands():
    assert "axis-r-substrate-generalization" in subprocess.check_output(
        [BIN / "mesa-lit", "--help"], text=True
    )
