import json
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import settings

from mesa_lit.cli import main
from mesa_lit.mesa.bump.policy import fit_surrogate_policy
from mesa_lit.mesa.bump.policy_files import save_policy
from mesa_lit.mesa.pairs import Pair

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True, scope="session")
def isolated_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MESA_LIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolate_working_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pair():
    return Pair(fit_surrogate_policy("protected"), fit_surrogate_policy("collapsed"))


@pytest.fixture(scope="session")
def policy_files(pair, tmp_path_factory):
    directory = tmp_path_factory.mktemp("policies")
    paths = {role: str(directory / f"{role}.safetensors") for role in ("protected", "collapsed")}
    for role, path in paths.items():
        save_policy(getattr(pair, role), path)
    return paths


@pytest.fixture(scope="session")
def own(policy_files):
    "The options that point a subcommand at the stand-in pair."
    return "--protected {protected} --collapsed {collapsed}".format(**policy_files)


@pytest.fixture
def cli(capsys):
    "Run a command line that must succeed, and return what it printed."

    def run(line):
        status = main(shlex.split(line))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def refused(capsys):
    "Run a command line that must fail with one line of explanation, and return that line."

    def run(line):
        assert main(shlex.split(line)) != 0
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


def snapshot(directory):
    "Return the content of every file under `directory`, except the cache."
    paths = [
        path
        for path in Path(directory).rglob("*")
        if path.is_file() and ".mesa-lit" not in path.parts
    ]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def wait_until(condition, timeout=120):
    "Poll `condition` until it is true; fail after `timeout` seconds."
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timeout: {condition}"
        time.sleep(0.05)


def wait_until_exited(processes):
    "Wait for each of `processes` to exit; after a timeout, kill the rest and fail."

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    try:
        wait_until(lambda: not any(map(is_alive, processes)), timeout=60)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def silo_folder(tmp_path):
    "Two silos of state vectors, of unequal size."
    folder, random = tmp_path / "silos", np.random.default_rng(0)
    folder.mkdir()
    for name, frames in {"a": 200, "b": 40}.items():
        actions = random.uniform(-1, 1, (frames, 3))
        np.savez(
            folder / name,
            observations=0.2 * (actions.cumsum(0) - actions),
            actions=actions,
            episode_ends=[frames],
        )
    return folder
