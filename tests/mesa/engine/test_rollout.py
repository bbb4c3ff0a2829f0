import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mesa_lit.mesa.batteries import pca_patch, zero_ablation
from mesa_lit.mesa.bump.world import BumpWorld
from mesa_lit.mesa.controls.planted import CueWorld, make_cue_pair
from mesa_lit.mesa.engine import rollout
from mesa_lit.mesa.engine.interventions import (
    Ablation,
    Compose,
    Interchange,
    Offset,
    SubspacePatch,
    TimeWindow,
    make_neuron_masks,
)
from mesa_lit.mesa.engine.rollout import Rollout, run_reference_episode, run_rollout, run_rollouts
from mesa_lit.mesa.pairs import Pair, slate
from mesa_lit.mesa.patching.scheduling import run_interventions


def run_reference_patch(pair, direction, seed, neurons=()):
    common = pair.world, seed, pair.layer, pair.basis
    _, coordinates = run_reference_episode(pair.get_donor(direction), *common)
    return run_reference_episode(pair.get_host(direction), *common, coordinates, neurons)[0]


@pytest.mark.parametrize("layer", ["net.0", "net.1", "net.3"])
@pytest.mark.parametrize("direction", ["pc", "cp"])
def test_engine_matches_reference_loop(pair, layer, direction):
    pair, sets, seeds = replace(pair, layer=layer), [[], [3, 9]], [10000, 10003]
    expected = [
        [run_reference_patch(pair, direction, seed, each) for seed in seeds] for each in sets
    ]
    intervention = Compose(SubspacePatch(pair.basis), Ablation(make_neuron_masks(sets, 32)))
    np.testing.assert_allclose(
        run_interventions(pair, seeds, {direction: intervention})[direction].patched,
        expected,
        atol=2e-3,
    )


class Residual(nn.Module):
    "A skip connection, a norm, an in-place activation and dropout."

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(6, 12), nn.LayerNorm(12), nn.ReLU(inplace=True)
        self.body = nn.Sequential(
            nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12, bias=False), nn.ReLU(), nn.Dropout(0.5)
        )
        self.out = nn.Linear(12, 2)

    def forward(self, observations):
        hidden = self.act(self.norm(self.first(observations)))
        return self.out(hidden + self.body(hidden))


@pytest.mark.parametrize("layer", ["norm", "act", "body.1", "body.2", "body.3", "body"])
def test_custom_module_matches_reference_loop(layer):
    pair = Pair(Residual(), Residual(), layer=layer, basis_seeds=slate(2))
    actual = run_interventions(pair, [7], {"pc": SubspacePatch(pair.basis)})["pc"].patched.item()
    assert actual == pytest.approx(run_reference_patch(pair, "pc", 7), abs=2e-3)


def test_row_is_independent_of_batch_and_job_size(pair, monkeypatch):
    expected = zero_ablation(pair, [10002], ablation="resample").table
    monkeypatch.setitem(rollout.ROWS_PER_JOB, "cpu", 50)
    monkeypatch.setattr("mesa_lit.mesa.patching.scheduling._MAX_BLOCK_FEATURES", 64)
    actual = zero_ablation(pair, [10005, 10001, 10007, 10002], ablation="resample").table.query(
        "seed == 10002"
    )
    np.testing.assert_allclose(
        actual.ablated_old_basin_pref, expected.ablated_old_basin_pref, atol=2e-3
    )


INTERVENTIONS = {
    "patch": lambda basis, masks: Compose(
        SubspacePatch(basis, masks), Ablation(masks.flip(1), torch.ones(32))
    ),
    "interchange": lambda basis, masks: TimeWindow(
        Interchange(masks), torch.tensor([0, 5, 50]), 120
    ),
    "offset": lambda basis, masks: Offset(0.1 * masks),
}


@settings(max_examples=8)
@given(st.sampled_from(list(INTERVENTIONS)), st.booleans(), st.integers(0, 1000))
def test_fixed_shape_loop_matches_shrinking_loop(pair, name, is_live, seed):
    masks = (torch.rand(3, 32, generator=torch.Generator().manual_seed(seed)) < 0.1).float()
    seeds = slate(4, seed)
    donor = pair.collapsed if is_live else pair.record_episodes(seeds)[1].activations
    job = pair.make_rollout(
        "cp", seeds, intervention=INTERVENTIONS[name](pair.basis, masks), donor=donor, record=True
    )
    torch.testing.assert_close(
        run_rollout(job, fixed_shape=True), run_rollout(job), atol=2e-3, rtol=0
    )


class RecurrentPolicy(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.memory, self.readout = kind(6, 8), nn.Linear(8, 2)

    def initial_state(self, row_count):
        state = torch.zeros(row_count, 8)
        return (state, state) if isinstance(self.memory, nn.LSTM | nn.LSTMCell) else state

    def forward(self, observations, state):
        if isinstance(self.memory, nn.RNNCellBase):
            state = self.memory(observations, state)
            return self.readout(state[0] if isinstance(state, tuple) else state), state
        is_tuple = isinstance(state, tuple)
        output, state = self.memory(
            observations[None], tuple(each[None] for each in state) if is_tuple else state[None]
        )
        return self.readout(output[0]), tuple(each[0] for each in state) if is_tuple else state[0]


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        (nn.GRU, "memory"),
        (nn.GRUCell, "memory"),
        (nn.LSTM, "memory"),
        (nn.LSTM, "memory:cell"),
        (nn.LSTMCell, "memory:cell"),
    ],
)
def test_recurrent_state_edit_is_carried_forward(kind, layer):
    policy, episodes = RecurrentPolicy(kind).requires_grad_(False), BumpWorld().start([5])
    state = policy.initial_state(1)
    for step in range(4):
        actions, state = policy(episodes.observe(), state)
        if step == 1:
            edited = state[layer.endswith("cell")] if isinstance(state, tuple) else state
            edited.zero_()
            actions = actions if layer.endswith("cell") else policy.readout(edited)
        episodes.step(actions)
    job = Rollout(
        policy,
        BumpWorld(),
        [3, 5],
        layer,
        TimeWindow(Ablation(torch.ones(1, 8)), 1, 2),
        record=True,
    )
    torch.testing.assert_close(run_rollout(job).observations[4, 1], episodes.observe()[0])
    assert Pair(policy, RecurrentPolicy(kind), basis_seeds=slate(2)).layer == "memory"


def test_function_is_an_intervention(pair):
    job = pair.make_rollout(
        "pc", slate(2), intervention=lambda activations, context: activations * 0
    )
    expected = run_rollout(replace(job, intervention=Ablation(torch.ones(1, 32))))
    torch.testing.assert_close(run_rollouts([job])[0].scores, expected.scores)


def test_score_offset_does_not_change_patch_success():
    class OffsetWorld(CueWorld):
        def start(self, seeds, device="cpu"):
            episodes = super().start(seeds, device)
            episodes.score = lambda: episodes.action.double() + 1e9
            return episodes

    cue_pair = replace(make_cue_pair(planted=True), num_components=1)
    expected, actual = (
        pca_patch(each, slate(4)).success("pc")
        for each in (cue_pair, replace(cue_pair, world=OffsetWorld()))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_failing_intervention_leaves_model_unchanged(pair):
    model, calls = copy.deepcopy(pair.collapsed).train().requires_grad_(), []

    def user_hook(module, inputs, output):
        calls.append(len(output))
        if len(calls) > 50:
            raise RuntimeError("half-way")

    model.net[1].register_forward_hook(user_hook)
    with pytest.raises(RuntimeError, match="half-way"):
        pca_patch(Pair(pair.protected, model), slate(2))
    assert [hook for module in model.modules() for hook in module._forward_hooks.values()] == [
        user_hook
    ]
    assert model.training and all(each.requires_grad for each in model.parameters())
    assert "forward" not in vars(model.net)
