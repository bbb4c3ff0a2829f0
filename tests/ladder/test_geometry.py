import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesa_lit.core.errors import InputError
from mesa_lit.core.executor import seed_global_rng
from mesa_lit.ladder.config import Config
from mesa_lit.ladder.data.conditions import make_silo_conditions
from mesa_lit.ladder.data.silos import make_generator
from mesa_lit.ladder.data.tasks import make_oracle_actor
from mesa_lit.ladder.data.worlds import make_scenario
from mesa_lit.ladder.gauge import (
    compute_effective_dimension,
    frame_drift,
    rotate_latent_frame,
    sample_drift_pairs,
)
from mesa_lit.ladder.models.objective import compute_sigreg, draw_sketch
from mesa_lit.ladder.models.planner import (
    evaluate_planner,
    make_planning_actor,
    make_random_actor,
)
from mesa_lit.ladder.models.world_model import WorldModel

seeds, dims = st.integers(0, 10**6), st.integers(2, 12)
SCENARIO = make_scenario(Config(embodiment=1), seed=0)


def normal(seed, *shape):
    return torch.randn(*shape, generator=make_generator(seed, shape))


def rotation(seed, d):
    skew = normal(seed, d, d).double()
    return torch.matrix_exp(skew - skew.T).float()


@given(seeds, dims)
def test_known_rotation_is_recovered(seed, d):
    points, turn = normal(seed, 50, d), rotation(seed, d)
    drift = frame_drift(points.numpy(), (points @ turn.T + 3).numpy())
    torch.testing.assert_close(drift.rotation.float(), turn, atol=1e-4, rtol=0)
    assert drift.residual < 1e-4


@given(st.floats(1, 179))
def test_unused_dimensions_inflate_only_the_published_angle(degrees):
    points, turn = normal(0, 200, 6) * torch.tensor([1, 1, 1e-3, 1e-3, 1e-3, 1e-3]), torch.eye(6)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn[:2, :2] = torch.tensor([[cos, -sin], [sin, cos]])
    drift = frame_drift(points, points @ turn.T)
    assert [drift.degrees, drift.trace_degrees] == pytest.approx([degrees, degrees], abs=0.2)
    turn[2:, 2:] *= -1
    drift = frame_drift(points, points @ turn.T)
    assert [drift.degrees, drift.trace_degrees] == pytest.approx([degrees, 180], abs=0.3)


@given(seeds, dims)
def test_reflection_shows_in_the_residual(seed, d):
    points = normal(seed, 200, d)
    drift = frame_drift(points, points * torch.tensor([-1] + [1] * (d - 1)))
    assert torch.linalg.det(drift.rotation) == pytest.approx(1) and drift.residual > 0.3


@pytest.mark.parametrize(
    "frame",
    [
        torch.ones(50, 8),
        1e-4 * normal(0, 50, 8),
        normal(0, 50, 2) @ normal(1, 2, 8),
        30 + normal(0, 50, 2) @ normal(1, 2, 8),
        normal(0, 50, 8).index_fill(0, torch.tensor(3), math.nan),
    ],
    ids=["constant", "shrunk", "rank 2", "rank 2 far from the origin", "NaN"],
)
def test_drift_without_a_frame_is_undefined(frame):
    for other in (frame, normal(2, 50, 8)):
        assert all(value.isnan().all() for value in frame_drift(frame, other))


def test_arrays_of_any_memory_layout_give_the_same_drift():
    points = normal(0, 100, 2).numpy()
    rotated = (points * [-1, 1])[:, ::-1]
    read_only = np.broadcast_to(rotated, rotated.shape)
    for other in (rotated, read_only, np.asfortranarray(rotated), rotated.astype(">f4")):
        assert frame_drift(points, other).degrees.item() == pytest.approx(90, abs=1e-3)


@given(seeds)
def test_folded_rotation_keeps_predictions_and_plans(seed):
    with seed_global_rng(seed):
        model = WorldModel((3, 16, 16), 2, Config(latent_dim=4)).requires_grad_(False)
    turn, actions = rotation(seed, 4)[None], normal(seed, 1, 256, 2)
    twin = rotate_latent_frame(model, turn)
    ours, theirs = (each.predict(each.encode(SCENARIO.held_out), actions) for each in (model, twin))
    torch.testing.assert_close(theirs, ours @ turn.mT, atol=1e-4, rtol=0)
    plans = [
        make_planning_actor(each, SCENARIO.probe.others)(
            SCENARIO.task.start(16, seed), torch.arange(16), make_generator(seed)
        )
        for each in (model, twin)
    ]
    # Rounding may swap two nearly tied candidates in the odd episode.
    assert ((plans[0] - plans[1]).abs().amax(1) < 1e-3).sum() >= 14


@given(seeds, dims)
def test_sigreg_is_small_only_on_a_gaussian(seed, d):
    points, sketch = normal(seed, 512, d), draw_sketch(d, make_generator(seed)).expand(3, -1, -1)
    gaussian, collapsed, shifted = compute_sigreg(
        torch.stack([points, 0 * points, points + 2]), sketch
    )
    assert gaussian < 0.02 and collapsed > 0.3 and shifted > 0.3


@given(seeds, st.floats(0.1, 100))
def test_effective_dimension_ignores_frame_and_scale(seed, scale):
    points = normal(seed, 100, 5) * torch.arange(1, 6)
    assert compute_effective_dimension(scale * points @ rotation(seed, 5))[
        0
    ].item() == pytest.approx(compute_effective_dimension(points)[0].item(), rel=1e-4)


@given(st.integers(0, 30) | st.just(100_000), st.integers(0, 200), seeds)
def test_sampled_pairs_are_distinct_and_repeatable(count, pair_count, seed):
    pairs = sample_drift_pairs(range(count), pair_count, seed)
    assert (
        len({frozenset(each) for each in pairs})
        == len(pairs)
        == min(pair_count, math.comb(count, 2))
    )
    assert all(
        0 <= first < second < count for first, second in pairs
    ) and pairs == sample_drift_pairs(range(count), pair_count, seed)


def test_planner_solves_the_world_with_the_true_dynamics():
    assert evaluate_planner(make_oracle_actor(), SCENARIO.task, 128, seed=1).reached.all()
    assert (
        evaluate_planner(make_random_actor(2), SCENARIO.task, 512, seed=1).reached.float().mean()
        < 0.2
    )


@pytest.mark.parametrize(
    ("factor", "fields"),
    [
        ("appearance", {"background", "contrast"}),
        ("region", {"center"}),
        ("embodiment", {"rotation"}),
    ],
)
def test_each_factor_varies_its_own_thing(factor, fields):
    conditions = make_silo_conditions(
        Config(appearance=0, region=0, embodiment=0).with_severity(factor, 1)
    )
    assert {
        name for name, values in conditions._asdict().items() if (values != values[0]).any()
    } == fields


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Config().with_severity("lighting", 0.5), "Known: appearance, region, embodiment"),
        (lambda: Config(world="toy").with_severity("region", 0.5), "Known: synthetic"),
        (lambda: Config().with_severity("region", 1.01), r"in \[0, 1\]"),
        (lambda: Config().with_severity("region", math.nan), r"in \[0, 1\]"),
        (lambda: Config(landmarks=15), "must be at least latent_dim"),
        (lambda: Config(heads=3), "must divide latent_dim"),
    ],
)
def test_invalid_config_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.parametrize("world", ["novel", "momentum", "push"])
def test_planning_episodes_stay_on_device(world):
    # The meta device has no values, so a host read or a stray CPU operand raises an error.
    episodes = make_scenario(Config(world=world), 0, "meta").task.start(4, seed=0)
    results = episodes.step(torch.zeros(4, 2)), episodes.observe(), episodes.goal
    assert {result.device.type for result in results} == {"meta"}
