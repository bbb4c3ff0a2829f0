import pytest

from mesa_lit.core.statistics import Estimate
from mesa_lit.mesa.controls.rules import RULES, evaluate_rule

CASES = {  # an estimate that survives, one that does not, and the second again without power
    **dict.fromkeys(
        ["random_sets", "random_subspace"], [(0.049, 0, 1), (0.56, 0.05, 1), (0.56, 0.01, 1)]
    ),
    **dict.fromkeys(
        ["held_out", "earlier_layer", "other_ablation", "steady_set"],
        [(0.15, 0.06, 0.3), (0.049, 0, 0.1), (0.049, -0.2, 0.3)],
    ),
    **dict.fromkeys(["stability", "identity"], [(0.3, 0.2, 0.4), (0.1, 0, 0.2), (0.1, 0, 0.4)]),
    "coverage": [(0.9, 0.85, 1), (0.7, 0.6, 0.8), (0.7, 0.4, 0.95)],
    "disjoint": [(0.1, 0, 0.2), (0.3, 0.25, 0.35), (0.3, 0.1, 0.5)],
    "readout_ranking": [(0.49, 0.3, 0.6), (0.8, 0.7, 0.9), (0.8, 0.2, 1)],
    "action_bias": [(0.2, 0.01, 0.4), (-0.1, -0.2, 0), (-0.1, -0.3, 0.1)],
    "illusion": [(0.8, 0.7, 0.9), (0.4, 0.3, 0.5), (0.4, 0, 0.9)],
    "steady_patch": [(0.7, 0.51, 0.9), (0.3, 0.1, 0.49), (0.3, 0, 0.6)],
    "cliff": [(0.6, 0.5, 0.7), (0.3, 0.2, 0.4), (0.3, 0, 0.8)],
}


@pytest.mark.parametrize("rule", RULES)
def test_rule_outcomes(rule):
    estimates = [Estimate(*each) for each in CASES[rule]]
    assert [evaluate_rule(rule, [each], []) for each in estimates] == [
        "survives",
        "does not survive",
        "unclear",
    ]
    assert evaluate_rule(rule, estimates[:2], []) == "does not survive"
    assert evaluate_rule(rule, estimates[:1], ["no contrast"]) == "not_evaluable"


def test_wide_interval_does_not_survive_on_its_value():
    assert evaluate_rule("stability", [Estimate(0.31, 0.03, 0.78)], []) == "unclear"
