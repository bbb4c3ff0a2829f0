"The built-in methods, their tuning, and the study's design."

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mesa_lit.core.errors import InputError
from mesa_lit.ladder import experiments, rungs, tuning
from mesa_lit.ladder.config import Config
from mesa_lit.ladder.rungs import RECOMMENDED, SHARED_SKETCH
from mesa_lit.ladder.sweeps import Point, run_ablation_ladder, run_points
from mesa_lit.ladder.training.federation import run_federated_simulation
from mesa_lit.ladder.training.losses import ActionAnchor, Proximal, SIGReg
from mesa_lit.ladder.training.protocols import LocalStep
from mesa_lit.ladder.training.strategies import FedAdam, Scaffold

BRIEF = Config(rounds=2, horizon=3, warm_steps=0, latent_dim=4, episodes=2)


def train(rung, config=BRIEF):
    return run_federated_simulation(config, rung, [0], evaluation_rounds=())


def train_weights(rung, config=BRIEF):
    return train(rung, config).coordinators[0].model.weights()


def compute_anchor_loss(changes, actions):
    context = SimpleNamespace(action_scale=actions.std(1, correction=0, keepdim=True))
    return ActionAnchor()(LocalStep(context, None, 0 * changes, actions, changes, None))


def test_action_anchor_ignores_the_units_and_offset_of_actions():
    changes, actions = torch.randn(3, 32, 8), torch.randn(3, 32, 2)
    converted = actions * torch.tensor([1000, 0.01]) + torch.tensor([500, 0.03])
    expected = compute_anchor_loss(changes, actions)
    torch.testing.assert_close(compute_anchor_loss(changes, converted), expected, rtol=1e-3, atol=0)


def test_action_anchor_is_satisfied_by_opposite_moves_for_one_hot_actions():
    actions = torch.eye(2).repeat(16, 1)[None]
    changes = ActionAnchor().gain * (2 * actions - 1)
    assert compute_anchor_loss(changes, actions) < 1e-9 < compute_anchor_loss(-changes, actions)


def test_action_anchor_accepts_more_action_components_than_dimensions():
    assert compute_anchor_loss(torch.randn(3, 32, 2), torch.randn(3, 32, 7)).shape == (3,)


def test_recommended_rung_uploads_only_its_weights():
    simulation = train(RECOMMENDED)
    weight_bytes = simulation.coordinators[0].model.weights().nbytes
    assert RECOMMENDED.keeps_boundary
    assert set(simulation.rounds.uploaded_bytes) == {BRIEF.silos * weight_bytes}
    assert train(rungs.GRAM_MERGE).rounds.uploaded_bytes.min() > BRIEF.silos * weight_bytes


@pytest.mark.parametrize("rung", rungs.BASELINES, ids=lambda rung: rung.name)
def test_baseline_changes_the_model(rung):
    control = train_weights(SHARED_SKETCH)
    assert not torch.equal(train_weights(rung)[:, : control.shape[1]], control)


@pytest.mark.parametrize("part", [{"losses": (SIGReg(), Proximal(0))}, {"correction": Scaffold(0)}])
def test_baseline_at_zero_strength_equals_its_control(part):
    torch.testing.assert_close(
        train_weights(replace(SHARED_SKETCH, **part)), train_weights(SHARED_SKETCH)
    )


def test_fedadam_equals_torch_adam():
    server, context = FedAdam(), SimpleNamespace(state={})
    weights, expected = torch.zeros(5), torch.zeros(5, requires_grad=True)
    reference = torch.optim.Adam([expected], server.rate, (server.beta1, server.beta2), server.tau)
    for gradient in torch.randn(4, 5):
        weights -= server(gradient, context)
        expected.grad = gradient
        reference.step()
    torch.testing.assert_close(weights, expected.detach())


def test_rung_name_does_not_select_its_rate():
    renamed = replace(SHARED_SKETCH, name="naive-fedavg")
    assert torch.equal(train_weights(renamed), train_weights(SHARED_SKETCH))
    assert tuning.get_tuned_rung(tuning.LADDER_SEARCH, renamed, "novel") == renamed


def test_participation_selects_a_fraction_of_the_silos():
    losses = train(SHARED_SKETCH, replace(BRIEF, rounds=4, participation=0.5)).losses
    assert set(losses.groupby("round").size()) == {2} and losses.silo.nunique() > 2


def test_dropout_is_logged_and_skips_rounds_without_a_quorum():
    config = replace(BRIEF, rounds=6, horizon=1, dropout=0.5, quorum=3)
    simulation = train(SHARED_SKETCH, config)
    arrived = simulation.losses.groupby("round").size().reindex(range(1, 7), fill_value=0)
    assert 0 < (arrived >= 3).sum() < 6
    assert simulation.rounds.drift_deg.notna().tolist() == (arrived >= 3).tolist()


@pytest.mark.parametrize("aggregator", [lambda w, _: w, lambda w, _: w[0] * torch.nan])
def test_invalid_aggregate_names_the_rung_and_part(aggregator):
    with pytest.raises(InputError, match="Rung mine: aggregator"):
        run_ablation_ladder(
            BRIEF, [0], [replace(SHARED_SKETCH, name="mine", aggregator=aggregator)]
        )


def test_points_of_one_run_keep_their_own_labels_and_seeds():
    points = [
        Point(BRIEF, replace(SHARED_SKETCH, name=name), {"tag": name}, seed_count=seed_count)
        for name, seed_count in [("a", 1), ("b", None)]
    ]
    metrics = run_points(points, [5, 2]).metrics
    assert metrics.rung.tolist() == metrics.tag.tolist() == ["a", "b", "b"]
    assert metrics.seed.tolist() == [5, 5, 2] and metrics.drift_deg.nunique() == 2


@pytest.mark.parametrize(
    "search", [tuning.LADDER_SEARCH, tuning.COMPARISON_SEARCH], ids=lambda s: s.name
)
def test_development_table_has_equally_many_trials_of_every_method(search):
    table = tuning.load_development_table().query("search == @search.name")
    expected = [
        (world, rung.name, setting, seed)
        for world in search.worlds
        for rung, trials in search.trials.items()
        for setting in trials
        for seed in tuning.DEVELOPMENT_SEEDS
    ]
    rows = table[["world", "rung", "setting", "seed"]].itertuples(index=False, name=None)
    assert sorted(rows) == sorted(expected)
    assert len({len(trials) for trials in search.trials.values()}) == 1


@pytest.mark.parametrize("world", ["toy", "familiar", "novel"])
def test_controlled_pair_differs_in_the_anchor_alone(world):
    _, (control, anchored) = experiments.get_rung_pairs(Config(world=world))
    assert replace(anchored, name=control.name, losses=anchored.losses[:-1]) == control


def test_each_ablation_changes_one_field():
    for point in experiments.list_ablation_points(BRIEF):
        changed = {k for k, value in vars(point.rung).items() if value != vars(RECOMMENDED)[k]}
        assert changed in ({"name", "losses"}, {"name", "rate"})
