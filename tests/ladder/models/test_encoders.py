import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
lazy import timm
lazy import transformers

from mesa_lit.core.errors import InputError
from mesa_lit.ladder.data.features import FeatureExtractor
from mesa_lit.ladder.models import pretrained
from mesa_lit.ladder.models.pretrained import load_pretrained_encoder
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, DISTILLED, SHARED_SKETCH
from mesa_lit.ladder.sweeps import Point, run_points, scale_sweep
from mesa_lit.ladder.training.checkpoints import recompute_drift, save_model
from mesa_lit.ladder.training.federation import run_federated_simulation
from mesa_lit.ladder.training.trained_model import load_model


def make_config(encoder, shape=(2,), **settings):
    rng = np.random.default_rng(0)
    Path("data").mkdir(exist_ok=True)
    for name in ("a", "b", "public"):
        observations = rng.integers(0, 256, (4, 6, *shape), dtype=np.uint8)
        np.savez(f"data/{name}", observations=observations, actions=rng.uniform(-1, 1, (4, 5, 2)))
    sizes = {
        "latent_dim": 4,
        "landmarks": 4,
        "rounds": 2,
        "horizon": 3,
        "batch": 4,
        "warm_steps": 2,
    }
    return load_silos("data").config(
        encoder=encoder, **sizes | {"distillation_steps": 2} | settings
    )


def train_model(config, rung=SHARED_SKETCH):
    return run_federated_simulation(config, rung, [0]).coordinators[0].model


class FourierEncoder(nn.Module):
    def __init__(self, shape, latent_dim):
        super().__init__()
        self.linear, self.phase = nn.Linear(8, 8), torch.randn(8)
        self.register_buffer("frequencies", torch.randn(shape[0], 8))

    def forward(self, observations):
        return self.linear((observations @ self.frequencies + self.phase).sin())


class SequenceEncoder(nn.Module):
    def __init__(self, shape, latent_dim):
        super().__init__()
        self.recurrent = nn.LSTM(1, 4, batch_first=True).requires_grad_(False)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, observations):
        return self.attention(self.recurrent(observations.mul_(2)[..., None])[0])


def test_frozen_parameters_and_the_users_module_are_unchanged():
    module = nn.Sequential(nn.Linear(2, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 8))
    before = copy.deepcopy(module.state_dict())
    config = make_config(lambda shape, d: module, outer_momentum=0.5)
    simulation = run_federated_simulation(config, DISTILLED, [0, 1])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and module[2].weight.requires_grad
    trained = simulation.coordinators[1].model.trunk.module
    assert torch.equal(trained[0].weight, before["0.weight"])
    assert not torch.allclose(trained[2].weight[0], before["2.weight"])


@pytest.mark.parametrize("encoder", [FourierEncoder, SequenceEncoder])
def test_seed_is_independent_and_its_saved_run_recomputes(encoder):
    config = make_config(encoder)
    alone, among = (run_federated_simulation(config, ANCHORED, seeds) for seeds in ([1], [0, 1]))
    assert torch.equal(alone.coordinators[0].model.weights(), among.coordinators[1].model.weights())
    save_model(alone.coordinators[0], "run.safetensors")
    expected = alone.rounds.drift_deg.iloc[-1]
    assert recompute_drift("run.safetensors", encoder)["drift_deg"] == pytest.approx(expected)


def test_encoders_defined_on_one_line_are_different_runs():
    encoders = [lambda shape, d: nn.Linear(2, 8), lambda shape, d: nn.Linear(2, 32)]
    config = make_config(None)
    points = [Point(replace(config, encoder=encoder), SHARED_SKETCH) for encoder in encoders]
    expected = [run_points([point], [0]).metrics.latent_std[0] for point in points]
    assert run_points(points, [0]).metrics.latent_std.tolist() == expected
    assert expected[0] != expected[1]


def test_changed_variable_that_the_encoder_reads_takes_effect():
    config = make_config(lambda shape, d: nn.Linear(2, width))
    for width in (8, 32):
        assert train_model(config).trunk.feature_count == width


def test_another_encoder_of_the_same_size_is_refused():
    def make_encoder(activation):
        return lambda shape, d: nn.Sequential(nn.Linear(2, 8), activation)

    simulation = run_federated_simulation(make_config(make_encoder(nn.Tanh())), ANCHORED, [0])
    save_model(simulation.coordinators[0], "run.safetensors")
    with pytest.raises(InputError, match="does not give the saved latents"):
        load_model("run.safetensors", make_encoder(nn.ReLU()))
    with pytest.raises(InputError, match="pass it as `encoder`"):
        load_model("run.safetensors")


def test_batch_norm_statistics_come_from_the_public_probe_or_from_pretraining():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 8), nn.BatchNorm1d(8))
    module[2].running_var.fill_(3)
    config = make_config(lambda shape, d: module)
    trained = train_model(config).trunk.module
    probe = config.world.scenario(config, 0).probe.observations
    torch.testing.assert_close(trained[0].running_var, probe.var(0))
    assert (trained[2].running_var == 3).all() and (trained[2].weight != 1).all()


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Linear(5, 3), r"forward\(\) failed on observations of shape \[3, 2\]"),
        (nn.LSTM(2, 3), "must return one tensor"),
        (nn.Softmax(0), "change between batches"),
        ("resnet", "must return a torch.nn.Module"),
    ],
)
def test_unusable_encoders(module, cause):
    with pytest.raises(InputError, match=cause):
        train_model(make_config(lambda shape, d: module))


@pytest.fixture(scope="module", params=["transformers", "timm"])
def model_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "timm":
        timm.models.save_for_hf(
            timm.create_model("test_resnet"), directory, safe_serialization=True
        )
    else:
        sizes = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
        transformers.Dinov2Model(sizes).save_pretrained(directory)
    return directory


def test_frozen_backbone_sees_each_image_once(model_directory, monkeypatch):
    config = make_config(load_pretrained_encoder(model_directory, image_size=56), (8, 8, 3))
    expected = train_model(config).weights()
    monkeypatch.setattr(FeatureExtractor, "backbone", None)
    assert torch.equal(train_model(config).weights(), expected)
    assert scale_sweep(config, [4, 4], [0]).effective_dim.notna().all()
    with pytest.raises(TypeError):  # another image size is another cache entry
        train_model(replace(config, encoder=replace(config.encoder, image_size=70)))


@pytest.mark.parametrize("trainable_blocks", [0, 1])
def test_loaded_model_includes_the_backbone(model_directory, trainable_blocks):
    encoder = load_pretrained_encoder(model_directory, trainable_blocks, image_size=56)
    config = make_config(encoder, (8, 8, 3), rounds=1)
    (coordinator,) = run_federated_simulation(config, ANCHORED, [0]).coordinators
    save_model(coordinator, "run.safetensors")
    images = config.world.scenario(config, 0).probe.observations
    expected = coordinator.model.encode(coordinator.probe.observations)[0]
    torch.testing.assert_close(load_model("run.safetensors").encode(images), expected)


def test_fine_tuning_changes_only_the_last_block(model_directory):
    encoder = load_pretrained_encoder(model_directory, trainable_blocks=1, image_size=56)
    original = encoder((3, 8, 8))
    trained = train_model(
        make_config(encoder, (8, 8, 3), rounds=1)
    ).trunk.backbone.module.state_dict()
    changed = {
        name for name, value in original.state_dict().items() if (trained[name] != value).any()
    }
    assert changed and all(".layer.1." in name or ".layer4." in name for name in changed)
    assert not any("running" in name for name in changed)


def test_bad_backbones(model_directory, monkeypatch):
    Path("empty").mkdir()
    for name, cause in {
        "no_such_model": "timm has no pretrained model",
        "./absent/directory": "no such directory",
        "empty": "cannot load the model",
    }.items():
        with pytest.raises(InputError, match=cause):
            load_pretrained_encoder(name)
    with pytest.raises(InputError, match="takes images of 1 or 3 channels"):
        train_model(make_config(load_pretrained_encoder(model_directory)))
    monkeypatch.setattr(pretrained, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"mesa-lit\[pretrained\]"):
        load_pretrained_encoder(model_directory)
