"A real scheduler and two worker processes, on loopback."

import socket
import subprocess
import threading
from pathlib import Path

import pandas as pd
import pytest
from conftest import BIN, snapshot
from distributed import Client

from mesa_lit.core.executor import Compute
from mesa_lit.ladder.config import TOY
from mesa_lit.ladder.sweeps import run_ablation_ladder


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def cluster(tmp_path_factory):
    address, local = free_address(), ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [
        ["scheduler", "--host", address, *local],
        *[["worker", address, "--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", *local]] * 2,
    ]
    # Each has a folder of its own, so none can lean on a shared one.
    processes = [
        subprocess.Popen(
            [BIN / "dask", *each], cwd=tmp_path_factory.mktemp("node"), stderr=subprocess.DEVNULL
        )
        for each in commands
    ]
    try:
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield address, client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def tables(folder):
    return {
        name: content
        for name, content in snapshot(folder).items()
        if name.endswith((".csv", "policy.safetensors"))
    }


def test_cluster_matches_local_tables_after_worker_dies(cli, own, cluster):
    address, client, workers = cluster
    for number, line in enumerate(
        [
            f"axis-p-substrate-ablation {own} --neuron-mask-source mask.csv",
            "train --reward 1 --tier small --updates 1",
        ]
    ):
        Path("mask.csv").write_text("direction,neuron_idx\npc,3\n")
        cli(f"{line} --out local-{number}")
        cli(f"{line} --out remote-{number} --scheduler {address}")
        assert tables(f"remote-{number}") == tables(f"local-{number}") != {}
    local, remote = (
        run_ablation_ladder(TOY, [0], compute=compute).metrics
        for compute in (Compute(), Compute(scheduler=address))
    )
    pd.testing.assert_frame_equal(remote, local)

    finished = threading.Event()

    def kill_one_amid_the_battery():
        while not finished.wait(0.01):
            waiting = [len(tasks) for tasks in client.processing().values()]
            if min(waiting) >= 1 and sum(waiting) >= 3:  # only the battery has more than two jobs
                workers[0].kill()
                return

    line = f"axis-n-zero-ablation {own} --seeds 128 --top-k 4"
    killer = threading.Thread(target=kill_one_amid_the_battery)
    killer.start()
    try:
        cli(f"{line} --out remote --scheduler {address}")
    finally:
        finished.set()
        killer.join()
    cli(f"{line} --out local")
    assert workers[0].poll() is not None and tables("remote") == tables("local")
