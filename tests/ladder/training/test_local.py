from dataclasses import replace

import pytest
import torch

from mesa_lit.core import torch_private
from mesa_lit.ladder.config import TOY
from mesa_lit.ladder.data.worlds import make_scenario
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, RECOMMENDED, RUNGS, SHARED_SKETCH
from mesa_lit.ladder.training import local
from mesa_lit.ladder.training.federation import (
    attach_loss_heads,
    build_initial_model,
    run_federated_simulation,
)
from mesa_lit.ladder.training.graph import StepGraph

CONFIG = replace(TOY, rounds=2, horizon=12)


def train_weights(rung, config=CONFIG):
    simulation = run_federated_simulation(config, rung, [0])
    return simulation.coordinators[0].model.weights(), simulation.losses.mean_loss.tolist()


@pytest.mark.parametrize("name", [name for name, rung in RUNGS.items() if rung.trains != "nothing"])
def test_replay_equals_the_plain_step_bit_for_bit(name, monkeypatch):
    assert local.is_step_replayable(CONFIG, RUNGS[name])
    weights, losses = train_weights(RUNGS[name])
    monkeypatch.setattr(local, "StepGraph", lambda step, device: step)
    expected_weights, expected_losses = train_weights(RUNGS[name])
    assert torch.equal(weights, expected_weights) and losses == expected_losses


def test_replay_of_state_vectors_and_its_fallback(silo_folder, monkeypatch):
    config = load_silos(silo_folder).config(rounds=1, horizon=12, stop_gradient=False)
    weights, _ = train_weights(ANCHORED, config)
    monkeypatch.setattr(torch_private, "_python_dispatch", None)
    assert torch.equal(train_weights(ANCHORED, config)[0], weights)


@pytest.mark.parametrize(("is_declared", "expected_calls"), [(False, 24), (True, 4)])
def test_user_term_is_replayed_only_if_declared(is_declared, expected_calls):
    calls = []

    def penalize_latents(step):
        calls.append(None)
        return step.latents.square().mean((1, 2))

    if is_declared:
        penalize_latents.is_replayable = True
    train_weights(replace(SHARED_SKETCH, losses=(penalize_latents,)))
    assert len(calls) == expected_calls


def test_data_dependent_step_is_not_replayed():
    total = torch.ones(())
    graph = StepGraph(lambda: total.add_(total.item()), torch.device("cpu"))
    for _ in range(5):
        graph()
    assert total == 32


@pytest.mark.parametrize("name", ["frame-anchor", "inverse-dynamics", "fedprox", "recommended"])
def test_step_stays_on_its_device_and_never_synchronizes(name, monkeypatch):
    def record_second_step(step, device):
        step()
        calls.extend(torch_private.record_operator_calls(step))
        return lambda: None

    # The meta device has no values, so reading one raises an error.
    rung, scenario, calls = RUNGS.get(name, RECOMMENDED), make_scenario(CONFIG, 0), []
    start = attach_loss_heads(build_initial_model(CONFIG, [scenario], [0], "meta"), rung, [0])
    stack = local.SiloStack(
        start, scenario.silos[:1], [0], CONFIG, rung, scenario.probe.landmarks[None]
    )
    monkeypatch.setattr(local, "StepGraph", record_second_step)
    stack.train_round(start.weights(), 1, torch.zeros_like(start.weights()))
    tensors = [value for _, args, _, result in calls for value in (*args, result)]
    devices = {
        value.device.type for value in tensors if isinstance(value, torch.Tensor) and value.ndim
    }
    assert len(calls) > 100 and devices == {"meta"}
