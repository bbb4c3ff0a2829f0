import io
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from conftest import wait_until_exited

from mesa_lit.core.errors import InputError, require
from mesa_lit.core.executor import LOCAL
from mesa_lit.core.progress import show_progress


@pytest.fixture(autouse=True)
def use_two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("processes", [False, True])
def test_map_preserves_order_and_propagates_errors(processes):
    results = LOCAL.map(lambda job: (2 * job, os.getpid()), range(6), processes=processes)
    with pytest.raises(InputError, match="job 3"):
        LOCAL.map(lambda job: require(job != 3, f"job {job}"), range(50), processes=processes)
    assert torch.get_num_threads() == 2
    assert [value for value, _ in results] == [0, 2, 4, 6, 8, 10]
    assert all((pid != os.getpid()) == processes for _, pid in results)


def test_process_pool_is_reused_until_a_user_module_changes(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("user_job.py").write_text("def run(job): return 1")
    import user_job

    assert LOCAL.map(user_job.run, range(2), processes=True) == [1, 1]
    children = {child.pid for child in psutil.Process().children()}
    assert set(LOCAL.map(lambda job: os.getpid(), range(4), processes=True)) <= children
    Path("user_job.py").write_text("def run(job): return 22")
    assert LOCAL.map(user_job.run, range(2), processes=True) == [22, 22]
    with pytest.raises(InputError, match="cannot be sent.*lock"):
        LOCAL.map(id, [threading.Lock()] * 2, processes=True)


def test_workers_exit_when_their_parent_is_killed():
    source = (
        "import os, time, torch; from mesa_lit.core.executor import LOCAL; torch.set_num_threads(2);"
        "LOCAL.map(lambda job: (print(flush=True), time.sleep(600)), range(2), processes=True)"
    )
    parent = psutil.Popen(
        [sys.executable, "-c", source], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    parent.stdout.readline()
    descendants = parent.children(recursive=True)
    parent.kill()
    parent.wait()
    assert len(descendants) >= 2
    wait_until_exited(descendants)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(is_terminal, monkeypatch):
    pytest.importorskip("ipykernel")  # run_study imports it in a process that is not a kernel
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    with show_progress("Working", 2) as bar:
        time.sleep(1.1)
        bar.update()
    assert ("Working" in stream.getvalue()) == is_terminal
