import sys
from dataclasses import replace
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.core.executor import Compute
from mesa_lit.mesa.batteries import zero_ablation
from mesa_lit.mesa.bump.policy import fit_surrogate_policy
from mesa_lit.mesa.bump.world import compute_basin_preference
from mesa_lit.mesa.engine.rollout import Rollout, run_rollout
from mesa_lit.mesa.gym import BUMP_ENV, GymWorld
from mesa_lit.mesa.pairs import Pair, slate


def run_plain_episode(env, seed, select_action):
    "The return of one episode; `select_action` takes the step and the observation."
    (observation, _), total, step = env.reset(seed=seed), 0.0, 0
    while True:
        observation, reward, terminated, truncated, _ = env.step(select_action(step, observation))
        total, step = total + reward, step + 1
        if terminated or truncated:
            return total, observation, terminated


def run_action_table(world, seeds, actions):
    "The scores of rows that take `actions[row, step]`. Ended rows are dropped at even steps only."
    episodes, rows = world.start(seeds), torch.arange(len(seeds))
    scores = np.full(len(seeds), np.nan)
    for step in range(actions.shape[1]):
        ended = episodes.step(torch.as_tensor(actions)[rows, step])
        scores[rows[ended].numpy()] = episodes.score()[ended].numpy()
        if ended.all():
            break
        if step % 2 == 0:
            episodes.keep((~ended).nonzero()[:, 0])
            rows = rows[~ended]
    episodes.close()
    return scores


def make_vector_world(make_env, mode=AutoresetMode.NEXT_STEP, **options):
    return GymWorld(lambda count: SyncVectorEnv([make_env] * count, autoreset_mode=mode), **options)


def test_bump_env_passes_check_env():
    check_env(gymnasium.make(BUMP_ENV).unwrapped)


def test_battery_through_the_adapter_equals_the_native_battery():
    policies = [fit_surrogate_policy(role, width=6) for role in ("protected", "collapsed")]
    native = Pair(*policies, num_components=2, basis_seeds=slate(2))
    world = GymWorld(
        BUMP_ENV,
        lambda ending: compute_basin_preference(torch.tensor(ending.observation[:2])).item(),
        "old_basin_pref",
    )
    expected, actual = (
        zero_ablation(pair, slate(2), top_k=2).table.select_dtypes("number")
        for pair in (native, replace(native, world=world, donor_mode="replay"))
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Hopper-v5"])
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 14), st.integers(0, 1)), min_size=1, max_size=7
    )
)
def test_shared_and_reused_instances_equal_a_plain_loop(env_id, rows):
    "Each row is (seed, the step at which it leaves a common sequence, the sequence that it takes)."
    env = gymnasium.make(env_id, max_episode_steps=14)
    env.action_space.seed(0)
    sequences = np.array([[env.action_space.sample() for _ in range(14)] for _ in range(3)])
    actions = np.array([[*sequences[2, :at], *sequences[branch, at:]] for _, at, branch in rows])
    expected = []
    for (seed, *_), row_actions in zip(rows, actions, strict=True):
        total, observation, _ = run_plain_episode(env, seed, lambda t, _, a=row_actions: a[t])
        expected.append(total + float(np.sum(observation)))
    world = GymWorld(
        env_id,
        lambda ending: ending.total_reward + float(np.sum(ending.observation)),
        env_kwargs={"max_episode_steps": 14},
    )
    np.testing.assert_array_equal(run_action_table(world, [r[0] for r in rows], actions), expected)


def test_rows_with_equal_actions_are_simulated_once():
    steps = []

    class CountingEnv(CartPoleEnv):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    actions = np.tile(np.arange(6) % 2, (50, 1))
    actions[25:, 4] = 1
    run_action_table(GymWorld(CountingEnv, env_kwargs={"max_episode_steps": 6}), [3] * 50, actions)
    assert len(steps) == 2 * 6


def test_state_that_survives_reset_does_not_reach_a_later_episode():
    class Curriculum(gymnasium.RewardWrapper):
        step_count = 0

        def reward(self, reward):
            self.step_count += 1
            return self.step_count

    world = GymWorld("CartPole-v1", env_kwargs={"max_episode_steps": 3}, wrappers=[Curriculum])
    for _ in range(2):
        assert run_action_table(world, [0, 1], np.zeros((2, 3), int)).tolist() == [6, 6]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_episode_is_scored_on_its_own_last_state(mode):
    def add_position(env):
        class PositionInfo(gymnasium.Wrapper):
            def step(self, action):
                observation, *rest, _ = super().step(action)
                return observation, *rest, {"position": observation[0]}

        return PositionInfo(env)

    def score(end):
        assert end.info["position"] == end.observation[0] == end.trajectory.observations[-1][0]
        assert end.trajectory.rewards.sum() == end.total_reward == len(end.trajectory.actions)
        return end.total_reward + 100 * end.terminated + end.observation[0]

    def make_env():
        return add_position(gymnasium.make("CartPole-v1", max_episode_steps=9))

    policy = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 2))
    options = {"env_kwargs": {"max_episode_steps": 9}, "wrappers": [add_position]}
    world = (
        make_vector_world(make_env, mode, score=score)
        if mode
        else GymWorld("CartPole-v1", score, **options)
    )
    seeds, expected = [*range(12), 3], []
    for seed in seeds:
        total, observation, terminated = run_plain_episode(
            make_env(), seed, lambda _, seen: policy(torch.tensor(seen)).argmax().item()
        )
        expected.append(total + 100 * terminated + observation[0])
    assert min(expected) < 50 < max(expected), "some episodes must be truncated and some terminated"
    np.testing.assert_allclose(
        run_rollout(Rollout(policy, world, seeds)).scores, expected, atol=1e-4
    )
    np.testing.assert_allclose(
        run_rollout(Rollout(policy, world, [5])).scores, expected[5], atol=1e-4
    )


class DelayAndModifyAction(gymnasium.Wrapper):
    "Stores each action for the next step, and halves it in place."

    def reset(self, **options):
        self.pending = np.zeros(1, np.float32)
        return super().reset(**options)

    def step(self, action):
        action *= 0.5
        applied, self.pending = self.pending, action
        return super().step(applied)


@pytest.mark.parametrize("is_vector", [False, True])
def test_environment_may_store_and_modify_its_action(is_vector):
    def make_env():
        return DelayAndModifyAction(gymnasium.make("Pendulum-v1", max_episode_steps=10))

    actions = np.random.default_rng(0).uniform(-2, 2, (2, 10, 1)).astype(np.float32)
    actions[1, :5] = actions[0, :5]
    expected = [run_plain_episode(make_env(), 0, lambda t, _, a=a: a[t].copy())[0] for a in actions]
    world = GymWorld(
        "Pendulum-v1", env_kwargs={"max_episode_steps": 10}, wrappers=[DelayAndModifyAction]
    )
    actual = run_action_table(make_vector_world(make_env) if is_vector else world, [0, 0], actions)
    np.testing.assert_allclose(actual, expected)


class EchoEnv(gymnasium.Env):
    "One step, whose reward is the sum of the action."

    observation_space = spaces.Dict(position=spaces.Box(0, 1, (2,)), mission=spaces.Text(5))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return {"position": np.ones(2, np.float32), "mission": "go"}, {}

    def step(self, action):
        assert action in self.action_space
        return self.reset()[0], np.sum(action), True, False, {}


@pytest.mark.parametrize(
    ("space", "output", "expected"),
    [
        (spaces.Discrete(3, start=3), [0.0, 1.0, 0.0], 4),
        (spaces.Discrete(3, start=3), 5, 5),
        (spaces.Discrete(3, start=3), 2, "action 2, which is not in Discrete"),
        (spaces.Discrete(3), 3, "not in Discrete"),
        (spaces.Discrete(3), 1.0, "3 logits"),
        (spaces.MultiDiscrete([2, 3], start=[10, 20]), [0.0, 1.0, 0.0, 0.0, 1.0], 33),
        (spaces.MultiDiscrete([2, 3]), [2, 2], "not in MultiDiscrete"),
        (spaces.MultiBinary(3), [-1.0, 2.0, 3.0], 2),
        (spaces.Box(-1, 1, (2, 1)), [5.0, 0.5], 1.5),
        (spaces.Box(-1, 1, (2,)), [0.0], "takes 2"),
        (spaces.Box(-1, 1, (1,)), [np.nan], "NaN"),
        (spaces.Tuple([spaces.Discrete(2)]), 0, "is not a Box"),
    ],
)
def test_action_conversion(space, output, expected):
    world = GymWorld(EchoEnv, env_kwargs={"action_space": space})
    assert list(world.start([0]).observe()) == ["position"]
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            run_action_table(world, [0], np.array([[output]]))
    else:
        assert run_action_table(world, [0], np.array([[output]])) == [expected]


def test_id_that_only_the_calling_process_registered_runs_in_workers(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Short-v0", replace(gymnasium.spec("Pendulum-v1"), max_episode_steps=5)
    )
    job = Rollout(nn.Linear(3, 1), GymWorld("Short-v0"), [0, 1])
    expected = run_rollout(job).scores
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for trace in Compute().map(run_rollout, [job, job], processes=True):
        torch.testing.assert_close(trace.scores, expected)


def test_module_in_the_working_directory_registers_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "local_envs.py").write_text(
        "import gymnasium\ngymnasium.register('Local-v0', 'gymnasium.envs.classic_control:PendulumEnv', "
        "max_episode_steps=2)"
    )
    stored = cloudpickle.dumps(GymWorld("local_envs:Local-v0", lambda ending: ending.steps))
    del gymnasium.registry["Local-v0"]
    assert run_action_table(cloudpickle.loads(stored), [0], np.zeros((1, 2, 1))) == [2]


class IgnoreSeed(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize(
    ("make_world", "cause"),
    [
        (partial(GymWorld, "CartPoll-v1"), "cannot make.*Did you mean"),
        (partial(GymWorld, "absent_package:Id-v0"), "cannot import 'absent_package'"),
        (partial(GymWorld, "CartPole-v1", env_kwargs={"gravty": 1}), "gravty"),
        (partial(GymWorld, "CartPole-v1", max_steps=3), "TimeLimit"),
        (partial(GymWorld, "CartPole-v1", score="reward"), "not a key of the last step's info"),
        (partial(GymWorld, "CartPole-v1", score=lambda end: end.observation), "one number"),
        (partial(GymWorld, "CartPole-v1", wrappers=[IgnoreSeed]), "not deterministic"),
        (partial(GymWorld, "Blackjack-v1"), "FlattenObservation"),
        (lambda: GymWorld(gymnasium.make("CartPole-v1")), "env must be an id"),
        (partial(GymWorld, lambda _: gymnasium.make("CartPole-v1")), "must return a vector"),
        (partial(GymWorld, lambda _: gymnasium.make_vec("CartPole-v1", 5, "sync")), "made 5"),
        (partial(make_vector_world, lambda env=CartPoleEnv(): env), "one instance several times"),  # noqa: B008
        (partial(GymWorld, partial(gymnasium.make_vec, "CartPole-v1")), "cannot seed each copy"),
    ],
)
def test_unusable_environment_is_rejected(make_world, cause):
    with pytest.raises(InputError, match=cause):
        run_action_table(make_world(), [0, 0], np.array([[0] * 30, [0] + [1] * 29]))
