import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.ladder.config import TOY
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, RUNGS
from mesa_lit.ladder.training import checkpoints
from mesa_lit.ladder.training.checkpoints import recompute_drift, save_model
from mesa_lit.ladder.training.federation import run_federated_simulation
from mesa_lit.ladder.training.local import SiloStack
from mesa_lit.ladder.training.trained_model import load_model

CONFIG = replace(TOY, silos=3, rounds=3, horizon=3, outer_momentum=0.5)
FIXTURES = Path(__file__).parents[2] / "data"


def run_with_checkpoints(config=CONFIG, rung=ANCHORED, **options):
    return run_federated_simulation(config, rung, [0, 1], checkpoint_directory="saved", **options)


@pytest.mark.parametrize(
    ("name", "participation"),
    [
        ("frame-anchor", 1),
        ("scaffold", 0.6),
        ("fedadam", 1),
        ("inverse-dynamics", 1),
        ("local-only", 1),
    ],
)
def test_interrupted_run_resumes_to_the_same_bits(name, participation, monkeypatch):
    config = replace(CONFIG, participation=participation)
    train_round = SiloStack.train_round
    rounds = []
    expected = run_federated_simulation(config, RUNGS[name], [0, 1])

    def train_until_interrupted(stack, weights, round_number, offsets=None):
        rounds.append((stack.seeds[0], round_number))
        if rounds[-1] == (1, 3) and rounds.count((1, 3)) == 1:
            raise KeyboardInterrupt
        return train_round(stack, weights, round_number, offsets)

    monkeypatch.setattr(SiloStack, "train_round", train_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_with_checkpoints(config, RUNGS[name])
    finished = len(rounds)
    resumed = run_with_checkpoints(config, RUNGS[name])
    assert set(rounds[finished:]) == {(1, 3)}
    for actual, reference in zip(resumed.coordinators, expected.coordinators, strict=True):
        assert torch.equal(actual.model.weights(), reference.model.weights())
    for table in ("metrics", "rounds", "losses"):
        frames = [
            getattr(each, table).sort_values("seed", kind="stable") for each in (resumed, expected)
        ]
        pd.testing.assert_frame_equal(*(frame.reset_index(drop=True) for frame in frames))


def test_checkpoint_of_another_run_is_kept_and_resumed_only_on_request():
    run_with_checkpoints(replace(CONFIG, rounds=2))
    before = (path := Path("saved/frame-anchor-seed-0.safetensors")).read_bytes()
    edited = replace(ANCHORED, transforms=())
    for arguments, cause in {
        (CONFIG, edited): "other code, data or rung settings",
        (replace(CONFIG, batch=2), ANCHORED): "it has batch = 4, and this run has 2",
        (replace(CONFIG, rounds=1), ANCHORED): "finished 2 rounds",
    }.items():
        with pytest.raises(InputError, match=cause):
            run_with_checkpoints(*arguments)
    assert path.read_bytes() == before
    log = run_with_checkpoints(CONFIG, edited, force_resume=True).rounds
    assert log.inherited.notna().tolist() == [True, True, False] * 2


def test_loaded_model_takes_the_recorded_units(silo_folder):
    with np.load(silo_folder / "a.npz") as arrays:
        observations, actions = arrays["observations"][:20], arrays["actions"][:20]
    data = load_silos(silo_folder)
    config = data.config(rounds=1, horizon=5, latent_dim=4)
    simulation = run_with_checkpoints(config, RUNGS["inverse-dynamics"])
    model = load_model("saved/inverse-dynamics-seed-1.safetensors")
    trained = simulation.coordinators[1].model
    latents = trained.encode(data.silos[0].observations[:20])
    expected = trained.predict(latents, data.silos[0].actions[None, :20])[0]
    assert isinstance(model, nn.Module) and not model.training
    assert torch.allclose(model.predict(model.encode(observations), actions), expected, atol=1e-5)
    with pytest.raises(InputError, match=r"shape \[3\]; got an array of shape \[20, 2\]"):
        model.encode(observations[:, :2])


def test_drift_without_public_data_needs_observations(silo_folder):
    data = load_silos(silo_folder)
    simulation = run_federated_simulation(
        data.config(rounds=1, horizon=5, latent_dim=4), ANCHORED, [0]
    )
    save_model(simulation.coordinators[0], "run.safetensors")
    with pytest.raises(InputError, match="probe is noise"):
        recompute_drift("run.safetensors")
    drift = recompute_drift("run.safetensors", observations=data.held_out)
    assert drift["drift_deg"] == pytest.approx(simulation.rounds.drift_deg[0])


def make_partly_frozen_encoder(shape, latent_dim):
    return nn.Sequential(nn.Flatten(), nn.Linear(96, 4).requires_grad_(False), nn.Linear(4, 8))


@pytest.mark.parametrize(("name", "encoder"), [("vit", None), ("own", make_partly_frozen_encoder)])
def test_version_1_files_open(name, encoder):
    expected = json.loads((FIXTURES / "federation-v1.json").read_text())[name]
    path = FIXTURES / f"federation-v1-{name}.safetensors"
    assert recompute_drift(path, encoder)["drift_deg"] == pytest.approx(expected["drift_deg"], 1e-3)
    latents = load_model(path, encoder).encode(torch.ones(1, 6, 4, 4))
    assert latents[0].tolist() == pytest.approx(expected["latents"], abs=1e-5)


def test_files_without_a_usable_model():
    (coordinator,) = run_federated_simulation(CONFIG, RUNGS["local-only"], [0]).coordinators
    save_model(coordinator, "local")
    Path("truncated").write_bytes(Path("local").read_bytes()[:-9])
    Path("hollow").write_bytes(checkpoints.serialize_tensors({}, checkpoints.RUN_FORMAT, 2, {}))
    causes = {"local": "no global model", "truncated": "truncated", "hollow": "does not fit"}
    for name, cause in (causes | {"absent": "no such file"}).items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            load_model(name)
