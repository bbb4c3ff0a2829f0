"The notebooks, the exported package and the documents agree."

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BIN, ROOT, read_json

import mesa_lit
from mesa_lit.core.output_directory import list_manifest_files
from mesa_lit.core.publishing import compute_sha256
from mesa_lit.core.settings import STUDIES, get_parameter_names


def copy_checkout(*names):
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__", ".ipynb_*")
            )
        else:
            shutil.copy(ROOT / name, name)


def read_modules(root):
    paths = [path for path in (root / "mesa_lit").rglob("*.py") if path.stat().st_size]
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def test_make_export_reproduces_the_package_and_removes_stale_modules():
    copy_checkout("nbs", "mesa_lit", "pyproject.toml")
    shutil.copy("mesa_lit/core/progress.py", "mesa_lit/core/renamed.py")
    subprocess.run(
        ["make", "-f", ROOT / "Makefile", "-o", ".venv/dev.stamp", f"BIN={BIN}", "export"],
        check=True,
    )
    actual, expected = read_modules(Path()), read_modules(ROOT)
    assert [name for name in actual | expected if actual.get(name) != expected.get(name)] == []


def test_cleaned_studies_declare_their_parameters():
    copy_checkout("nbs", "pyproject.toml")
    subprocess.run([BIN / "nbdev-clean", "--fname", "nbs/studies"], check=True)
    assert {path.stem for path in Path("nbs/studies").glob("*.ipynb")} == set(STUDIES)
    for study in STUDIES:
        cells = read_json(f"nbs/studies/{study}.ipynb")["cells"]
        (cell,) = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
        declared = {
            line.targets[0].id: line.value.value for line in ast.parse("".join(cell["source"])).body
        }
        assert declared == dict.fromkeys(get_parameter_names(study)), study


@pytest.mark.parametrize("study", STUDIES)
def test_committed_note_matches_its_manifest(study):
    layout = STUDIES[study]
    files = list_manifest_files(ROOT / "results" / layout.directory, study)
    assert ROOT / "results" / layout.directory / f"{layout.note}.ipynb" in files
    assert [
        path
        for path, digest in files.items()
        if digest not in (None, compute_sha256(path.read_bytes()))
    ] == []
    assert f"results/{layout.directory}/{layout.note}.ipynb" in (ROOT / "_quarto.yml").read_text()


def test_every_public_function_and_class_has_a_docstring():
    undocumented = [
        f"{name}: {node.name}"
        for name, source in read_modules(ROOT).items()
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and node.name[0] != "_"
        and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_everyday_names_have_numpydoc_sections():
    objects = {name: getattr(mesa_lit, name) for name in mesa_lit.__all__}
    documented = {
        name: value.__doc__ for name, value in objects.items() if hasattr(value, "__qualname__")
    }
    assert [name for name, text in documented.items() if not re.search(r"\n *-{4,}\n", text)] == []


def test_import_loads_no_library():
    source = "import sys, mesa_lit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"numpy", "pandas", "torch"} & set(loaded)


def test_every_chapter_figure_has_alt_text():
    missing = [
        f"{path.relative_to(ROOT)}: {source[:60]}"
        for path in (ROOT / "nbs").rglob("*.ipynb")
        for cell in read_json(path)["cells"]
        if any("image/png" in output.get("data", {}) for output in cell.get("outputs", []))
        and "#| fig-alt:" not in (source := "".join(cell["source"]))
    ]
    assert missing == []


def test_no_notebook_or_result_names_a_local_directory():
    paths = [*(ROOT / "nbs").rglob("*.ipynb"), *(ROOT / "results").rglob("*.*")]
    paths = [
        path
        for path in paths
        if path.suffix in (".ipynb", ".md", ".json") and ".mesa-lit" not in path.parts
    ]
    pattern = re.compile(r"[\s\"'](/work|/tmp|/root|/home|/Users)/|site-packages")
    assert [path for path in paths if pattern.search(path.read_text())] == []


def test_relative_links_in_notebooks_resolve():
    broken = [
        f"{path.relative_to(ROOT)}: {target}"
        for path in (ROOT / "nbs").rglob("*.ipynb")
        for cell in read_json(path)["cells"]
        if cell["cell_type"] == "markdown" and "studies" not in path.parts
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", "".join(cell["source"]))
        if not (path.parent / target).exists()
    ]
    assert broken == []
