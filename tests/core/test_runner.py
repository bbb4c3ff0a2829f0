"`run_study` with a real kernel, on a minimal notebook in place of a study's."

import json
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from conftest import read_json, snapshot, wait_until, wait_until_exited

from mesa_lit.core import runner
from mesa_lit.core.errors import InputError

START = "from mesa_lit.core.notes import Study, create_figure\nstudy = Study('{study}', globals())"
SHARED_STAGE = """
study.add_file("table.csv", str(study.p.seeds).encode(), "mesa/shared")
study.files["mesa/shared/manifest.json"] = serialize_manifest("stage", "mesa/shared", study.files)
"""


@pytest.fixture
def write_study(monkeypatch):
    def write(study, *sources):
        cells = [
            nbformat.v4.new_code_cell(source)
            for source in ("", START.format(study=study), *sources)
        ]
        cells[0].metadata.tags = ["parameters"]
        kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
        Path("nbs/studies").mkdir(parents=True, exist_ok=True)
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})
        nbformat.write(notebook, f"nbs/studies/{study}.ipynb")

    monkeypatch.setattr(runner, "HOME", Path.cwd())
    return write


def test_study_ignores_a_foreign_kernelspec_and_reports_input_error_subclasses(
    write_study, monkeypatch
):
    Path("kernels/python3").mkdir(parents=True)
    kernelspec = {
        "argv": ["removed/python", "{connection_file}"],
        "display_name": "",
        "language": "python",
    }
    Path("kernels/python3/kernel.json").write_text(json.dumps(kernelspec))
    monkeypatch.setenv("JUPYTER_PATH", str(Path.cwd()))
    write_study(
        "v34",
        "import sys\nfrom mesa_lit.core.errors import InputError\nclass QuorumError(InputError): pass",
        "raise QuorumError(sys.prefix)",
    )
    with pytest.raises(InputError) as error:
        runner.run_study("v34")
    assert str(error.value) == sys.prefix and not Path("results").exists()


def test_note_links_to_its_own_tables_after_another_study_replaces_a_shared_stage(write_study):
    figure = "study.add_figure(create_figure()[0], 'drift', 'Drift by *round*.')"
    for study, seeds in {"v34": 4, "v35": 5}.items():
        write_study(
            study,
            "from mesa_lit.core.runs import serialize_manifest",
            SHARED_STAGE,
            figure,
            "study.finish()",
        )
        note = runner.run_study(study, {"seeds": seeds})
    assert read_json(note.parent / "manifest.json")["parameters"]["seeds"] == 5
    assert Path("results/mesa/shared/table.csv").read_text() == "5"
    assert Path("results/mesa/phase6-v3-4/earlier-stages/shared/table.csv").read_text() == "4"
    text = Path("results/mesa/phase6-v3-4/PHASE6_V34_RESULTS.md").read_text()
    assert (
        "(earlier-stages/shared/table.csv)" in text and "(../../../nbs/studies/v34.ipynb)" in text
    )
    assert "![Drift by round.](figures/drift.png)" in text and "mesa-lit run v34 -p seeds 4" in text


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_kernel_exits_after_a_signal(write_study, signal_number):
    write_study("v34", "import time; open('started', 'w').close(); time.sleep(600)")
    source = (
        "import sys, pathlib; from mesa_lit.cli import main; from mesa_lit.core import runner;"
        # A background shell job starts with SIGINT ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runner.HOME = pathlib.Path.cwd(); sys.exit(main(['run', 'v34']))"
    )
    process = psutil.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True)
    wait_until(Path("started").exists)
    descendants = process.children(recursive=True)
    process.send_signal(signal_number)
    wait_until_exited([process, *descendants])
    assert (
        process.wait() != 0 and "Traceback" not in process.stderr.read() and not snapshot("results")
    )
