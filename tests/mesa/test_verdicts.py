import math

import pandas as pd
import pytest

from mesa_lit.core.statistics import Estimate
from mesa_lit.mesa.patching.preconditions import label_preconditions, make_precondition
from mesa_lit.mesa.verdicts import (
    PREDICTIONS,
    evaluate_generalization,
    evaluate_transfer,
    evaluate_v34_predictions,
    list_routes,
)

CHANCE, STEP = 4 / 60, 1e-4


def make_boundary_cases(name, others, threshold, at, beyond, step):
    return [(name, (*others, threshold), at), (name, (*others, threshold + step), beyond)]


@pytest.mark.parametrize(
    ("name", "numbers", "status"),
    [
        *make_boundary_cases("BB1", [0.5], 0.15, "confirmed", "mixed", -STEP),
        *make_boundary_cases("BB1", [0.5], 0.05, "mixed", "falsified", -STEP),
        *make_boundary_cases("BB2", [], 0.20, "confirmed", "mixed", STEP),
        *make_boundary_cases("BB2", [], 0.30, "mixed", "falsified", STEP),
        *make_boundary_cases("BB3", [], 0.20, "confirmed", "mixed", STEP),
        *make_boundary_cases("BB3", [], 0.30, "mixed", "falsified", STEP),
        *make_boundary_cases("CC1", [0.9], 0.30, "confirmed", "mixed", -STEP),
        *make_boundary_cases("CC1", [0.0], 0.15, "falsified", "mixed", STEP),
        *make_boundary_cases("CC2", [0.0], 0.15, "confirmed", "mixed", STEP),
        *make_boundary_cases("CC2", [0.0], 0.30, "falsified", "mixed", -STEP),
        *make_boundary_cases("CC3", [CHANCE] * 4, CHANCE + 0.05, "confirmed", "mixed", STEP),
        *make_boundary_cases("CC3", [CHANCE] * 4, CHANCE - 0.05, "confirmed", "mixed", -STEP),
        *make_boundary_cases("CC3", [CHANCE] * 4, 0.20, "mixed", "falsified", STEP),
        *make_boundary_cases("CC4", [0.0], 0.10, "confirmed", "mixed", -STEP),
        *make_boundary_cases("CC4", [0.0], 0.05, "mixed", "falsified", -STEP),
        *[(name, (0.5, math.nan), "not_evaluable") for name in PREDICTIONS],
    ],
)
def test_threshold_boundaries(name, numbers, status):
    assert PREDICTIONS[name].evaluate(*numbers)["status"] == status


@pytest.mark.parametrize(
    ("name", "flag", "raised", "not_raised"),
    [
        ("BB1", "asymmetric", (0.0, 0.15 + STEP), (0.0, 0.15)),
        ("BB1", "asymmetric", (0.05 - STEP, 0.5), (0.05, 0.5)),
        ("BB2", "strong", (0.10,), (0.10 + STEP,)),
        ("CC1", "strong", (0.45, 0.9), (0.45 - STEP, 0.9)),
    ],
)
def test_flags(name, flag, raised, not_raised):
    assert (
        PREDICTIONS[name].evaluate(*raised)[flag]
        and not PREDICTIONS[name].evaluate(*not_raised)[flag]
    )


def test_cc4_requires_cc1_gate():
    dissociations = {"J1": Estimate(0.2, 0.1, 0.3)}
    assert evaluate_transfer(dissociations, {"J1": 0.30}, [])["status"] == "confirmed"
    for medians in ({"J1": 0.30 - STEP}, {}):
        ungated = evaluate_transfer(dissociations, medians, [])
        assert (ungated["status"], ungated["dissociations"]) == ("not_gated", {"J1": 0.2})
    assert {each["status"] for each in evaluate_generalization(None, CHANCE, []).values()} == {
        "not_evaluable"
    }


def evaluate_statuses(pc_set, preconditions):
    overlap = Estimate(0.05, 0, 0.1)
    summary = evaluate_v34_predictions(
        pc_set, Estimate(0.5, 0.3, 0.7), overlap, overlap, CHANCE, preconditions
    )
    return [each["status"] for each in summary.values()]


def test_dissociation_interval_including_zero_is_mixed():
    assert evaluate_statuses(Estimate(0.2, 0.01, 0.4), [])[0] == "confirmed"
    assert evaluate_statuses(Estimate(0.2, -0.01, 0.4), [])[0] == "mixed"
    assert evaluate_statuses(Estimate(0.2), [])[0] == "not_evaluable"
    assert (
        evaluate_transfer({"J1": Estimate(0.2, -0.01, 0.4)}, {"J1": 0.5}, [])["status"] == "mixed"
    )


@pytest.mark.parametrize(
    ("direction", "bb3"), [(None, "not_evaluable"), ("pc", "not_evaluable"), ("cp", "confirmed")]
)
def test_precondition_blocks_claims_of_its_direction(direction, bb3):
    failed = [make_precondition("patch", False, 0, "reason", direction)]
    assert evaluate_statuses(Estimate(0.2, 0.1, 0.4), failed) == [
        "not_evaluable",
        "not_evaluable",
        bb3,
    ]


@pytest.mark.parametrize(
    ("failed_pair", "j1", "j2", "expected"),
    [
        ("J1", 0.1, 0.5, "falsified"),
        ("J1", 0.5, 0.1, "not_evaluable"),
        ("J1", 0.1, 0.1, "not_evaluable"),
        ("cliff", 0.5, 0.5, "not_evaluable"),
    ],
)
def test_only_evaluable_pairs_settle_cc2(failed_pair, j1, j2, expected):
    columns = {"median_jaccard_vs_cliff_cp": [j1, j2], "median_jaccard_vs_cliff_pc": CHANCE}
    matrix = pd.DataFrame({"pair": ["J1", "J2"], "direction": "C_to_P"} | columns)
    failed = label_preconditions(
        [make_precondition("patch", False, 0, "reason", "cp")], failed_pair
    )
    assert evaluate_generalization(matrix, CHANCE, failed)["CC2"]["status"] == expected


def test_routes():
    def get_route(**statuses):
        return " ".join(
            list_routes({name: {"status": status} for name, status in statuses.items()})
        )

    assert "v3.5" in get_route(BB1="confirmed", BB2="confirmed")
    assert "withdrawn" in get_route(BB1="falsified") and "more seeds" in get_route(BB2="falsified")
    assert "monitor" in get_route(
        CC1="confirmed", CC2="confirmed", CC3="confirmed", CC4="confirmed"
    )
    assert "no route" in get_route(BB1="mixed", BB2="confirmed")
