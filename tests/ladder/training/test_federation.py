import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.ladder.config import TOY
from mesa_lit.ladder.data.silos import Probe, PseudoGradient, ResidencyError, Silo
from mesa_lit.ladder.data.worlds import make_scenario
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, DISTILLED, NAIVE, RUNGS, SHARED_SKETCH
from mesa_lit.ladder.training.coordinator import Coordinator, QuorumError
from mesa_lit.ladder.training.federation import (
    build_federation,
    build_initial_model,
    run_federated_simulation,
    train_federation,
)
from mesa_lit.ladder.training.local import PlainSilo
from mesa_lit.ladder.training.losses import ActionAnchor, SIGReg

CONFIG = replace(TOY, silos=3, rounds=2, horizon=4, outer_rate=1)
SCENARIO = make_scenario(CONFIG, 0)
START = build_initial_model(CONFIG, [SCENARIO], [0])


def penalize_distance(local, last_global):
    return 10 * (local.weights() - last_global.weights()).square().sum(1)


def train_coordinator(rung=ANCHORED, config=CONFIG, **changes):
    scenarios = [replace(SCENARIO, **changes)]
    silos = build_federation(START, scenarios, [0], config, rung)
    log, _ = train_federation(silos, scenarios)
    return silos.coordinators[0], pd.DataFrame(log)


def train_model(*arguments, **changes):
    coordinator, log = train_coordinator(*arguments, **changes)
    return coordinator.model, log


def is_same_function(first, second):
    # The attention keys' bias has no effect, so Adam turns its rounding noise into full steps; compare outputs.
    actions = torch.ones(1, len(SCENARIO.held_out), 2)
    return torch.allclose(
        *(each.predict(each.encode(SCENARIO.held_out), actions) for each in (first, second)),
        atol=1e-4,
    )


@settings(max_examples=5)
@given(st.permutations(SCENARIO.silos))
def test_silo_order_does_not_matter(silos):
    assert torch.equal(
        train_model(DISTILLED, silos=silos)[0].weights(), train_model(DISTILLED)[0].weights()
    )


@pytest.mark.parametrize(
    ("rung", "count", "stop_gradient"),
    [
        (replace(ANCHORED, transforms=()), 1, True),
        (replace(ANCHORED, transforms=()), 3, True),
        (replace(ANCHORED, transforms=()), 3, False),
        (replace(SHARED_SKETCH, penalty=penalize_distance), 3, True),
        (replace(NAIVE, trains="predictor"), 3, True),
        (replace(SHARED_SKETCH, losses=(SIGReg(), ActionAnchor())), 3, True),
    ],
)
def test_stack_equals_plain_training_and_averaging(rung, count, stop_gradient):
    config = replace(CONFIG, stop_gradient=stop_gradient)
    plain = [
        PlainSilo(START, silo, 0, config, rung, SCENARIO.probe.landmarks)
        for silo in SCENARIO.silos[:count]
    ]
    weights = START.weights()
    for round_number in (1, 2):
        weights = torch.stack([silo.train_round(weights, round_number) for silo in plain]).mean(0)
    assert is_same_function(
        train_model(rung, config, silos=SCENARIO.silos[:count])[0], START.with_weights(weights)
    )
    assert not is_same_function(START, START.with_weights(weights))


def test_result_is_independent_of_other_seeds():
    alone, among = (
        run_federated_simulation(CONFIG, ANCHORED, seeds).metrics.iloc[-1]
        for seeds in ([2], [0, 1, 2])
    )
    assert among.drift_deg == pytest.approx(alone.drift_deg, rel=1e-2)


def test_outer_step_is_nesterov_sgd():
    coordinator = Coordinator(
        START, SCENARIO.probe, replace(CONFIG, outer_rate=0.7, outer_momentum=0.9), NAIVE, 0, ["a"]
    )
    reference = START.weights()[0].clone()
    optimizer = torch.optim.SGD([reference], lr=0.7, momentum=0.9, nesterov=True)
    for step in (0.01, -0.03):
        reference.grad = torch.full_like(reference, step)
        coordinator.aggregate_updates([PseudoGradient("a", reference, reference - step)])
        optimizer.step()
    torch.testing.assert_close(coordinator.model.weights()[0], reference)


def test_distillation_moves_encoder_and_predictor_toward_the_silos():
    config = replace(CONFIG, rounds=1, horizon=30, outer_rate=0.1)
    plain, distilled = (train_coordinator(rung, config)[0] for rung in (ANCHORED, DISTILLED))
    target = plain.silos.encode(SCENARIO.probe.observations).mean(0)
    errors = [
        (each.model.encode(SCENARIO.probe.observations) - target).square().mean()
        for each in (plain, distilled)
    ]
    assert errors[1] < errors[0] and not torch.equal(
        plain.model.predictor_out.weight, distilled.model.predictor_out.weight
    )


def test_reference_rungs_train_only_their_parts():
    frozen, _ = train_model(RUNGS["frozen-encoder"])
    torch.testing.assert_close(frozen.encode(SCENARIO.held_out), START.encode(SCENARIO.held_out))
    assert not is_same_function(frozen, START) and is_same_function(
        train_model(RUNGS["round-zero"])[0], START
    )
    assert (
        len(train_model(RUNGS["local-only"])[0]) == 3
        and train_model(RUNGS["centralized"])[1].drift_deg.isna().all()
    )
    assert not is_same_function(
        train_model(RUNGS["private-sketch"])[0], train_model(SHARED_SKETCH)[0]
    )


def test_nan_update_is_excluded_until_quorum_fails():
    good = SCENARIO.silos
    bad = [Silo(silo.name, silo.observations * math.nan, silo.actions, silo.ends) for silo in good]
    model, log = train_model(silos=[*good[:2], bad[2]])
    assert log.left_out.tolist() == ["silo-02"] * 2 and is_same_function(
        model, train_model(silos=good[:2])[0]
    )
    with pytest.raises(QuorumError, match="Round 1 failed: 1 of 3"):
        train_model(silos=[good[0], *bad[1:]])


def test_updates_are_weighted_by_sample_count():
    rng = np.random.default_rng(0)
    Path("silos").mkdir()
    for name, count in {"a": 2000, "b": 10, "c": 10}.items():
        np.savez(
            f"silos/{name}",
            obs=rng.normal(size=(count, 6, 2)),
            actions=rng.normal(size=(count, 5, 2)),
        )
    simulation = run_federated_simulation(
        load_silos("silos").config(rounds=1, horizon=3), NAIVE, [0]
    )
    assert simulation.losses.sample_count.tolist() == [9000, 45, 45]
    (coordinator,) = simulation.coordinators
    expected = torch.tensor([9000, 45, 45]) / 9090 @ coordinator.silos.weights()
    torch.testing.assert_close(coordinator.model.weights()[0], expected)


def test_modified_probe_is_refused():
    probe = Probe(SCENARIO.probe.observations.clone(), CONFIG.landmarks)
    probe.others[-1] += 1e-3
    with pytest.raises(InputError, match="probe has changed"):
        train_model(probe=probe)


def test_data_cannot_cross_the_boundary():
    silo, weights = SCENARIO.silos[0], START.weights()[0]
    private = [silo.observations, silo.actions, START.encode(silo.observations)]
    for payload in [
        *private,
        *(each.flatten().repeat(len(weights))[: len(weights)] for each in private),
        weights[:5],
        weights.numpy(),
    ]:
        with pytest.raises(ResidencyError):
            PseudoGradient("a", weights, payload)
    with pytest.raises(ResidencyError):
        Probe(silo.observations, 2)
    message = PseudoGradient("a", weights, torch.cat([weights, weights])[: len(weights)])
    assert message.delta.untyped_storage().nbytes() == 4 * len(weights)
    with pytest.raises(AttributeError):
        object.__setattr__(message, "extra", silo.observations)
    with pytest.raises(ResidencyError):
        Coordinator(START, SCENARIO.probe, CONFIG, NAIVE, 0, ["a"]).aggregate_updates([silo])


def test_penalty_reduces_drift_of_user_encoder(silo_folder):
    def encoder(shape, d):
        return nn.Sequential(nn.Linear(shape[0], 32), nn.LayerNorm(32), nn.GELU())

    config = load_silos(silo_folder).config(encoder=encoder, rounds=1, horizon=20, latent_dim=4)
    proximal = replace(SHARED_SKETCH, penalty=penalize_distance)
    free, held = (
        run_federated_simulation(config, rung, [0]).metrics.iloc[0]
        for rung in (SHARED_SKETCH, proximal)
    )
    assert held.drift_deg < free.drift_deg / 2 and math.isnan(held.mpc_success)


@pytest.mark.parametrize(
    "ends", [[20, 40], [19, 39], np.arange(40) % 20 == 19, 1.0 * (np.arange(40) == 19)]
)
def test_no_transition_crosses_an_episodes_end(silo_folder, ends):
    np.savez(silo_folder / "b", Obs=np.zeros((40, 3)), actions=np.zeros((40, 3)), episode_ends=ends)
    assert load_silos(silo_folder).silos[1].transitions.tolist() == [
        frame for frame in range(35) if frame != 19
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observations": np.full((40, 3), np.nan)}, "NaN"),
        ({"observations": np.zeros((40, 4))}, "those of a.npz"),
        ({"observations": np.array([{}] * 40)}, "plain arrays"),
        ({"actions": np.zeros((30, 3))}, "one action for each frame"),
        ({"episode_ends": [30, 10]}, "rising indices"),
    ],
)
def test_invalid_silo_file_is_named(silo_folder, change, cause):
    np.savez(
        silo_folder / "b",
        **{"observations": np.zeros((40, 3)), "actions": np.zeros((40, 3)), "episode_ends": [40]}
        | change,
    )
    with pytest.raises(InputError, match=f"b.npz: .*{cause}"):
        load_silos(silo_folder)
