"""Checkpoints as user data and as a cache, and the `train` command."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import ROOT, read_json, snapshot

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.bump.policy_files import load_policy
from mesa_lit.mesa.training import checkpoints, jobs
from mesa_lit.mesa.training.checkpoints import (
    Checkpoint,
    compute_training_code_hash,
    save_checkpoint,
)
from mesa_lit.mesa.training.config import PPOConfig, RunSpec
from mesa_lit.mesa.training.jobs import CheckpointStore, resume_training, train_stacks

# mesa-lit 0.1 wrote the fixture: a checkpoint of this run at update 5, and its policy at update 10.
FIXTURE = ROOT / "tests" / "data" / "checkpoint-v1"
CONFIG = PPOConfig(
    width=8, depth=2, update_count=10, environment_count=8, step_count=32, minibatch_size=128
)
STACKS = [[RunSpec(0.5, noise_seed=1, init_seed=2)]]
DIRECTORY = Path("checkpoints")
TRAIN = "train --tier small --updates 1"


def assert_equals_fixture_policy(result):
    expected = load_policy(FIXTURE / "final-policy.safetensors")
    torch.testing.assert_close(result.policy.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


def test_version_1_checkpoint_resumes_on_request():
    shutil.copytree(FIXTURE / DIRECTORY, DIRECTORY)
    original = snapshot(DIRECTORY)
    (result,) = train_stacks(CONFIG, STACKS, CheckpointStore(DIRECTORY, resume_stale=True))
    assert_equals_fixture_policy(result)
    assert result.curve["update"].tolist() == [5, 10]
    assert result.code_hashes == ["unrecorded", compute_training_code_hash()]
    assert original.items() < snapshot(DIRECTORY).items()
    # The continued checkpoint is still partly the work of other code.
    assert CheckpointStore(DIRECTORY).load_latest(Checkpoint(CONFIG, STACKS[0])).update_count == 0


def test_stale_checkpoint_is_kept_reported_and_not_used(capsys):
    shutil.copytree(FIXTURE / DIRECTORY, DIRECTORY)
    original = snapshot(DIRECTORY)
    (result,) = train_stacks(CONFIG, STACKS, CheckpointStore(DIRECTORY))
    assert_equals_fixture_policy(result)
    assert result.code_hashes == [compute_training_code_hash()]
    assert original.items() < snapshot(DIRECTORY).items()
    assert "--resume-stale" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "is_covered"),
    [
        ("mesa/training/ppo", True),
        ("mesa/bump/world", True),
        ("core/tensors", True),
        ("mesa/zoo", False),
    ],
)
def test_code_hash_covers_training_dependencies(module, is_covered, monkeypatch):
    shutil.copytree(
        checkpoints.PACKAGE, "package", ignore=shutil.ignore_patterns("*.safetensors", "*.pyc")
    )
    expected = compute_training_code_hash()
    monkeypatch.setattr(checkpoints, "PACKAGE", Path("package"))
    with open(f"package/{module}.py", "a") as source:
        source.write("\nCHANGED = True\n")
    assert (compute_training_code_hash.__wrapped__() != expected) == is_covered


def test_damaged_checkpoint_is_refused():
    checkpoint = resume_training(Checkpoint(CONFIG, STACKS[0]))
    save_checkpoint(
        replace(checkpoint, state={"obs_mean": checkpoint.state["obs_mean"]}), DIRECTORY
    )
    with pytest.raises(InputError, match="no tensor parameter.0"):
        train_stacks(CONFIG, STACKS, CheckpointStore(DIRECTORY))
    path, other_runs = checkpoint.get_path(DIRECTORY), [RunSpec(0.6)]
    shutil.copy(path, Checkpoint(CONFIG, other_runs).get_path(DIRECTORY))
    with pytest.raises(InputError, match="other runs"):
        train_stacks(CONFIG, [other_runs], CheckpointStore(DIRECTORY))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        train_stacks(CONFIG, STACKS, CheckpointStore(DIRECTORY))


def test_snapshots_survive_interruption():
    store, options = CheckpointStore(DIRECTORY), {"snapshot_updates": (2, 7)}
    train_stacks(
        CONFIG, STACKS, store, should_stop=lambda checkpoint: checkpoint.update_count > 0, **options
    )
    (result,) = train_stacks(CONFIG, STACKS, store, **options)
    (shorter,) = train_stacks(replace(CONFIG, update_count=2), STACKS, store)
    assert sorted(result.snapshots) == [2, 7]
    torch.testing.assert_close(result.snapshots[2], shorter.policy.state_dict())


def test_command_reuses_checkpoints_and_separates_nearby_rewards(cli, monkeypatch):
    for reward in ("0.9", "0.90000001", "terminal"):
        cli(f"{TRAIN} --reward {reward}")
    expected = snapshot("policies")
    monkeypatch.setattr(jobs, "resume_training", None)
    cli(f"{TRAIN} --reward 0.9")
    assert snapshot("policies") == expected
    policies = [load_policy(path) for path in Path("policies").glob("*/policy.safetensors")]
    assert [policy.sizes for policy in policies] == [(6, 64, 64, 2)] * 3


def test_command_records_which_code_trained_policy(cli, monkeypatch):
    def get_recorded_code(options=""):
        cli(f"{TRAIN} --reward 0.5 {options}")
        return read_json("policies/lambda-0.5-init-0-noise-0-small-1/manifest.json")["code"]

    def set_code_hash(code_hash):
        for module in (checkpoints, jobs):
            monkeypatch.setattr(module, "compute_training_code_hash", lambda: code_hash)

    set_code_hash("before")
    assert get_recorded_code() == ["before"]
    set_code_hash("after")
    assert get_recorded_code("--resume-stale") == ["before"]
    assert get_recorded_code() == ["after"]


def test_policy_that_never_reaches_goal_is_not_protected(cli):
    assert cli(f"{TRAIN} --reward 0.5").splitlines()[1].split()[-1] == "neither"
    assert pd.read_csv(next(Path("policies").glob("*/curve.csv"))).old_basin_pref.iloc[-1] < 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("population --reward 1", "chooses its own"),
        ("--reward 1 --force --resume-stale", "not both"),
        ("--reward nan", "from 0 to 1"),
        ("--reward ''", "from 0 to 1"),
        ("", "Give --reward"),
    ],
)
def test_command_refuses_invalid_options(refused, arguments, expected):
    assert expected in refused(f"train {arguments}")
