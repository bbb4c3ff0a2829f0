"Policy files in the three formats."

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from conftest import ROOT

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.bump.policy import Policy
from mesa_lit.mesa.bump.policy_files import load_policy, save_policy


@pytest.fixture
def policy():
    policy = Policy([6, 4, 4, 2], "relu", action_scale=0.5).requires_grad_(False)
    policy.obs_mean, policy.obs_std = torch.randn(6), torch.rand(6) + 0.5
    return policy


def make_policy_document(policy):
    return {
        "format": "mesa-policy-json-v1",
        **{
            "obs_dim": 6,
            "act_dim": 2,
            "activation": "relu",
            "action_scale": 0.5,
            "hidden_size": 4,
            "depth": 2,
            "note": "é",
        },
        "layers": [
            {"weight": layer.weight.tolist(), "bias": layer.bias.tolist()}
            for layer in policy.linear_layers()
        ],
        "normalization": {"obs_mean": policy.obs_mean.tolist(), "obs_std": policy.obs_std.tolist()},
    }


def write_all_formats(policy):
    Path("p.json").write_text(json.dumps(make_policy_document(policy)))
    weights = {
        name: value for name, value in policy.state_dict().items() if name.startswith("net.")
    }
    config = {"activation": "relu", "action_scale": 0.5}
    torch.save(
        {
            "policy_config": config,
            "model_state_dict": weights,
            "obs_mean": policy.obs_mean.tolist(),
            "obs_std": policy.obs_std,
        },
        "p.pt",
    )
    save_policy(policy, "p.safetensors")
    return ["p.json", "p.pt", "p.safetensors"]


def test_all_formats_apply_normalization(policy):
    observations = torch.randn(5, 6)
    expected = 0.5 * policy.net((observations - policy.obs_mean) / policy.obs_std).tanh()
    Path("WINDOWS.JSON").write_text(
        json.dumps(make_policy_document(policy), indent=2, ensure_ascii=False),
        "utf-16",
        newline="\r\n",
    )
    for name in [*write_all_formats(policy), "WINDOWS.JSON"]:
        torch.testing.assert_close(load_policy(name)(observations), expected)


def test_nan_or_truncation_error_names_the_file(policy):
    policy.net[2].weight[0, 0] = torch.nan
    for name in write_all_formats(policy):
        with pytest.raises(InputError, match=f"{name}: net.2.weight holds a NaN"):
            load_policy(name)
        Path(name).write_bytes(Path(name).read_bytes()[:-40])
        with pytest.raises(InputError, match=f"{name}: .*truncated"):
            load_policy(name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 5}, "hidden_size says 5"),
        ({"activation": "swish"}, "Unknown activation"),
        ({"normalization": {"obs_mean": [0] * 5, "obs_std": [1] * 6}}, "obs_mean has shape"),
        ({"normalization": {"obs_mean": [0] * 6, "obs_std": [0] * 6}}, "obs_std must be positive"),
        ({"normalization": {}}, "'obs_mean' is missing"),
        (
            {"layers": [{"weight": [[10**400]], "bias": [0]}] * 2},
            "net.0.weight is not a rectangular array",
        ),
        (
            {"layers": [{"weight": [[1]], "bias": [0], "gain": [2]}] * 2},
            "net.0.gain.* would not be used",
        ),
        (
            {"normalization": {"obs_mean": [0] * 6, "obs_std": [1] * 6, "clip_obs": 5}},
            "clips the observations",
        ),
        ({"layers": 3}, "malformed"),
        ({"format": "other"}, "mesa-policy-json-v1"),
    ],
)
def test_malformed_policy_is_refused(policy, change, cause):
    Path("p.json").write_text(json.dumps(make_policy_document(policy) | change))
    with pytest.raises(InputError, match=cause):
        load_policy("p.json")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickle_is_never_executed():
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model_state_dict": DirectoryCreator()}, "p.pt")
    Path("p.pkl").write_bytes(pickle.dumps(DirectoryCreator()))
    for name in ("p.pt", "p.pkl"):
        with pytest.raises(InputError, match="could run code.*save_policy"):
            load_policy(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("config", "extra_state", "cause"),
    [
        ({"activation_fn": "relu", "action_scale": 0.5}, {}, "'activation' is missing"),
        ({"activation": "relu", "max_action": 0.5}, {}, "'action_scale' is missing"),
        (
            {"activation": "relu"},
            {"input_norm.weight": torch.ones(6)},
            "input_norm.weight would not be used",
        ),
        ({"activation": "relu"}, {"net.1.weight": torch.ones(4)}, "net.1.weight would not be used"),
    ],
)
def test_checkpoint_of_another_architecture_is_refused(policy, config, extra_state, cause):
    write_all_formats(policy)
    saved = torch.load("p.pt")
    saved["model_state_dict"] |= extra_state | {"log_std": torch.zeros(2)}
    torch.save(saved | {"policy_config": config}, "p.pt")
    with pytest.raises(InputError, match=f"p.pt: (the entry )?{cause}"):
        load_policy("p.pt")


def test_policy_of_format_version_1_gives_its_recorded_actions():
    actions = load_policy(ROOT / "tests/data/policy-v1.safetensors")(
        torch.linspace(-1, 1, 12).view(2, 6)
    )
    torch.testing.assert_close(
        actions, torch.tensor([[0.2119821, -0.0759769], [0.1802122, -0.1146167]])
    )
