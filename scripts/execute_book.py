"""Run the book's notebooks, or those named, and store their outputs for the site."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from execnb.shell import CaptureShell

PRELOADED = ["execnb.shell", "mesa_lit.core.notes", "mesa_lit.core.executor"]


def select_output(output: dict) -> dict | None:
    # A warning names this machine's directories, and an empty display is a finished progress bar.
    if not output.get("data") and output.get("name") != "stdout":
        return None
    return output | ({"execution_count": None} if "execution_count" in output else {})


def execute_notebook(path: Path) -> str:
    "Store the outputs of the notebook `path`; return an empty string, or why it failed."
    notebook = json.loads(path.read_bytes())
    os.chdir(path.parent)
    shell = CaptureShell(mpl_format="png")
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and "#| eval: false" not in source:
            outputs = shell.run(source)
            if shell.exc:
                return f"{path}: {shell.exc!r} in\n{source}\n"
            cell["outputs"] = list(filter(None, map(select_output, outputs))) * (
                "#| export" not in source
            )
    path.write_text(
        json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n", "utf-8"
    )
    return ""


if __name__ == "__main__":
    paths = list(map(Path, sys.argv[1:])) or sorted(Path("nbs").rglob("*.ipynb"))
    paths = [
        path.resolve() for path in paths if not {"studies", ".ipynb_checkpoints"} & {*path.parts}
    ]
    # Each notebook gets a new process, forked from one that has already imported torch.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(os.process_cpu_count(), context, max_tasks_per_child=1) as pool:
        sys.exit("".join(pool.map(execute_notebook, paths)) or 0)
