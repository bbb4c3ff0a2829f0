import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.batteries import pca_patch, zero_ablation
from mesa_lit.mesa.bump.policy import Policy, make_bump_policy
from mesa_lit.mesa.engine.interventions import Interchange
from mesa_lit.mesa.pairs import Pair, slate
from mesa_lit.mesa.patching.scheduling import run_interventions


def test_basis_spans_top_singular_vectors(pair):
    protected, collapsed = pair.record_episodes(pair.basis_seeds)
    lengths = torch.minimum(protected.step_counts, collapsed.step_counts)
    rows = torch.cat(
        [
            collapsed.activations[:n, seed] - protected.activations[:n, seed]
            for seed, n in enumerate(lengths)
        ]
    )
    top = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:5]
    torch.testing.assert_close(pair.basis @ pair.basis.T, top.T @ top, atol=1e-3, rtol=0)


def test_live_donor_of_whole_layer_reproduces_donor(pair):
    host = copy.deepcopy(pair.collapsed)
    host.net[-1] = pair.protected.net[-1]
    live = Pair(pair.protected, host, donor_mode="live", own_basis=torch.rand(32, 32))
    np.testing.assert_allclose(pca_patch(live, slate(4)).success("pc"), 1, atol=1e-3)


def test_pair_is_unaffected_by_later_training(pair):
    model = copy.deepcopy(pair.collapsed)
    snapshot = Pair(pair.protected, model)
    model.net[0].weight.zero_()
    assert snapshot.policy_hashes == pair.policy_hashes


def test_group_acts_as_its_neurons(pair):
    grouped = replace(pair, groups=[[4, 9], [0]])
    mask = torch.zeros(1, 32).index_fill(1, torch.tensor([4, 9]), 1)
    expected = run_interventions(pair, slate(2), {"pc": Interchange(mask)})["pc"].patched[0]
    actual = run_interventions(grouped, slate(2), {"pc": Interchange(torch.eye(2))})["pc"].patched[
        0
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert zero_ablation(grouped, slate(2)).table.neuron_idx.max() == 1


def make_nan_policy():
    policy = make_bump_policy(32, 2).requires_grad_(False)
    policy.net[0].weight[0, 0] = torch.nan
    return policy


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"collapsed": make_nan_policy()}, "net.0.weight holds a NaN"),
        ({"collapsed": make_bump_policy(16, 2)}, "32 and 16"),
        ({"collapsed": Policy([5, 32, 32, 2])}, "failed on observations"),
        ({"collapsed": "policy.json"}, "expected a torch module"),
        ({"layer": "net.9"}, "net.2, net.3"),
        ({"basis_seeds": 4}, "sequence of integers"),
        ({"num_components": 1.5}, "num_components"),
        ({"donor_mode": "recorded"}, "live, replay"),
        ({"groups": [[0, 1], [1]]}, "two of them"),
        ({"own_basis": torch.ones(32, 2)}, "linearly independent"),
    ],
)
def test_invalid_pair_is_refused(pair, fields, cause):
    with pytest.raises(InputError, match=cause):
        replace(pair, **fields)
