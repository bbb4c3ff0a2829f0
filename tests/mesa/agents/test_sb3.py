"Agents in memory and from their files must act as the library's own `predict` does."

import base64
import json
import pickle
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.core.settings import resolve_parameters
from mesa_lit.mesa.agents.loading import build_held_out_pairs, build_pair, load_agent
from mesa_lit.mesa.engine.rollout import Rollout, run_rollout
from mesa_lit.mesa.gym import GymWorld
from mesa_lit.mesa.sb3 import from_sb3

VECTOR, IMAGE = spaces.Box(-3, 9, (3,)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict([("vector", VECTOR), ("image", IMAGE), ("index", spaces.Discrete(3))])
TORQUE, CHOICE = spaces.Box(-1, 4, (2,)), spaces.Discrete(5)
SMALL_BUFFER = {"buffer_size": 10}


class RandomEnv(gymnasium.Env):
    "Six seeded random observations. The return depends on every component of every action."

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        reward = self.step_count * float(np.ravel(action) @ np.arange(1, np.size(action) + 1))
        return self.observation_space.sample(), reward, False, self.step_count == 6, {}


def normalize(envs):
    keys = ["vector"] if isinstance(envs.observation_space, spaces.Dict) else None
    envs = VecNormalize(envs, norm_reward=False, clip_obs=1.5, norm_obs_keys=keys)
    for _ in range(8):
        envs.reset()
    envs.training = False
    return envs


def stack(envs):
    return VecFrameStack(envs, 3)


def evaluate_with_predict(model, seed):
    envs, state, total, done = model.get_env(), None, 0.0, False
    envs.seed(seed)
    observations = envs.reset()
    while not done:
        actions, state = model.predict(observations, state, deterministic=True)
        observations, (reward,), (done,), _ = envs.step(actions)
        total += reward
    return total


def randomize_weights(model):
    "Large enough weights that the action depends on the observation."
    for name, parameter in model.policy.named_parameters():
        if parameter.ndim > 1 and "log_std" not in name:
            nn.init.kaiming_normal_(parameter)
    return model


RAW_IMAGES = {"policy_kwargs": {"normalize_images": False}}
CASES = {
    "PPO": (PPO, VECTOR, CHOICE, [normalize], {}),
    "gSDE": (PPO, VECTOR, TORQUE, [], {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "A2C": (A2C, VECTOR, TORQUE, [], {"policy_kwargs": {"activation_fn": nn.GELU}}),
    "TRPO": (TRPO, spaces.MultiDiscrete([4, 5]), spaces.MultiDiscrete([3, 4]), [], {}),
    "binary": (PPO, spaces.Discrete(9), spaces.MultiBinary(4), [], {}),
    "SAC": (SAC, VECTOR, TORQUE, [normalize], SMALL_BUFFER),
    "SAC gSDE": (SAC, VECTOR, TORQUE, [normalize], SMALL_BUFFER | {"use_sde": True}),
    "TQC": (TQC, MIXED, TORQUE, [normalize], SMALL_BUFFER),
    "TD3": (TD3, VECTOR, TORQUE, [normalize], SMALL_BUFFER),
    "DQN": (DQN, VECTOR, CHOICE, [normalize], SMALL_BUFFER),
    "QR-DQN": (QRDQN, VECTOR, CHOICE, [normalize], SMALL_BUFFER),
    "LSTM": (RecurrentPPO, VECTOR, TORQUE, [], {"policy_kwargs": {"n_lstm_layers": 2}}),
    "LSTM Dict stack": (RecurrentPPO, spaces.Dict(vector=VECTOR, image=IMAGE), TORQUE, [stack], {}),
    "normalize, stack": (PPO, VECTOR, TORQUE, [normalize, stack], {}),
    "stack, normalize": (PPO, VECTOR, TORQUE, [stack, normalize], {}),
    "image": (PPO, IMAGE, TORQUE, [], {}),
    "image stack": (PPO, IMAGE, TORQUE, [stack], {}),
    "transpose, stack": (PPO, IMAGE, TORQUE, [VecTransposeImage, stack], {}),
    "transpose, normalize": (PPO, IMAGE, TORQUE, [VecTransposeImage, normalize], RAW_IMAGES),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_equal_those_of_predict(case):
    algorithm, observations, actions, wrappers, options = CASES[case]
    env_kwargs = {"observations": observations, "actions": actions}
    envs = make_vec_env(RandomEnv, env_kwargs=pickle.loads(pickle.dumps(env_kwargs)), seed=0)
    for wrapper in wrappers:
        envs = wrapper(envs)
    kind = (
        "MultiInput"
        if isinstance(observations, spaces.Dict)
        else "Cnn"
        if observations is IMAGE
        else "Mlp"
    )
    policy_name = kind + "Lstm" * (algorithm is RecurrentPPO) + "Policy"
    model = randomize_weights(algorithm(policy_name, envs, seed=0, **options))
    model.save("agent.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save("normalizer.pkl")
    world, seeds = GymWorld(RandomEnv, env_kwargs=env_kwargs), [1, 2, 3]
    agents = [
        from_sb3(model),
        load_agent(
            "agent.zip", world, normalizer and "normalizer.pkl", 3 if stack in wrappers else None
        ),
    ]
    expected = [evaluate_with_predict(model, seed) for seed in seeds]
    assert len(set(expected)) > 1, "the action must depend on the observation"
    for agent in agents:
        actual = run_rollout(Rollout(agent, world, seeds)).scores
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_conversion_leaves_the_model_unchanged_and_freezes_the_statistics():
    model = PPO("MlpPolicy", normalize(make_vec_env("Pendulum-v1", seed=0)))
    actor, observations = from_sb3(model), torch.randn(4, 3)
    expected = actor(observations)
    model.env.obs_rms.mean += 100
    assert torch.equal(actor(observations), expected)
    assert model.policy.training and all(p.requires_grad for p in model.policy.parameters())


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        (PPO, "Pendulum-v1", {"n_steps": 64, "n_epochs": 1}),
        (SAC, "Pendulum-v1", {"buffer_size": 100}),
        (SAC, "Hopper-v5", {"buffer_size": 100}),
    ],
)
@pytest.mark.parametrize("is_normalized", [False, True])
def test_missing_normalizer_is_detected(algorithm, env_id, options, is_normalized):
    envs = make_vec_env(env_id, seed=0)
    model = algorithm("MlpPolicy", VecNormalize(envs) if is_normalized else envs, seed=0, **options)
    model.learn(64).save("agent.zip")
    for load in (load_agent, lambda path, **options: from_sb3(algorithm.load(path), **options)):
        if is_normalized:
            with pytest.raises(InputError, match="trained with VecNormalize"):
                load("agent.zip")
        load("agent.zip", normalizer=False if is_normalized else None)


def test_unsupported_policies_are_rejected():
    class NegatedPolicy(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return -super()._predict(observation, deterministic)

    with pytest.raises(InputError, match="computes more than the standard actor"):
        from_sb3(randomize_weights(PPO(NegatedPolicy, "Pendulum-v1")))
    with pytest.raises(InputError, match="not supported"):
        from_sb3(MaskablePPO("MlpPolicy", "CartPole-v1"))


class CreateFile:
    "Unpickling this creates `executed` in the working directory."

    def __reduce__(self):
        return open, ("executed", "w")


def replace_member(path, name, content):
    with zipfile.ZipFile(path) as file:
        members = {member: file.read(member) for member in file.namelist()} | {name: content}
    with zipfile.ZipFile(path, "w") as file:
        for member, data in members.items():
            file.writestr(member, data)


def replace_entry(path, key, value):
    with zipfile.ZipFile(path) as file:
        data = json.loads(file.read("data"))
    data[key] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    replace_member(path, "data", json.dumps(data))


@pytest.fixture
def agents():
    "Parameters for two Pendulum archives in the working directory."
    for seed, name in enumerate(["good.zip", "bad.zip"]):
        randomize_weights(PPO("MlpPolicy", "Pendulum-v1", seed=seed)).save(name)
    return {"env": "Pendulum-v1", "protected": "good.zip", "collapsed": "bad.zip"}


def test_payload_runs_under_the_library_loader(agents):
    replace_entry("good.zip", "lr_schedule", CreateFile())
    load_agent("good.zip")
    assert not Path("executed").exists()
    PPO.load("good.zip")
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("policy_class", CreateFile()),
        ("policy_class", zipfile.ZipFile),
        ("observation_space", CreateFile()),
        ("policy_kwargs", CreateFile()),
        ("policy_kwargs", {"activation_fn": CreateFile()}),
        ("policy_kwargs", {"activation_fn": nn.Linear}),
        ("policy_kwargs", {"net_arch": [CreateFile()]}),
        ("policy_kwargs", {"net_arch": [10**6, 10**6]}),
    ],
)
def test_archive_entry_runs_nothing(agents, key, value):
    replace_entry("good.zip", key, value)
    with pytest.raises(InputError, match="good.zip: .*(never run|not run|more than any weight)"):
        load_agent("good.zip")
    assert not Path("executed").exists()


def test_weights_and_normalizer_run_nothing(agents):
    torch.save({"weight": CreateFile()}, "payload.pt")
    replace_member("good.zip", "policy.pth", Path("payload.pt").read_bytes())
    Path("payload.pkl").write_bytes(pickle.dumps(CreateFile()))
    for arguments in [
        {"path": "good.zip"},
        {"path": "bad.zip", "normalizer": "payload.pkl"},
        {"path": "payload.pt", "policy_factory": lambda: nn.Linear(3, 1)},
    ]:
        with pytest.raises(InputError, match="could run code|not run"):
            load_agent(**arguments)
    envs = normalize(make_vec_env("Pendulum-v1"))
    envs.extra = CreateFile()
    envs.save("normalizer.pkl")
    load_agent("bad.zip", normalizer="normalizer.pkl")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env": None}, "good.zip is a Stable-Baselines3 archive.*set env"),
        ({"env": "Acrobot-v1"}, r"good.zip: .*shape \(3,\), and the environment gives \(6,\)"),
        ({"env": "FrozenLake-v1"}, "good.zip: the agent observes Box"),
        ({"env": "Pendulum-v9"}, "cannot make"),
        ({"env": "Pendulum"}, "needs its version: Pendulum-v1"),
        ({"env": None, "protected": "good"}, "good.zip is a Stable-Baselines3 archive"),
        (
            {
                "wrappers": [
                    {"gymnasium.wrappers:RescaleAction": {"min_action": 0, "max_action": 1}}
                ]
            },
            "acts in",
        ),
        ({"wrappers": "gymnasium.wrappers:Flaten"}, "wrappers: cannot import"),
        ({"wrappers": "gymnasium.wrappers:TimeLimit"}, "max_episode_steps"),
        ({"score": "scores:absent"}, "score: cannot import"),
        ({"frame_stack": 2}, "set frame_stack to 1"),
        ({"protected": "absent.zip"}, "absent.zip: no such file"),
        ({"protected": "truncated.zip"}, "truncated.zip: .*the file is truncated"),
        ({"protected": "other.zip"}, "other.zip: it has no member 'data'"),
        ({"protected": "."}, "not the directory of one RL Zoo run"),
        ({"protected": "state.pt"}, "set policy_factory"),
        ({"protected": "bad.zip"}, "do not differ"),
        ({"collapsed_normalizer": "absent.pkl"}, "absent.pkl: no such file"),
        (
            {"collapsed_normalizer": "acrobot.pkl"},
            r"bad.zip: the normalizer's statistics have shape \(6,\)",
        ),
        ({"protected": None, "collapsed": None}, "With env, set protected and collapsed"),
    ],
)
def test_bad_parameters_name_their_cause(agents, changes, cause):
    Path("truncated.zip").write_bytes(Path("good.zip").read_bytes()[:-200])
    replace_member(zipfile.ZipFile("other.zip", "w").close() or "other.zip", "notes.txt", "")
    torch.save(nn.Linear(3, 1).state_dict(), "state.pt")
    normalize(make_vec_env("Acrobot-v1")).save("acrobot.pkl")
    with pytest.raises(InputError, match=cause):
        build_pair(resolve_parameters("v34", agents | changes))


def test_missing_extra_names_the_install_command(agents, monkeypatch):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    with pytest.raises(InputError, match=r"mesa-lit\[sb3\]"):
        build_pair(resolve_parameters("v34", agents))


def test_held_out_pairs_share_the_world_and_take_normalizers(agents):
    normalize(make_vec_env("Pendulum-v1")).save("stats.pkl")
    held_out = [["bad.zip", "good.zip", "stats.pkl", "none"]]
    parameters = resolve_parameters("v35", agents | {"held_out": held_out})
    reference = build_pair(parameters)
    (pair,) = build_held_out_pairs(parameters, reference)
    assert pair.world is reference.world and pair.basis_from is reference
    observations = torch.randn(4, 3)
    assert torch.equal(pair.collapsed(observations), reference.protected(observations))
    assert not torch.equal(pair.protected(observations), reference.collapsed(observations))


def test_custom_extractor_needs_a_factory():
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space, features_dim):
            super().__init__(space, features_dim)
            self.linear = nn.Linear(3, features_dim)

        def forward(self, observations):
            return self.linear(observations).sin()

    def make_model(env):
        kwargs = {
            "features_extractor_class": Extractor,
            "features_extractor_kwargs": {"features_dim": 5},
        }
        return PPO("MlpPolicy", env, policy_kwargs=kwargs)

    model, observations = randomize_weights(make_model("Pendulum-v1")), torch.randn(4, 3)
    model.save("agent.zip")
    with pytest.raises(InputError, match="custom class.*Extractor.*policy_factory"):
        load_agent("agent.zip")
    for factory in (Extractor, make_model):
        agent = load_agent("agent.zip", GymWorld("Pendulum-v1"), policy_factory=factory)
        assert torch.equal(agent(observations), from_sb3(model)(observations))


def test_state_dict_with_a_factory_and_a_score_from_the_working_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_agent.py").write_text(
        "from torch import nn\n"
        "def make(envs): return nn.Sequential(nn.Linear(envs.single_observation_space.shape[0], 8), "
        "nn.Tanh(), nn.Linear(8, envs.single_action_space.n))\n"
        "def count_left(ending): return (ending.trajectory.actions == 0).sum()\n"
    )
    modules = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in range(2)]
    modules[0][2].bias.data[0] = 100
    torch.save(modules[0].state_dict(), "a.cleanrl_model")
    torch.save({"model_state_dict": modules[1].state_dict(), "step": 3}, "b.zip")
    given = {"env": "CartPole-v1", "protected": "a.cleanrl_model", "collapsed": "b.zip"}
    given |= {"policy_factory": "user_agent:make", "score": "user_agent:count_left"}
    pair = build_pair(resolve_parameters("v34", given | {"env_kwargs": '{"max_episode_steps": 5}'}))
    assert torch.equal(pair.collapsed[0].weight, modules[1][0].weight)
    assert run_rollout(Rollout(pair.protected, pair.world, [0])).scores == 5
    with pytest.raises(InputError, match="weights do not fit.*size mismatch"):
        build_pair(resolve_parameters("v34", given | {"env": "Acrobot-v1"}))


def write_zoo_run(name, seed, **config):
    "A run in RL Zoo's layout, and its model."
    directory, wrapper = Path(name, "Pendulum-v1"), gymnasium.wrappers.TimeAwareObservation
    directory.mkdir(parents=True)
    envs = make_vec_env("Pendulum-v1", env_kwargs={"g": 4.0}, wrapper_class=wrapper, seed=seed)
    model = randomize_weights(PPO("MlpPolicy", stack(normalize(envs)), seed=seed))
    model.save(f"{name}/Pendulum-v1.zip")
    model.get_vec_normalize_env().save(directory / "vecnormalize.pkl")
    defaults = {"env_wrapper": "gymnasium.wrappers.TimeAwareObservation", "frame_stack": 3}
    defaults |= {"normalize": "{'norm_obs': True}", "policy_kwargs": {"activation_fn": nn.Tanh}}
    defaults |= {"env_kwargs": {"g": 4.0}, "callback": CreateFile()}
    (directory / "config.yml").write_text(yaml.dump(OrderedDict(defaults | config)))
    (directory / "args.yml").write_text(yaml.dump(OrderedDict(env="Pendulum-v1", env_kwargs=None)))
    return model


def test_rl_zoo_run_supplies_its_environment():
    model, _ = write_zoo_run("first", 0), write_zoo_run("second", 1)
    pair = build_pair(
        resolve_parameters("v34", {"protected": "first", "collapsed": "second/Pendulum-v1.zip"})
    )
    actual = run_rollout(Rollout(pair.protected, pair.world, [5])).scores
    np.testing.assert_allclose(actual, evaluate_with_predict(model, 5), rtol=1e-4)
    assert not Path("executed").exists()
    Path("first/Pendulum-v1/vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match="vecnormalize.pkl: no such file"):
        load_agent("first")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"env_wrapper": "payload.Wrapper"}, {"env_wrapper": "payload.Wrapper"}, "never run"),
        ({}, {"env_kwargs": {"g": 9.0}}, "differ in env_kwargs"),
        ({"vec_env_wrapper": "payload.Wrapper"}, {}, "vec_env_wrapper"),
    ],
)
def test_rl_zoo_settings_that_cannot_be_applied(first, second, cause):
    Path("payload.py").write_text("open('executed', 'w')")
    write_zoo_run("first", 0, **first)
    write_zoo_run("second", 1, **second)
    with pytest.raises(InputError, match=cause):
        build_pair(resolve_parameters("v34", {"protected": "first", "collapsed": "second"}))
    assert not Path("executed").exists()
