from pathlib import Path

import pandas as pd
import pytest
from conftest import read_json

from mesa_lit.mesa.attribution.planted import PlantedDesign, make_planted_pair
from mesa_lit.mesa.bump.policy_files import save_policy
from mesa_lit.mesa.neuron_tables import read_mask


def test_command_writes_ranking_curve_masks_and_figure(cli):
    pair, planted, _ = make_planted_pair(PlantedDesign(32), seed=501)
    save_policy(pair.protected, "p.safetensors")
    save_policy(pair.collapsed, "c.safetensors")
    printed = cli(
        "rank-neurons --protected p.safetensors --collapsed c.safetensors "
        "--layer net.3 --top-k 4 --seeds 2 --test-seeds 3 --out out"
    )
    table = pd.read_csv("out/neuron-ranking.csv")
    assert list(table) == ["rank", "direction", "neuron_idx", "score"]
    assert table.direction.value_counts().to_dict() == {
        "protected_to_collapsed": 32,
        "collapsed_to_protected": 32,
    }
    assert read_mask("out/top-4-cp.csv", 32) == (planted["cp"], "cp")
    summary = read_json("out/faithfulness-summary.json")
    assert (summary["seeds"], summary["test_seeds"]) == ([10000, 10001], [10002, 10003, 10004])
    assert summary["pc"]["sufficiency"] == pytest.approx(1, abs=0.01)
    assert set(pd.read_csv("out/faithfulness-curve.csv").set) == {"top", "random"}
    assert Path("out/faithfulness.png").read_bytes().startswith(b"\x89PNG")
    assert "smallest k" in printed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--method integrated_gradients", "Did you mean 'integrated-gradients'"),
        ("--top-k 65", "from 1 to the layer's width, 64"),
        ("--component 0", "component must be"),
        ("--component two", "component must be"),
        ("--test-seeds 0", "test_seeds must be"),
        ("--num-components 3", "--num-components has no effect"),
    ],
)
def test_command_rejects_invalid_options_before_writing(refused, options, expected):
    assert expected in refused(f"rank-neurons --pair small {options} --out out")
    assert not Path("out").exists()
