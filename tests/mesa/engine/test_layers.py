import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mesa_lit.core.errors import InputError
from mesa_lit.mesa.bump.world import BumpWorld
from mesa_lit.mesa.engine.layers import PolicyRunner, find_sites
from mesa_lit.mesa.engine.validation import validate_policy

OBSERVATIONS = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))


def make_mlp(output_size=2):
    return nn.Sequential(
        nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, output_size)
    )


class Wrapper(nn.Module):
    "Runs `compute(self, observations)`. The critic and the readout are registered out of call order."

    def __init__(self, compute):
        super().__init__()
        self.readout, self.critic, self.actor = nn.Linear(8, 2), make_mlp(), make_mlp()[:-1]
        self.compute, self.previous = compute, 0

    def forward(self, observations):
        return self.compute(self, observations)


@given(
    st.lists(st.sampled_from([nn.Tanh, nn.ReLU, nn.GELU]), min_size=1, max_size=4),
    st.integers(1, 130),
    st.data(),
)
def test_fused_layers_match_hooks(activations, row_count, data):
    torch.manual_seed(row_count)
    policy = nn.Sequential(
        *(layer for kind in activations for layer in (nn.Linear(6, 6), kind())), nn.Linear(6, 2)
    )
    layer, observations = str(data.draw(st.integers(0, len(policy) - 2))), torch.randn(row_count, 6)
    with policy.get_submodule(layer).register_forward_hook(lambda _, __, output: 1 - output):
        expected = policy(observations).detach()
    torch.testing.assert_close(
        PolicyRunner(policy, layer)(observations, lambda output: 1 - output), expected
    )


@pytest.mark.parametrize(
    "compute",
    [
        lambda self, x: [self.readout(self.actor(x)), self.critic(x)][0],
        lambda self, x: [
            (1e-9 * self.readout(self.actor(x)).detach() + torch.tensor([9, 0])).argmax(1),
            self.critic(x),
        ][0],
        lambda self, x: [mean := self.readout(self.actor(x)), torch.normal(mean, 1)][0],
    ],
    ids=["critic runs last", "constant argmax", "unused sample"],
)
def test_default_site_and_readout_follow_data_flow(compute):
    policy = Wrapper(compute)
    sites = find_sites(policy, OBSERVATIONS)
    assert list(sites) == ["actor.0", "actor.1", "actor.2", "actor.3", "actor"]
    assert torch.equal(sites["actor.3"].readout_weight, policy.readout.weight)
    assert sites["actor.2"].readout_weight is None


def test_layer_with_two_readers_has_no_readout():
    policy = Wrapper(lambda self, x: self.readout(hidden := self.actor(x)) + hidden[:, :2])
    assert find_sites(policy, OBSERVATIONS)["actor"].readout_weight is None


def test_parametrized_bfloat16_policy():
    policy = make_mlp()
    nn.utils.parametrizations.weight_norm(policy[-1])
    sites = find_sites(policy.bfloat16(), OBSERVATIONS)
    assert list(sites) == list("0123")
    torch.testing.assert_close(
        sites["3"].readout_weight, policy[-1].weight.float(), atol=0.01, rtol=0
    )


def test_convolution_units_are_channels():
    policy = nn.Sequential(nn.Conv2d(1, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(20, 2))
    sites = find_sites(policy, torch.randn(3, 1, 4, 4))
    assert {name: site.width for name, site in sites.items()} == {"0": 5, "1": 5, "2": 20}


def accumulate_state(self, observations):
    self.previous = self.previous + 1
    return self.readout(self.actor(observations + self.previous))


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda self, x: self.readout(self.actor(nn.functional.dropout(x, 0.5))), "random"),
        (
            lambda self, x: torch.distributions.Categorical(
                logits=1e4 * self.readout(self.actor(x))
            ).sample(),
            "random",
        ),
        (lambda self, x: self.readout(self.actor(x)) + np.random.default_rng().normal(), "random"),
        (accumulate_state, "keeps state"),
        (lambda self, x: self.readout(self.actor(x - x.mean(0))), "other rows"),
        (lambda self, x: (self.readout(self.actor(x)), None), "must return a tensor"),
        (lambda self, x: self.readout(x), r"failed on observations of shape \(3, 6\)"),
        (lambda self, x: x[:, :2], "no hidden layer"),
    ],
)
def test_unusable_policy_is_refused(compute, cause):
    with pytest.raises(InputError, match=cause):
        find_sites(Wrapper(compute), OBSERVATIONS)


@pytest.mark.parametrize("method", ["observe", "score"])
def test_unseeded_world_is_refused(method):
    class NoisyWorld(BumpWorld):
        is_deterministic = False

        def start(self, seeds, device="cpu"):
            episodes = super().start(seeds, device)
            original = getattr(episodes, method)
            setattr(
                episodes, method, lambda: original() + (episodes.steps.max() > 50) * torch.rand(())
            )
            return episodes

    with pytest.raises(InputError, match="same seed and actions gave different"):
        validate_policy(make_mlp(), NoisyWorld())
