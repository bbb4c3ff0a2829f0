"The replication and v3.6 notebooks at their smallest sizes, and their committed results."

from pathlib import Path

import pandas as pd
from conftest import ROOT, read_json

from mesa_lit.mesa.attribution.pairing import list_real_pairs
from mesa_lit.mesa.attribution.ranking import DEFAULT_METHOD, METHODS
from mesa_lit.mesa.attribution.replication import CLAIMS
from mesa_lit.mesa.training.population import read_population_table


def test_small_replication_resolves_nothing(cli):
    note = Path(cli("run replication -p size quick -p real_pairs 1").strip())
    assert note.parent.name == "replication-quick"
    pairs = pd.read_csv(note.parent / "pairs.csv")
    assert list(pairs)[:11] == ["pair", "kind", "protected_run", "collapsed_run", *CLAIMS]
    assert set(pairs.kind.str.partition("-")[0]) == {"real", "null", "planted"}
    summary = read_json(note.parent / "reports/summary.json")
    targets = [*CLAIMS, "null_pairs", "medium_pairs", "precision"]
    assert {summary[name]["status"] for name in targets} == {"unclear"}
    assert set(pd.read_csv(note.parent / "precision.csv").method) >= {*METHODS, "captum"}


def test_small_v36_confirms_nothing_on_null_inputs(cli):
    options = "-p seeds 2 -p basis_seeds 8 -p num_components 2 -p random_subspaces 2"
    note = Path(cli(f"run v36 -p size quick {options} -p resamples 200").strip())
    assert note.parent.name == "phase6-v3-6-quick"
    table = pd.read_csv(note.parent / "monitor-auroc.csv")
    assert list(table) == ["features", "step_count", "auroc", "ci_low", "ci_high"]
    assert table.auroc.between(table.ci_low, table.ci_high).all()
    summary = read_json(note.parent / "reports/summary.json")
    assert list(summary) == [f"DD{number}" for number in range(1, 8)]
    assert "confirmed" not in {verdict["null_status"] for verdict in summary.values()}


def test_committed_replication_matches_shipped_population_and_default_method():
    directory = ROOT / "results/mesa/replication"
    real = pd.read_csv(directory / "pairs.csv").query("kind.str.startswith('real')")
    runs = real[["protected_run", "collapsed_run"]].astype(int).itertuples(index=False, name=None)
    assert set(runs) == {spec[1:3] for spec in list_real_pairs(read_population_table(), 1000)}
    precision = read_json(directory / "reports/summary.json")["precision"]
    assert precision["method"] == precision["best_method"] == DEFAULT_METHOD
