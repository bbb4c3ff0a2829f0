from dataclasses import replace

import numpy as np
import pytest
import torch

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.batteries import (
    ablate_sets,
    neuron_mediation,
    pca_patch,
    substrate_ablation,
    zero_ablation,
)
from mesa_lit.mesa.controls.planted import CueWorld, make_cue_pair
from mesa_lit.mesa.engine.interventions import make_neuron_masks
from mesa_lit.mesa.pairs import slate
from mesa_lit.mesa.patching.scheduling import compute_mean_activations, record_patched_episodes
from mesa_lit.mesa.protocol import run_v34_protocol, run_v35_protocol


def test_full_delta_mask_equals_plain_patch(pair):
    expected = pca_patch(pair, slate(3)).per_seed.iloc[:, 3:]
    np.testing.assert_allclose(
        neuron_mediation(pair, slate(3), top_k=32).per_seed.iloc[:, 3:], expected, atol=2e-3
    )


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_ablation_replacement_value(ablation):
    cue_pair, seeds = make_cue_pair(planted=True, one_sided=True), [5, 9]
    replacements = {
        "zero": 0,
        "mean": compute_mean_activations(cue_pair, "pc")[8],
        "resample": record_patched_episodes(cue_pair, "pc", [6, 10]).activations[0, :, 8],
    }
    original = record_patched_episodes(cue_pair, "pc", seeds).activations[0, :, 8]
    patched = ablate_sets(cue_pair, seeds, make_neuron_masks([[8]], 64), ["pc"], ablation)[
        "pc"
    ].patched
    np.testing.assert_allclose(
        patched[1] - patched[0], (replacements[ablation] - original) / 64, atol=1e-5
    )


class NoCueOnSeedThree(CueWorld):
    def start(self, seeds, device="cpu"):
        episodes = super().start(seeds, device)
        episodes.observations[torch.tensor(list(seeds)) == 3, 0] = 0
        return episodes


def test_seed_without_gap_is_excluded_and_counted():
    cue_pair = replace(make_cue_pair(planted=True), world=NoCueOnSeedThree())
    aggregate = pca_patch(cue_pair, range(5)).aggregate
    assert (aggregate.n.tolist(), aggregate.n_undefined.tolist()) == ([4, 4], [1, 1])
    assert aggregate.median_patch_success.tolist() == pytest.approx([1, 1], abs=1e-4)
    assert zero_ablation(cue_pair, range(5)).critical.mean_ablation_cost.notna().all()
    assert substrate_ablation(cue_pair, range(5), [8], "pc").summary["n_undefined"] == 1
    with pytest.raises(InputError, match="do not differ in score"):
        pca_patch(cue_pair, [3])
    for result in (
        run_v34_protocol(cue_pair, [3], [3]),
        run_v35_protocol(cue_pair, [cue_pair], [3]),
    ):
        assert all("do not differ in score" in each["reason"] for each in result.summary.values())


@pytest.mark.parametrize("live_neurons", [[], [40]])
def test_tied_costs_yield_only_untied_neurons(live_neurons):
    cue_pair = make_cue_pair(planted=True, one_sided=True)
    cue_pair.collapsed[1].weight.mul_(make_neuron_masks([live_neurons], 64))
    cue_pair.collapsed[0].weight[40] *= -1
    battery = zero_ablation(replace(cue_pair, own_basis=torch.eye(64)[:, 0]), slate(4), "pc")
    assert battery.critical_set("pc") == live_neurons
    assert (
        "decided by ties" in battery.problems[-1] and "critical-top-8-pc.csv" in battery.get_files()
    )


def test_empty_set_has_no_dissociation(pair):
    result = substrate_ablation(pair, slate(2), [], "pc")
    assert np.isnan(result.get_estimate().value) and "empty" in result.summary["problems"][-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seeds": 4}, "sequence of integers"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": [0.5]}, "integers"),
        ({"neurons": [32]}, "Neuron 32 is out of range"),
        ({"neurons": [1.5]}, "expected an integer"),
        ({"neurons": [1, 1]}, "twice"),
        ({"resamples": 0}, "resamples"),
        ({"ablation": "median"}, "ablation"),
    ],
)
def test_invalid_argument_is_refused(pair, arguments, cause):
    with pytest.raises(InputError, match=cause):
        substrate_ablation(
            pair, **{"seeds": slate(2), "neurons": [1], "mask_direction": "pc"} | arguments
        )
