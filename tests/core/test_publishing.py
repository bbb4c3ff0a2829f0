"An output directory holds one complete run, whatever fails."

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ROOT, snapshot

from mesa_lit.core.errors import InputError
from mesa_lit.core.output_directory import MANIFEST_VERSION
from mesa_lit.core.publishing import publish_files, recover_publish
from mesa_lit.core.runs import Run, serialize_manifest

OUT = Path("out")


def make_files(label, command="demo"):
    files = {
        f"only-{label}/table.csv": b"1",
        "figures/a.png": label.encode(),
        "b.csv": label.encode(),
    }
    files["unchanged.csv"] = b"equal in every run"
    return files | {"manifest.json": serialize_manifest(command, ".", files)}


def wrap_operation(monkeypatch, operation, before):
    original = getattr(Path, operation)
    monkeypatch.setattr(
        Path, operation, lambda *args, **kwargs: (before(*args), original(*args, **kwargs))[1]
    )


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
@pytest.mark.parametrize("operation", ["write_bytes", "replace"])
def test_failure_at_any_step_preserves_the_earlier_run(failure, operation, monkeypatch):
    publish_files(OUT, make_files("old"))
    for failing_index in itertools.count():
        calls = itertools.count(-failing_index)

        def fail_once(*_, calls=calls):
            if next(calls) == 0:
                raise failure

        with monkeypatch.context() as patch:
            wrap_operation(patch, operation, fail_once)
            try:
                publish_files(OUT, make_files("new"))
                break
            except type(failure):
                assert snapshot(OUT) == make_files("old")
    assert failing_index >= 5 and snapshot(OUT) == make_files("new")


def test_kill_at_any_step_is_recovered_by_the_next_run(monkeypatch):
    publish_files(OUT, make_files("old"))
    copies = []
    with monkeypatch.context() as patch:
        for operation in ("write_bytes", "replace", "unlink"):
            wrap_operation(
                patch,
                operation,
                lambda *_: copies.append(shutil.copytree(OUT, Path(f"{len(copies)}"))),
            )
        publish_files(OUT, make_files("new"))
    outcomes = []
    for directory in copies:
        visible = {
            name: content for name, content in snapshot(directory).items() if "mesa-lit" not in name
        }
        assert "manifest.json" not in visible or visible in (make_files("old"), make_files("new"))
        recover_publish(directory)
        outcomes.append([make_files("old"), make_files("new")].index(snapshot(directory)))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_publish_never_renames_across_directories(monkeypatch):
    "A subdirectory may be on another filesystem."

    def refuse_cross_device(source, target):
        assert source.parent == target.parent

    wrap_operation(monkeypatch, "replace", refuse_cross_device)
    for label in ("old", "new"):
        publish_files(OUT, make_files(label))
    assert snapshot(OUT) == make_files("new")


def test_read_only_subdirectory_preserves_the_earlier_run_and_blocks_no_other(monkeypatch):
    publish_files(OUT, make_files("old"))

    def refuse_figures(path, *_):  # permission bits do not bind the superuser
        if path.parent.name == "figures":
            raise PermissionError(errno.EACCES, "Permission denied")

    for operation in ("write_bytes", "replace", "unlink"):
        wrap_operation(monkeypatch, operation, refuse_figures)
    with pytest.raises(PermissionError):
        publish_files(OUT, make_files("new"))
    assert snapshot(OUT) == make_files("old")
    publish_files(OUT, {"other/manifest.json": serialize_manifest("other", "other", {})})
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "figures")
    with pytest.raises(PermissionError, match="figures is read-only"):
        Run("demo", OUT)


def test_concurrent_runs_do_not_mix():
    runs = [make_files(str(number)) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda files: publish_files(OUT, files), runs))
    assert snapshot(OUT) in runs


@pytest.mark.parametrize("name", ["b.csv", "only-old/table.csv"])
def test_publish_preserves_an_edited_file(name, capsys):
    publish_files(OUT, make_files("old"))
    (OUT / name).write_text("an annotation")
    for label in ("new", "newer"):
        publish_files(OUT, make_files(label))
    (copy,) = snapshot(OUT).keys() - make_files("newer").keys()
    assert (OUT / copy).read_text() == "an annotation" and copy in capsys.readouterr().err


def test_publish_preserves_untracked_files():
    OUT.mkdir()
    Path("outside.txt").write_text("the user's")
    manifest = json.loads(make_files("old")["manifest.json"]) | {"files": {"../outside.txt": None}}
    (OUT / "manifest.json").write_text(json.dumps(manifest))
    publish_files(OUT, make_files("new"))
    assert Path("outside.txt").exists()
    for text, cause in {
        '{"name": "a web app"}': "not written by mesa-lit",
        json.dumps(manifest | {"format_version": "1"}): "not written by mesa-lit",
        json.dumps(manifest | {"format_version": MANIFEST_VERSION + 1}): "newer",
        json.dumps(manifest | {"command": "train"}): "holds the results of train",
    }.items():
        (OUT / "manifest.json").write_text(text)
        with pytest.raises(InputError, match=cause):
            publish_files(OUT, make_files("newer"))


def test_run_of_format_version_1_is_replaced():
    shutil.copytree(ROOT / "tests/data/run-v1", OUT)
    publish_files(OUT, make_files("new", "pca_patch"))
    assert snapshot(OUT) == make_files("new", "pca_patch")
