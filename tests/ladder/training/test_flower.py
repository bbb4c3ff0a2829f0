import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import wait_until
from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.ladder.data.worlds import make_scenario
from mesa_lit.ladder.models.pretrained import load_pretrained_encoder
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import RECOMMENDED, RUNGS, SHARED_SKETCH
from mesa_lit.ladder.training import flower
from mesa_lit.ladder.training.checkpoints import load_run
from mesa_lit.ladder.training.federation import (
    build_federation,
    build_initial_model,
    run_federated_simulation,
)
from mesa_lit.ladder.training.loopback import (
    LoopbackDeployment,
    kill_process_tree,
    write_flower_app,
)

SETTINGS = {"rounds": 2, "horizon": 4, "latent_dim": 4, "landmarks": 8, "warm_steps": 3}


def write_data(shape=(2,), names=("a", "b")):
    "Write `all` for a simulation, and `coordinator` with the public part of it."
    rng = np.random.default_rng(0)
    for directory in ("all", "coordinator"):
        Path(directory).mkdir()
    for index, name in enumerate(["public", *names]):
        values = rng.uniform(0, 255, (4 + 3 * index, 6, *shape))
        observations = values.astype(np.uint8) if len(shape) == 3 else values
        np.savez(f"all/{name}", obs=observations, actions=rng.uniform(0, 5, (len(values), 5, 2)))
    shutil.copy("all/public.npz", "coordinator")
    return {"data": str(Path("coordinator").resolve()), "out": str(Path("out").resolve())}


def assert_same_model(actual, coordinator):
    # The attention keys' bias has no effect, so Adam turns its rounding errors into full steps.
    observations = coordinator.probe.others
    actions = torch.ones(1, len(observations), actual.action_size)
    outputs = [m.predict(m.encode(observations), actions) for m in (actual, coordinator.model)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_real_processes_match_the_simulation_and_survive_a_killed_silo():
    settings = SETTINGS | {"rounds": 3, "quorum": 1}
    app = write_flower_app(Path("app").resolve(), write_data() | settings)
    stem = f"out/{RECOMMENDED.name}-seed-0"
    with LoopbackDeployment("flower") as deployment:
        _, node = (deployment.start_node(data=Path(f"all/{name}.npz").resolve()) for name in "ab")
        run, log = deployment.start_run(app), Path(f"{stem}-rounds.csv")
        wait_until(lambda: log.exists() or run.poll() is not None, 600)
        assert run.poll() is None, deployment.read_log("run")
        kill_process_tree(node)
        first_round = load_run(f"{stem}.safetensors")
        deployment.start_node(data=Path("all/b.npz").resolve())
        run.wait(600)
    assert pd.read_csv(log).left_out.fillna("").tolist() == ["", "b", ""]
    assert pd.read_csv(f"{stem}-losses.csv").silo.tolist() == list("abaab")

    config = load_silos("all").config(**settings)
    simulation = run_federated_simulation(replace(config, rounds=1), RECOMMENDED, [0])
    assert_same_model(first_round.model, simulation.coordinators[0])

    scenarios = [make_scenario(config, 0)]
    start = build_initial_model(config, scenarios, [0])
    silos = build_federation(start, scenarios, [0], config, RECOMMENDED)
    (coordinator,) = silos.coordinators
    only_b = [replace(scenarios[0], silos=config.world.silos[1:])]
    for round_number in range(1, 4):
        broadcasts = [coordinator.make_broadcasts()]
        updates = list(silos(broadcasts)[0].updates)
        if round_number > 1:
            del updates[1]
        if round_number == 3:  # the restarted silo has a new optimizer
            restarted = build_federation(start, only_b, [0], config, RECOMMENDED)
            updates += restarted(broadcasts)[0].updates
        coordinator.aggregate_updates(updates)
    assert_same_model(load_run(f"{stem}.safetensors").model, coordinator)


class InProcessGrid:
    "The methods of a Flower `Grid` that the server app calls, with `app` run at once."

    def __init__(self, app, node_configs):
        self.app, self.replies, self.history = app, [], []
        self.nodes = {i: Context(0, i, c, RecordDict(), {}) for i, c in enumerate(node_configs)}

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        self.replies = [self.app(each, self.nodes[each.metadata.dst_node_id]) for each in messages]
        self.history += self.replies
        return [reply.metadata.reply_to_message_id for reply in self.replies]

    def pull_messages(self, message_ids):
        return self.replies


@pytest.fixture
def federate(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 0)

    def run(run_config, paths=("all/a.npz", "all/b.npz"), **parts):
        grid = InProcessGrid(flower.create_client_app(**parts), [{"data": path} for path in paths])
        flower.create_server_app(**parts)(grid, SimpleNamespace(run_config=SETTINGS | run_config))
        return grid

    return run


@pytest.mark.parametrize(
    "name", ["distillation", "private-sketch", "scaffold", "fedadam", "inverse-dynamics"]
)
def test_every_kind_of_rung_matches_the_simulation(name, federate):
    federate(write_data((8, 8, 3)) | {"rung": name, "seed": 3})
    simulation = run_federated_simulation(load_silos("all").config(**SETTINGS), RUNGS[name], [3])
    assert_same_model(load_run(f"out/{name}-seed-3.safetensors").model, *simulation.coordinators)
    losses = pd.read_csv(f"out/{name}-seed-3-losses.csv")
    pd.testing.assert_frame_equal(losses, simulation.losses, atol=1e-3)


def test_own_rung_and_encoder_with_batch_norm(federate):
    def encoder(shape, latent_dim):
        return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Tanh())

    rung = replace(SHARED_SKETCH, name="mine", rate=0.02)
    federate(write_data() | {"rung": "mine"}, rungs=[rung], encoder=encoder)
    config = load_silos("all").config(**SETTINGS, encoder=encoder)
    expected = run_federated_simulation(config, rung, [0]).coordinators[0]
    assert_same_model(load_run("out/mine-seed-0.safetensors", encoder).model, expected)


@pytest.mark.parametrize("trainable_blocks", [0, 1])
def test_pretrained_backbone(trainable_blocks, federate):
    sizes = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(sizes).save_pretrained("backbone")
    backbone = {"encoder": "backbone", "trainable_blocks": trainable_blocks}
    federate(write_data((8, 8, 3)) | backbone | {"rung": "shared-sketch", "batch": 4})
    encoder = load_pretrained_encoder("backbone", trainable_blocks)
    config = load_silos("all").config(**SETTINGS, encoder=encoder, batch=4)
    expected = run_federated_simulation(config, SHARED_SKETCH, [0]).coordinators[0]
    assert_same_model(load_run("out/shared-sketch-seed-0.safetensors").model, expected)


def test_silo_sends_only_its_layout_update_count_and_loss(federate):
    replies = [flower.unpack_content(reply.content) for reply in federate(write_data()).history]
    assert {(*values, *tensors) for values, tensors in replies} == {
        ("name", "observation_shape", "action_size", "has_byte_images"),
        ("sample_count", "mean_loss", "delta"),
    }


def test_second_run_resumes_the_checkpoint(federate):
    run_config = write_data()
    federate(run_config)
    assert len(federate(run_config | {"rounds": 3}).history) == 2 + 2  # one query and one round
    assert pd.read_csv(f"out/{RECOMMENDED.name}-seed-0-rounds.csv")["round"].tolist() == [1, 2, 3]


def test_agreed_units_replace_public_data(federate):
    run_config = write_data()
    Path("coordinator/public.npz").unlink()
    with pytest.raises(InputError, match="put action_low and action_high"):
        federate(run_config)
    units = {"observation_mean": 128, "observation_scale": 74, "action_low": 0, "action_high": 5}
    Path("coordinator/dataset.json").write_text(json.dumps(units))
    federate(run_config)
    assert pd.read_csv(f"out/{RECOMMENDED.name}-seed-0-rounds.csv").drift_deg.isna().all()


@pytest.mark.parametrize(
    ("change", "second_path", "cause"),
    [
        ({"rung": "centralized"}, "all/b.npz", "for simulation only"),
        ({"rung": "gram-merge"}, "all/b.npz", "for simulation only"),
        ({"rounds": "3"}, "all/b.npz", "rounds must be of type int"),
        ({"out": "relative"}, "all/b.npz", "out must be an absolute path"),
        ({"silos": 3, "timeout": 0.1}, "all/b.npz", "silos = 3, but 2 SuperNodes"),
        ({"data": "all"}, "all/b.npz", "may hold only public and dataset.json"),
        ({}, "all/a.npz", "same name"),
        ({}, "absent.npz", "1 of 2 silos could not read their data"),
        ({}, "wide.npz", r"Silo wide has .*\[3\].*a has .*\[2\]"),
    ],
)
def test_bad_input_is_refused_before_training(change, second_path, cause, federate):
    np.savez("wide", observations=np.zeros((4, 6, 3)), actions=np.zeros((4, 5, 2)))
    with pytest.raises(InputError, match=cause):
        federate(write_data() | change, ["all/a.npz", second_path])
    assert not Path("out").exists()


def test_missing_extra(monkeypatch):
    monkeypatch.setattr(flower, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"mesa-lit\[flower\]"):
        flower.create_server_app()
