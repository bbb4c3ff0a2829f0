import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mesa_lit.ladder.gauge import frame_drift
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, NAIVE, SHARED_SKETCH
from mesa_lit.ladder.sweeps import run_ablation_ladder

folder, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
for name, episodes in {"north": 120, "south": 60, "west": 20}.items():
    actions = random.uniform(-1, 1, (episodes, 8, 2))
    positions = random.uniform(-1, 1, (episodes, 1, 2)) + 0.2 * (actions.cumsum(1) - actions)
    np.savez(
        Path(folder.name, name),
        observations=positions.reshape(-1, 2),
        actions=actions.reshape(-1, 2),
        episode_ends=8 * np.arange(1, episodes + 1),
    )

config = load_silos(folder.name).config(latent_dim=4, rounds=3, horizon=50)
metrics = run_ablation_ladder(config, seeds=[0], rungs=[NAIVE, ANCHORED]).metrics
assert metrics.mpc_success.isna().all()
metrics

class Pucks:
    def __init__(self, episodes, seed):
        self.position, self.goal = (
            1.4 * torch.rand(2, episodes, 2, generator=torch.Generator().manual_seed(seed)) - 0.7
        )

    def observe(self):
        return self.position

    def step(self, action):
        self.position = self.position + 0.2 * action
        return (self.position - self.goal).norm(dim=1) < 0.1


class PuckTask:
    steps = 10

    def start(self, episodes, seed):
        return Pucks(episodes, seed)


config = replace(config, world=load_silos(folder.name, task=PuckTask()))
folder.cleanup()

def proximal(local, last_global):
    return 0.01 / 2 * (local.weights() - last_global.weights()).square().sum(1)


def encoder(shape, d):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())


fedprox = replace(SHARED_SKETCH, name="fedprox", penalty=proximal)
metrics = run_ablation_ladder(
    replace(config, encoder=encoder), seeds=[0], rungs=[SHARED_SKETCH, fedprox, ANCHORED]
).metrics
assert metrics.mpc_success.max() > 0.5
metrics

first = random.normal(size=(100, 2))
quarter_turn = frame_drift(first, first @ [[0, 1], [-1, 0]])
assert abs(quarter_turn.degrees - 90) < 1e-6
quarter_turn.degrees.item(), quarter_turn.residual.item()
