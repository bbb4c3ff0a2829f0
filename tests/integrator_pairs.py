"Pairs of unusual architectures in a five-step world. Units 2 and 5 carry their difference."

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from mesa_lit.mesa.pairs import Pair, slate


class IntegratorEpisodes:
    "Five differentiable steps. The score is the sum of the first action component."

    def __init__(self, seeds, world):
        draws = [np.random.default_rng(seed).normal(size=world.shape) for seed in seeds]
        self.cue, self.world = torch.tensor(np.array(draws)).float(), world
        self.cue[:, 0] += world.shift
        self.total, self.step_count = torch.zeros(len(seeds)), 0

    def observe(self):
        observations = self.cue + self.world.feedback * self.total.view(
            -1, *[1] * (self.cue.ndim - 1)
        )
        return {"cue": observations} if self.world.uses_dictionary else observations

    def step(self, action):
        self.total = self.total + action.reshape(len(action), -1)[:, 0]
        self.step_count += 1
        return torch.full_like(self.total, self.step_count == 5, dtype=torch.bool)

    def score(self):
        return self.total

    def keep(self, rows):
        self.cue, self.total = self.cue[rows], self.total[rows]

    def close(self):
        pass


@dataclass(frozen=True)
class IntegratorWorld:
    shape: tuple = (3,)
    uses_dictionary: bool = False
    is_differentiable: bool = False
    feedback: float = 0.1
    shift: float = 0.0
    score_name: str = "total"

    def start(self, seeds, device="cpu"):
        return IntegratorEpisodes(seeds, self)


class RecurrentActor(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.readout = nn.GRUCell(3, 8), nn.Linear(8, 1)
        self.cell.weight_hh.data *= torch.eye(8).repeat(3, 1)  # a unit reads only its own state

    def initial_state(self, row_count):
        return torch.zeros(row_count, 8)

    def forward(self, observations, state):
        state = self.cell(observations["cue"], state)
        return self.readout(state), state


class DiscreteActor(nn.Module):
    def __init__(self, select_action):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        self.select_action = select_action

    def forward(self, observations):
        return self.select_action(self.net(observations))


def make_biased_pair(policy, bias_name, readout_name, world, layer=""):
    "Units 2 and 5 of the collapsed copy have a lower bias, and a positive weight on the action."
    with torch.no_grad():
        readout = policy.get_parameter(readout_name)
        readout.abs_()[1:] *= -1
        collapsed = copy.deepcopy(policy)
        collapsed.get_parameter(bias_name)[-8:][[2, 5]] -= 3
    return Pair(policy, collapsed, world, layer, num_components=2, basis_seeds=slate(8))


def make_convolutional_pair(is_differentiable=False):
    policy = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 1))
    world = IntegratorWorld((1, 4, 4), is_differentiable=is_differentiable)
    return make_biased_pair(policy, "0.bias", "3.weight", world, layer="1")


def make_recurrent_pair(is_differentiable=False):
    world = IntegratorWorld(uses_dictionary=True, is_differentiable=is_differentiable)
    return make_biased_pair(RecurrentActor(), "cell.bias_ih", "readout.weight", world)


def make_discrete_pair(select_action=lambda logits: logits.argmax(-1)):
    return make_biased_pair(
        DiscreteActor(select_action), "net.0.bias", "net.2.weight", IntegratorWorld()
    )
