"From Stable-Baselines3 files to tables and notes, through the command line."

import json
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from conftest import snapshot
from gymnasium.wrappers import DiscretizeAction, FlattenObservation
from minigrid.wrappers import ActionBonus, ImgObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

MINIGRID, STEP_LIMIT = "MiniGrid-Dynamic-Obstacles-Random-6x6-v0", {"max_episode_steps": 15}
# ActionBonus gives an untrained agent a return that depends on its actions.
GRID_WRAPPERS = [(ActionBonus, {}), (ImgObsWrapper, {}), (FlattenObservation, {})]
MATRIX = {
    "PPO classic": (PPO, "CartPole-v1", []),
    "PPO MuJoCo": (PPO, "Hopper-v5", []),
    "PPO MiniGrid": (PPO, MINIGRID, GRID_WRAPPERS),
    "SAC classic": (SAC, "Pendulum-v1", []),
    "SAC MuJoCo": (SAC, "Hopper-v5", []),
    "DQN classic": (DQN, "CartPole-v1", []),
    "DQN MuJoCo": (DQN, "Hopper-v5", [(DiscretizeAction, {"bins": 2})]),
    "DQN MiniGrid": (DQN, MINIGRID, GRID_WRAPPERS),
    "RecurrentPPO classic": (RecurrentPPO, "CartPole-v1", []),
    "RecurrentPPO MuJoCo": (RecurrentPPO, "Hopper-v5", []),
    "RecurrentPPO MiniGrid": (RecurrentPPO, MINIGRID, GRID_WRAPPERS),
}


def make_envs(env_id, wrappers, seed):
    env = gymnasium.make(env_id, **STEP_LIMIT)
    for wrapper, keywords in wrappers:
        env = wrapper(env, **keywords)
    envs = DummyVecEnv([lambda: env])
    envs.seed(seed)
    return envs


def save_agent(role, algorithm, env_id, wrappers, seed):
    "Save an agent with random weights as `role`.zip, and return the options that name its files."
    envs = VecNormalize(make_envs(env_id, wrappers, seed), norm_reward=False)
    for _ in range(8):
        envs.reset()
    envs.save(f"{role}.pkl")
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    model = algorithm(
        policy, envs, seed=seed, **{"buffer_size": 10} if algorithm in (SAC, DQN) else {}
    )
    for parameter in model.policy.parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter)
    model.save(role)
    return f"--{role} {role}.zip --{role}-normalizer {role}.pkl"


def make_evaluation_envs(role, env_id, wrappers, seed):
    envs = VecNormalize.load(f"{role}.pkl", make_envs(env_id, wrappers, seed))
    envs.training = False
    return envs


@pytest.mark.parametrize("case", MATRIX)
def test_unpatched_scores_equal_those_of_predict(cli, case):
    algorithm, env_id, wrappers = MATRIX[case]
    roles = ["protected", "collapsed"]
    files = [save_agent(role, *MATRIX[case], seed) for seed, role in enumerate(roles)]
    names = [
        {f"{wrapper.__module__}:{wrapper.__name__}": keywords} for wrapper, keywords in wrappers
    ]
    cli(
        f"axis-h-pca --env {env_id} --env-kwargs {shlex.quote(json.dumps(STEP_LIMIT))} "
        + f"--wrappers {shlex.quote(json.dumps(names))} " * bool(names)
        + f"{' '.join(files)} --seeds 4 --basis-seeds 2 --out out"
    )
    table, expected = pd.read_csv("out/axis-h-pca-patch.csv"), {}
    for role in roles:
        model = algorithm.load(role)
        expected[f"{role}_score"] = [
            evaluate_policy(
                model,
                make_evaluation_envs(role, env_id, wrappers, seed),
                1,
                deterministic=True,
                warn=False,
            )[0]
            for seed in table.seed
        ]
    expected = pd.DataFrame(expected)
    assert expected.stack().nunique() > 2, "the score must depend on the agent and the seed"
    np.testing.assert_allclose(table[expected.columns], expected, rtol=1e-3)


def test_note_has_its_figures_and_survives_a_refused_rerun(cli, refused):
    for seed, role in enumerate(["protected", "collapsed"]):
        save_agent(role, PPO, "Pendulum-v1", [], seed)
    command = (
        "run v34 -p protected protected.zip -p collapsed collapsed.zip -p seeds 3 -p basis_seeds 3 "
        """-p env_kwargs '{"max_episode_steps": 10}' -p resamples 100 --out out -p env """
    )
    note = Path(cli(command + "Pendulum-v1").strip())
    text, earlier = note.with_suffix(".md").read_text(), snapshot("out")
    for name in ("scores", "score-over-time", "frames"):
        assert f"](figures/{name}.png)" in text and (note.parent / f"figures/{name}.png").exists()
    assert "**Not evaluable.**" in text and "basin" not in text
    assert "the environment gives (6,)" in refused(command + "Acrobot-v1")
    assert snapshot("out") == earlier
