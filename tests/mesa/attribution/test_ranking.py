import copy
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from integrator_pairs import (
    DiscreteActor,
    IntegratorWorld,
    make_biased_pair,
    make_convolutional_pair,
    make_discrete_pair,
    make_recurrent_pair,
)
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.attribution import gradients
from mesa_lit.mesa.attribution.calibration import compute_precision, score_with_captum
from mesa_lit.mesa.attribution.faithfulness import compute_faithfulness
from mesa_lit.mesa.attribution.gradients import IntegratedGradientsMethod
from mesa_lit.mesa.attribution.methods import compute_seed_weights, run_interchange
from mesa_lit.mesa.attribution.planted import PlantedDesign, make_planted_pair
from mesa_lit.mesa.attribution.ranking import METHODS, rank_neurons
from mesa_lit.mesa.pairs import Pair, slate

DIRECTIONS = ("pc", "cp")
GENERATOR_SEED = 500  # neither a development seed nor a reported one
make_cached_pair = cache(lambda design: make_planted_pair(design, GENERATOR_SEED))


@pytest.fixture
def planted():
    return make_cached_pair(PlantedDesign(64, has_distractors=True))


def assert_top_neurons(ranking, expected):
    for direction in DIRECTIONS:
        assert sorted(ranking.get_top_neurons(direction, len(expected))) == expected


def test_default_method_recovers_planted_neurons_and_no_distractor(planted):
    assert_top_neurons(rank_neurons(planted.pair, slate(4)), planted.neurons["pc"])


def test_default_method_recovers_planted_neurons_in_gymnasium():
    pair, neurons, _ = make_cached_pair(PlantedDesign(64, "cartpole", has_distractors=True))
    assert_top_neurons(rank_neurons(pair, slate(3)), neurons["pc"])


@pytest.mark.parametrize("make_pair", [make_convolutional_pair, make_recurrent_pair])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_channels_and_recurrent_units(make_pair, method):
    pair = make_pair()
    ranking = rank_neurons(pair, slate(4), method)
    assert ranking.table["rank"].tolist() == [*range(1, 9)] * 2
    if method not in ("zero", "mean", "resample"):
        assert_top_neurons(ranking, [2, 5])
        summary = compute_faithfulness(pair, ranking, top_k=2).summary
        assert summary["pc"]["smallest_k"] in (1, 2)


@pytest.mark.parametrize("method", ["interchange", "integrated-gradients", "gradient-magnitude"])
def test_one_policy_in_two_worlds_ranks_the_neurons_that_read_the_shift(method):
    policy = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    policy[0].weight.data[:, 0] = torch.tensor([0, 0, 1.0, 0, 0, 1, 0, 0])
    nn.init.ones_(policy[2].weight)
    world = IntegratorWorld(is_differentiable=True, feedback=0)
    pair = Pair(policy, policy, world, collapsed_world=copy.replace(world, shift=2))
    assert_top_neurons(rank_neurons(pair, slate(4), method), [2, 5])


def test_groups_are_ranked_as_units():
    pair = copy.replace(make_convolutional_pair(), groups=[[0, 1], [2, 5], [7]])
    for method in ("interchange", "gradient-magnitude"):
        assert rank_neurons(pair, slate(2), method).get_scores("pc") == pytest.approx(
            [0, 1, 0], abs=0.01
        )


def test_gradients_use_logits_of_integer_actions():
    assert_top_neurons(rank_neurons(make_discrete_pair(), slate(8), "integrated-gradients"), [2, 5])


def test_gradients_reject_output_without_gradient():
    pair = make_discrete_pair(lambda logits: (100 * logits[:, 0]).long())
    with pytest.raises(InputError, match="has no gradient"):
        rank_neurons(pair, slate(8), "integrated-gradients")


def test_interchange_matches_plain_loop(planted):
    pair, neuron = planted.pair, planted.neurons["pc"][0]

    def run_episode(policy, seed, mask):
        episode = pair.world.start([seed], "cpu")
        while True:
            inputs = (episode.observe() - policy.obs_mean) / policy.obs_std
            hidden = torch.where(mask, pair.protected.net[:4](inputs), policy.net[:4](inputs))
            if episode.step(policy.net[4:](hidden).tanh()):
                return episode.score().item()

    masks = torch.zeros(64).bool(), torch.arange(64) == neuron, torch.ones(64).bool()
    host, patched, donor = (run_episode(pair.collapsed, 7, mask) for mask in masks)
    score = rank_neurons(pair, [7], "interchange").get_scores("pc")[neuron]
    assert score == pytest.approx((host - patched) / (host - donor), abs=1e-4)


@pytest.mark.parametrize("make_pair", [make_convolutional_pair, make_recurrent_pair])
def test_score_gradients_sum_to_whole_layer_patch_success(make_pair):
    pair = make_pair(is_differentiable=True)
    with torch.no_grad():  # the whole layer no longer gives a patch success of 1
        [*pair.collapsed.parameters()][-1].add_(0.3)
    pair = copy.replace(pair)
    scores = IntegratedGradientsMethod("score")(pair, slate(4))
    outcomes = run_interchange(pair, slate(4), dict.fromkeys(DIRECTIONS, torch.ones(1, 8)))
    for direction, (host, donor, patched) in outcomes.items():
        expected = (patched[0] - host) @ compute_seed_weights(host, donor)
        assert abs(expected - 1) > 0.05
        assert scores[direction].sum() == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    "make_pair", [make_convolutional_pair, make_recurrent_pair, make_discrete_pair]
)
def test_action_gradients_sum_to_one_with_shared_readout(make_pair):
    scores = IntegratedGradientsMethod("action")(make_pair(), slate(4))
    assert [values.sum() for values in scores.values()] == pytest.approx([1, 1], abs=5e-3)


def test_action_gradients_match_captum(planted):
    pytest.importorskip("captum")
    expected = score_with_captum(planted.pair, slate(2))
    for direction, scores in IntegratedGradientsMethod("action")(planted.pair, slate(2)).items():
        np.testing.assert_allclose(scores, expected[direction], atol=1e-3)


def test_gradients_do_not_depend_on_job_size(monkeypatch):
    pair, method = make_recurrent_pair(), IntegratedGradientsMethod(point_count=4)
    expected = method(pair, slate(3))["pc"]
    monkeypatch.setattr(gradients, "ACTIVATIONS_PER_JOB", 100)
    np.testing.assert_allclose(method(pair, slate(3))["pc"], expected, atol=1e-6)


@pytest.mark.parametrize("method", ["interchange", IntegratedGradientsMethod("action")])
def test_component_scores_sum_to_whole_score_for_linear_readout(method):
    pair = make_biased_pair(
        DiscreteActor(lambda x: x), "net.0.bias", "net.2.weight", IntegratorWorld()
    )
    first, second, whole = (
        rank_neurons(pair, slate(4), method, n).get_scores("pc") for n in (1, 2, None)
    )
    assert np.abs(second).max() > 1e-3
    np.testing.assert_allclose(first + second, whole, atol=0.02)


def test_default_method_is_confined_to_the_component():
    pair = make_convolutional_pair()
    signed = rank_neurons(pair, slate(2), IntegratedGradientsMethod("action"), 2).get_scores("pc")
    np.testing.assert_allclose(
        rank_neurons(pair, slate(2), component=2).get_scores("pc"), abs(signed)
    )


def test_ablation_per_component_uses_that_component():
    pair = make_convolutional_pair()
    first, second = (rank_neurons(pair, slate(4), "zero", n).get_scores("pc") for n in (1, 2))
    expected = rank_neurons(copy.replace(pair, num_components=1), slate(4), "zero").get_scores("pc")
    np.testing.assert_allclose(first, expected, atol=1e-5)
    assert not np.allclose(first, second)


def test_user_function_is_a_method(planted):
    def score_by_index(pair, seeds):
        return {"pc": torch.arange(pair.width), "cp": [-index for index in range(pair.width)]}

    ranking = rank_neurons(planted.pair, method=score_by_index)
    assert ranking.summary["method"] == "score_by_index"
    assert (ranking.get_top_neurons("pc", 2), ranking.get_top_neurons("C_to_P", 2)) == (
        [63, 62],
        [0, 1],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "interchang"}, "Did you mean 'interchange'"),
        ({"seeds": []}, "not empty"),
        ({"seeds": [1, 1], "method": "gradient-magnitude"}, "distinct"),
        ({"component": 0}, "component must be an integer from 1"),
        ({"component": 65}, "component must be an integer from 1"),
        ({"method": lambda *_: np.zeros(64)}, "must return a mapping"),
        ({"method": lambda *_: dict.fromkeys(DIRECTIONS, np.zeros(3))}, r"expected shape \(64,\)"),
        ({"method": lambda *_: dict.fromkeys(DIRECTIONS, np.full(64, np.nan))}, "NaN"),
    ],
)
def test_invalid_input_raises_input_error(planted, options, message):
    with pytest.raises(InputError, match=message):
        rank_neurons(planted.pair, **options)


def test_tied_scores_yield_no_top_set(planted):
    ranking = rank_neurons(planted.pair, method=lambda *_: dict.fromkeys(DIRECTIONS, np.zeros(64)))
    with pytest.raises(InputError, match="Ties decide 8 of the top 8"):
        ranking.get_top_neurons("pc", 8)


@given(st.lists(st.integers(-2, 2), min_size=8, max_size=8), st.permutations(range(8)))
def test_precision_does_not_depend_on_index_order(scores, order):
    scores = np.array(scores, dtype=float)
    permuted_indices = [order.index(neuron) for neuron in (0, 1, 2)]
    assert compute_precision(scores[order], permuted_indices) == compute_precision(
        scores, [0, 1, 2]
    )


def test_smallest_k_is_exact_between_measured_sizes():
    policy = nn.Sequential(nn.Linear(3, 200), nn.Linear(200, 1))
    nn.init.zeros_(policy[0].weight)
    nn.init.constant_(policy[1].weight, 0.01)
    collapsed = copy.deepcopy(policy)
    collapsed[0].bias.data[:187] -= 1  # each of 187 neurons carries an equal share
    pair = Pair(policy, collapsed, IntegratorWorld())
    result = compute_faithfulness(pair, rank_neurons(pair, slate(2)), slate(2, 0))
    assert [result.summary[direction]["smallest_k"] for direction in DIRECTIONS] == [150, 150]
    assert not result.curve.duplicated(["direction", "test", "ordering_idx", "k"]).any()


def test_faithfulness_rejects_ranking_seeds():
    pair = make_convolutional_pair()
    with pytest.raises(InputError, match="held out"):
        compute_faithfulness(pair, rank_neurons(pair, slate(2)), slate(4))


def test_redundant_pair_tolerates_ablating_either_half():
    pair, neurons, _ = make_planted_pair(PlantedDesign(64, is_redundant=True), GENERATOR_SEED)
    gaps = []
    for ablated in ([], neurons["pc"][::2], neurons["pc"][1::2]):
        policies = copy.deepcopy([pair.protected, pair.collapsed])
        for policy in policies:
            policy.net[4].weight[:, ablated] = 0
        protected, collapsed = Pair(*policies).record_episodes(slate(8))
        gaps.append((collapsed.scores - protected.scores).mean())
    assert min(gaps) > 0.8 * gaps[0] > 3
