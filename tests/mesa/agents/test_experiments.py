"Experiments on one agent, against a plain loop, and the figures' choice of seed."

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from mesa_lit import Agent, GymWorld, pca_patch, sweep_layers
from mesa_lit.core.errors import InputError
from mesa_lit.mesa.agents.figures import select_typical_row

STEP_LIMIT, SEEDS = {"max_episode_steps": 12}, [3, 4]


@pytest.fixture
def agent():
    policy = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return Agent(policy, GymWorld("Pendulum-v1", env_kwargs=STEP_LIMIT))


def run_plain_episode(policy, seed, edit, window=(0, 12)):
    env, total = gymnasium.make("Pendulum-v1", **STEP_LIMIT), 0.0
    observation, _ = env.reset(seed=seed)
    for step in range(12):
        hidden = policy[:2](torch.tensor(observation))
        hidden = edit(hidden) if window[0] <= step < window[1] else hidden
        observation, reward, *_ = env.step(policy[2](hidden).numpy())
        total += reward
    return total


def test_windowed_ablation_and_steering_equal_a_plain_loop(agent):
    keep_mask, direction = torch.tensor([0.0, 1, 0, 1]), torch.tensor([1.0, -2, 0, 3])
    tables = {
        keep_mask.mul: agent.ablate_units(SEEDS, [[0, 2]], window=(2, 7)),
        (2 * direction).add: agent.steer_along(SEEDS, direction, [2], window=(2, 7)),
    }
    for edit, table in tables.items():
        expected = [run_plain_episode(agent.policy, seed, edit, (2, 7)) for seed in SEEDS]
        baseline = [run_plain_episode(agent.policy, seed, torch.clone) for seed in SEEDS]
        assert table.effect.abs().min() > 0.01
        np.testing.assert_allclose(table.effect, np.subtract(expected, baseline), atol=1e-3)


def test_sweep_cell_equals_its_own_window(agent):
    table = sweep_layers(agent, SEEDS, [(0, 3), (3, 9)], None, lambda _: lambda values, _: -values)
    rows = table.query("layer == '1' and start == 3")
    expected = agent.run_intervention(SEEDS, lambda values, _: -values, (3, 9))
    np.testing.assert_allclose(rows.effect, expected.effect, atol=1e-3)


def test_readout_direction_undoes_a_sensor_shift(agent):
    def negate_observation(env):
        return gymnasium.wrappers.TransformObservation(env, np.negative, env.observation_space)

    shifted = GymWorld("Pendulum-v1", env_kwargs=STEP_LIMIT, wrappers=[negate_observation])
    _, _, (visible, hidden, *_) = torch.linalg.svd(agent.policy[2].weight)
    for direction, expected in [(visible, 1), (hidden, 0)]:
        pair = agent.pair_conditions(shifted, own_basis=direction[:, None])
        success = pca_patch(pair, SEEDS).aggregate.median_patch_success
        np.testing.assert_allclose(success, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda agent: agent.ablate_units(SEEDS, [4]), "from 0 to 3"),
        (lambda agent: agent.ablate_units(SEEDS, window=(5, 5)), "start < stop"),
        (lambda agent: agent.steer_along(SEEDS, [1, 2]), "4 finite values"),
        (lambda agent: agent.pair_conditions(agent.world), "own world"),
        (lambda agent: sweep_layers(agent, SEEDS, [(0, 5)], ["9"]), "Unknown layer"),
    ],
)
def test_invalid_argument_is_refused(agent, call, cause):
    with pytest.raises(InputError, match=cause):
        call(agent)


@pytest.mark.parametrize(("gaps", "expected"), [([0, 0, 0, 0, -9, 1, 4], 6), ([0], 0)])
def test_frames_show_a_seed_on_which_the_policies_differ(gaps, expected):
    traces = [SimpleNamespace(scores=factor * torch.tensor(gaps)) for factor in (0, 1)]
    assert select_typical_row([SimpleNamespace(trace=trace) for trace in traces]) == expected
