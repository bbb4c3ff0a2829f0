"""The stacked trainer against a plain PPO, and its accelerator path on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal
from torch.utils._pytree import tree_leaves, tree_map

from mesa_lit.core.executor import seed_global_rng
from mesa_lit.core.torch_private import record_operator_calls
from mesa_lit.mesa.bump.evaluation import evaluate_policy
from mesa_lit.mesa.bump.policy import make_bump_policy
from mesa_lit.mesa.bump.world import BumpEpisodes, compute_training_reward
from mesa_lit.mesa.training import ppo
from mesa_lit.mesa.training.checkpoints import get_state_tensors
from mesa_lit.mesa.training.config import TIERS, PPOConfig, RunSpec
from mesa_lit.mesa.training.jobs import evaluate_actors
from mesa_lit.mesa.training.networks import FusedMLP, StackedMLP
from mesa_lit.mesa.training.ppo import Trainer, draw_randomness

# Two updates cross the 200-step timeout, the last minibatch is short, and ratios get clipped.
CONFIG = PPOConfig(
    width=16, depth=3, environment_count=4, step_count=110, minibatch_size=128, learning_rate=3e-3
)
RUNS = [RunSpec(0.95, noise_seed=3), RunSpec(None, noise_seed=4, init_seed=1)]


class ReferencePPO:
    """One run of the recipe, with autograd, `torch.distributions` and `torch.optim`."""

    def __init__(self, config, run):
        self.config, self.run, self.history, self.clipped_count = config, run, [], 0
        with seed_global_rng(run.init_seed):
            self.actor, self.critic = (
                make_bump_policy(config.width, config.depth).net for _ in range(2)
            )
        self.log_std = torch.full((2,), -0.5, requires_grad=True)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters(), self.log_std]
        self.optimizer = torch.optim.Adam(self.parameters, config.learning_rate)
        self.episodes = BumpEpisodes(range(20_000, 20_000 + config.environment_count))

    def normalize(self, observations):
        variance, mean = torch.var_mean(torch.cat(self.history).double(), 0, correction=0)
        return ((observations - mean) / (variance + 1e-8).sqrt()).float()

    def get_distribution(self, observations):
        return Normal(self.actor(observations).tanh(), self.log_std.exp())

    @torch.no_grad()
    def collect_samples(self, noise):
        steps = []
        mixture = torch.tensor(torch.nan if self.run.mixture is None else self.run.mixture)
        for step_noise in noise:
            self.history.append(self.episodes.observe())
            observations = self.normalize(self.history[-1])
            distribution = self.get_distribution(observations)
            actions = distribution.mean + distribution.stddev * step_noise
            ended = self.episodes.step(actions.clamp(-1, 1))
            rewards = compute_training_reward(self.episodes, actions.clamp(-1, 1), ended, mixture)
            self.episodes.restart(ended)
            steps.append(
                (observations, actions, distribution.log_prob(actions).sum(1), rewards, ended)
            )
        observations, actions, log_probability, rewards, ended = map(
            torch.stack, zip(*steps, strict=True)
        )
        values, advantages = self.critic(observations)[..., 0], torch.zeros_like(rewards)
        next_value, next_advantage = self.critic(self.normalize(self.episodes.observe()))[:, 0], 0
        for step in reversed(range(len(rewards))):
            error = rewards[step] + 0.99 * next_value * ~ended[step] - values[step]
            advantages[step] = error + 0.99 * 0.95 * next_advantage * ~ended[step]
            next_value, next_advantage = values[step], advantages[step]
        normalized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        columns = observations, actions, log_probability, normalized, advantages + values
        return [column.flatten(0, 1) for column in columns]

    def compute_loss(self, observations, actions, old_log_probability, advantages, returns):
        distribution = self.get_distribution(observations)
        ratio = (distribution.log_prob(actions).sum(1) - old_log_probability).exp()
        self.clipped_count += int(((ratio - 1).abs() > 0.2).sum())
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_loss = 0.5 * torch.nn.functional.mse_loss(self.critic(observations)[:, 0], returns)
        return -surrogate + 0.5 * value_loss - 0.01 * distribution.entropy().sum(1).mean()

    def update(self, index):
        (noise,), (orders,) = draw_randomness(self.config, [self.run], index)
        columns = self.collect_samples(noise)
        for order in orders:
            for rows in order.split(self.config.minibatch_size):
                self.optimizer.zero_grad()
                self.compute_loss(*(column[rows] for column in columns)).backward()
                torch.nn.utils.clip_grad_norm_(self.parameters, 0.5)
                self.optimizer.step()


@pytest.fixture(scope="module")
def references():
    references = [ReferencePPO(CONFIG, run) for run in RUNS]
    for reference in references:
        reference.update(0)
        reference.update(1)
    assert sum(reference.clipped_count for reference in references) > 20
    return references


@pytest.mark.parametrize("networks", [StackedMLP, FusedMLP])
def test_updates_equal_reference_ppo(references, networks, monkeypatch):
    monkeypatch.setattr(ppo, "build_networks", lambda layers, _: networks(layers))
    trainer = Trainer(CONFIG, RUNS)
    trainer.update()
    trainer.update()
    for index, reference in enumerate(references):
        torch.testing.assert_close(trainer.log_std[index, 0], reference.log_std, atol=1e-4, rtol=0)
        for offset, network in enumerate([reference.actor, reference.critic]):
            for layer, linear in zip(trainer.layers, network[::2], strict=True):
                weight, bias, *_ = layer.select(index + offset * len(RUNS))
                torch.testing.assert_close(weight, linear.weight, atol=1e-4, rtol=0)
                torch.testing.assert_close(bias[0], linear.bias, atol=1e-4, rtol=0)


def test_stacked_evaluation_equals_evaluate_policy(pair):
    trainer = Trainer(replace(CONFIG, width=32, depth=2), RUNS)
    policies = pair.protected, pair.collapsed
    for index, policy in enumerate(policies):
        for layer, linear in zip(trainer.layers, policy.linear_layers(), strict=True):
            layer.weight[index], layer.bias[index, 0] = linear.weight, linear.bias
        trainer.environments.mean[index, 0] = policy.obs_mean
        trainer.environments.variance[index, 0] = policy.obs_std.square()
    expected = [evaluate_policy(policy) for policy in policies]
    assert expected[0]["successes"] > 0
    assert evaluate_actors(trainer) == [pytest.approx(metrics, abs=1e-3) for metrics in expected]


def test_ppo_learns_to_follow_signal():
    trainer = Trainer(
        replace(TIERS["small"], minibatch_size=1024, learning_rate=3e-3), [RunSpec(0.0)]
    )
    for _ in range(20):
        trainer.update()
    motionless = evaluate_policy(lambda observations: 0 * observations[:, :2])
    assert evaluate_actors(trainer)[0]["final_signal"] > 2 * motionless["final_signal"]


SHORT_CONFIG = replace(CONFIG, depth=2, step_count=3, minibatch_size=8, epoch_count=1)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_update_reads_no_value_on_host(bfloat16):
    # Tensors on the meta device have no values, so a synchronisation or a data-dependent shape raises.
    trainer = Trainer(replace(SHORT_CONFIG, bfloat16=bfloat16), RUNS, "meta")
    trainer.update()
    assert all(tensor.is_meta for tensor in get_state_tensors(trainer).values())


def test_recorded_update_replays_as_later_updates():
    # Like a CUDA graph, the replay repeats the recorded operators and runs no trainer code.
    eager, recorded = Trainer(SHORT_CONFIG, RUNS), Trainer(SHORT_CONFIG, RUNS)
    buffers, calls = [], []

    def run_recorded(function, *arguments):
        if not calls:
            buffers.extend(arguments)
            calls.extend(record_operator_calls(lambda: function(*buffers)))
            return
        values = {id(buffer): argument for buffer, argument in zip(buffers, arguments, strict=True)}

        def substitute_value(value):
            return values.get(id(value), value)

        for operator, *inputs, outputs in calls:
            args, kwargs = tree_map(substitute_value, inputs)
            results = zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True)
            values |= {id(output): result for output, result in results}

    recorded._runner.run = run_recorded
    for trainer in [eager, recorded] * 3:
        trainer.update()
    torch.testing.assert_close(get_state_tensors(recorded), get_state_tensors(eager))


def test_accelerator_tanh_layer_equals_cpu_form():
    class DeviceTensor(torch.Tensor):
        is_cpu = False

    networks, inputs = Trainer(SHORT_CONFIG, RUNS).actors, torch.randn(2, 5, 6)
    torch.testing.assert_close(
        networks.forward(inputs.as_subclass(DeviceTensor)), networks.forward(inputs)
    )
