"""Peak memory against the data's size.

`DATA_MEGABYTES=3000 IMAGE_SIZE=64 SEED_COUNT=10 pytest -s` checks and prints another case.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

MEGABYTES = int(os.environ.get("DATA_MEGABYTES", 300))
IMAGE_SIZE = int(os.environ.get("IMAGE_SIZE", 224))
SEED_COUNT = int(os.environ.get("SEED_COUNT", 3))
SCRIPT = """
import re, sys
from pathlib import Path
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, CENTRALIZED, RECOMMENDED
from mesa_lit.ladder.training.federation import run_federated_simulation

def read_megabytes(name):
    return int(re.search(rf"{name}:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

idle = read_megabytes("VmRSS")
config = load_silos("silos").config(rounds=1, horizon=int(sys.argv[1]), warm_steps=2)
all_seeds = range(int(sys.argv[2]))
for rung, seeds in [(RECOMMENDED, [0]), (RECOMMENDED, all_seeds), (ANCHORED, [0]), (CENTRALIZED, [0])]:
    run_federated_simulation(config, rung, seeds)
    print(round(read_megabytes("VmHWM") - idle))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_peak_memory_is_at_most_twice_the_data(tmp_path):
    frame_count = 10_000_000 // (3 * IMAGE_SIZE**2)
    shape = frame_count, IMAGE_SIZE, IMAGE_SIZE, 3
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    actions = np.random.default_rng(1).uniform(-1, 1, (frame_count - 1, 2))
    names = ["public", *[f"silo-{index % 4}" for index in range(MEGABYTES // 10 - 1)]]
    paths = [tmp_path / "silos" / name / f"{index}.npz" for index, name in enumerate(names)]
    paths[-1] = paths[0].with_name("last.npz")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, observations=images, actions=actions)
    arguments = "12" if IMAGE_SIZE < 224 else "2", str(SEED_COUNT)  # 12 steps are replayed
    try:
        output = subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], text=True)
    finally:
        for path in paths:
            path.unlink()
    one_seed, all_seeds, *_, peak = map(int, output.split())
    print(f"{MEGABYTES} MB of {IMAGE_SIZE}-pixel images: peaks above idle {output.split()} MB")
    assert peak <= 2 * MEGABYTES and all_seeds <= one_seed + 100
