from pathlib import Path

import numpy as np
import pytest
import torch

from mesa_lit.core.errors import InputError
from mesa_lit.ladder.data import readers, swm
from mesa_lit.ladder.data.swm import SiloConditions, load_swm_world, make_environment
from mesa_lit.ladder.data.worlds import make_scenario, make_world_config
from mesa_lit.ladder.models.planner import evaluate_planner
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import RECOMMENDED
from mesa_lit.ladder.training.checkpoints import save_model
from mesa_lit.ladder.training.federation import run_federated_simulation
from mesa_lit.ladder.training.trained_model import load_model

TWO_ROOM = "swm/TwoRoom-v1"
SETTINGS = {"rounds": 1, "horizon": 3, "latent_dim": 4, "landmarks": 4, "warm_steps": 2}


def make_config(name=TWO_ROOM):
    return load_swm_world(name, episode_count=2).config(silos=2, episodes=2, **SETTINGS)


@pytest.fixture(autouse=True)
def reduce_held_out_episodes(monkeypatch):
    monkeypatch.setattr(swm, "HELD_OUT_EPISODES", 1)


@pytest.mark.parametrize("name", swm.ENVIRONMENTS)
def test_each_environment_trains_and_plans_from_data_collected_once(name, monkeypatch):
    expected = run_federated_simulation(make_config(name), RECOMMENDED, [0]).metrics
    assert expected.world[0] == name and expected.mpc_success[0] in (0, 0.5, 1)
    swm.load_walks.cache_clear()
    monkeypatch.setattr(swm, "_render_walks", None)
    assert run_federated_simulation(make_config(name), RECOMMENDED, [0]).metrics.equals(expected)


def test_severity_moves_each_silo_toward_its_own_value():
    environment = make_environment(TWO_ROOM)

    def read_speed(index, severity, episode=0):
        conditions = SiloConditions(TWO_ROOM, (("agent.speed", severity),), index, 16)
        conditions.reset(environment, episode)
        return environment.variation_space["agent"]["speed"].value.item()

    assert read_speed(0, 0) == read_speed(1, 0) == 5
    assert read_speed(0, 1) == read_speed(0, 1, episode=1) != read_speed(1, 1)
    assert read_speed(0, 0.5) == pytest.approx((5 + read_speed(0, 1)) / 2)


def test_success_is_the_environments_own():
    def move_toward_goal(episodes, rows, generator):
        offsets = [each.target_position - each.agent_position for each in episodes.environments]
        return torch.nn.functional.normalize(torch.stack(offsets))[rows]

    def stand_still(episodes, rows, generator):
        return torch.zeros(len(rows), 2)

    task = make_scenario(make_config(), 0).task
    assert evaluate_planner(move_toward_goal, task, 6, seed=0).reached.all()
    assert not evaluate_planner(stand_still, task, 6, seed=0).reached.any()


@pytest.mark.parametrize(
    ("world", "options", "cause"),
    [
        (TWO_ROOM, {"factors": {"lighting": 1}}, "agent.color, .*wall.thickness"),
        (TWO_ROOM, {"factors": {"agent.color": 2}}, r"must be in \[0, 1\]"),
        ("swm/Absent-v1", {}, "swm/TwoRoom-v1, swm/PushT-v1"),
        ("novel", {"trainable_blocks": 1}, "needs encoder"),
    ],
)
def test_bad_parameters(world, options, cause):
    with pytest.raises(InputError, match=cause):
        make_world_config(world, **options)


def test_missing_extra(monkeypatch):
    monkeypatch.setattr(readers, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"mesa-lit\[swm\]"):
        make_world_config(TWO_ROOM)


def test_its_data_sets_train_a_model_that_its_planner_accepts():
    library = readers.import_swm()
    world = library.World(TWO_ROOM, num_envs=2, image_shape=(16, 16), max_episode_steps=6)
    world.set_policy(library.policy.RandomPolicy(seed=0))
    Path("silos").mkdir()
    for seed, name in enumerate(["a", "b"]):
        world.collect(
            Path(f"silos/{name}.lance").resolve(), episodes=4, seed=10 * seed, progress=False
        )
    data = load_silos("silos")
    dataset = library.data.load_dataset(Path("silos/a.lance").resolve())
    episode = dataset.load_episode(0)
    silo, count = data.silos[0], len(episode["action"]) - 1
    np.testing.assert_allclose(
        255 * silo.observations[:count], episode["pixels"][:count], atol=1e-3
    )
    actions = data.normalization.denormalize_actions(silo.actions[:count])
    np.testing.assert_allclose(actions, episode["action"][:count], atol=1e-6)

    simulation = run_federated_simulation(data.config(**SETTINGS), RECOMMENDED, [0])
    save_model(simulation.coordinators[0], "model.safetensors")
    solver = library.solver.CEMSolver(
        load_model("model.safetensors"), num_samples=8, n_steps=2, topk=2
    )
    plan = library.PlanConfig(horizon=3, receding_horizon=1)
    world.set_policy(library.policy.WorldModelPolicy(solver, plan))
    starts = {"episodes_idx": [0, 1], "start_steps": [0, 0], "goal_offset": 3, "eval_budget": 3}
    assert len(world.evaluate(dataset=dataset, **starts)["episode_successes"]) == 2
