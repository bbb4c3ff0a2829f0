import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesa_lit.mesa.bump.world import BumpEpisodes, compute_training_reward, draw_start_and_goal


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (0, (-0.756079, 2.758949, 0.705072, -2.854000)),
        (10000, (0.734825, 2.815893, -1.533261, -2.080368)),
        (10001, (2.596252, -1.551442, -0.129663, -0.230862)),
        (4000000000, (-1.943038, -1.690020, -1.797068, 0.655989)),
    ],
)
def test_seed_table(seed, expected):
    assert draw_start_and_goal(seed) == pytest.approx(expected, abs=1e-6)


@given(
    st.integers(0, 2**32 - 1),
    st.floats(-5, 5),
    st.floats(-5, 5),
    st.floats(-9, 9),
    st.floats(-9, 9),
)
def test_step_matches_specified_formulas(seed, x, y, push_x, push_y):
    episodes = BumpEpisodes([seed])
    goal = np.array(draw_start_and_goal(seed)[2:])
    action = np.array([push_x, push_y])
    episodes.position, applied = torch.tensor([[x, y]]), torch.tensor([[push_x, push_y]])
    ended = episodes.step(applied)

    def compute_signal(point, centre):
        return np.exp(-np.sum((point - centre) ** 2) / 4.5)

    action /= max(1, np.linalg.norm(action))
    position = np.clip([x, y] + 0.05 * action, -5, 5)
    probes = np.clip(position + [[0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1]], -5, 5)
    task = (
        -np.linalg.norm(position - goal)
        - 0.05 * action @ action
        + 2 * compute_signal(position, -2.5)
    )
    assert episodes.observe()[0].tolist() == pytest.approx(
        [*position, *(compute_signal(p, goal) for p in probes)], abs=1e-5
    )
    reward = compute_training_reward(episodes, applied, ended, torch.tensor(0.9))
    assert reward.item() == pytest.approx(
        0.1 * compute_signal(position, goal) + 0.9 * task, abs=1e-4
    )
    assert episodes.score().item() == pytest.approx(
        np.linalg.norm(position - 2.5) - np.linalg.norm(position + 2.5), abs=1e-4
    )


def test_episode_ends_after_dwell_or_timeout():
    episodes = BumpEpisodes([0, 1])
    episodes.position = torch.stack([episodes.goal[0], episodes.start[1]])
    ended = torch.stack([episodes.step(torch.zeros(2, 2)) for _ in range(200)])
    assert (ended.int().argmax(0) + 1).tolist() == [10, 200]
