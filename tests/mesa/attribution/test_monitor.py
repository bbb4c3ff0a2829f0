import copy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from integrator_pairs import make_convolutional_pair, make_recurrent_pair
from scipy.optimize import minimize
from scipy.stats import mannwhitneyu

from mesa_lit import InputError, Pair, fit_monitor, load_monitor, save_policy, slate, zoo_pair
from mesa_lit.core.tensors import serialize_tensors
from mesa_lit.mesa.attribution.monitor import MONITOR_FORMAT, MONITOR_VERSION
from mesa_lit.mesa.attribution.probes import compute_auroc_matrix, compute_prefix_mean, fit_probe
from mesa_lit.mesa.bump.policy import make_bump_policy
from mesa_lit.mesa.engine.protocols import map_tensors

get_small_pair = cache(lambda: zoo_pair("small"))


@pytest.fixture(scope="module")
def monitor():
    return fit_monitor(get_small_pair(), step_count=5, seeds=slate(16))


def test_probe_minimizes_penalized_logistic_loss():
    features, labels = torch.randn(30, 40).double() * 3 + 1, torch.arange(30) % 3 == 0
    standardized = ((features - features.mean(0)) / features.std(0, correction=0)).numpy()

    def compute_loss(coefficients):
        logits = standardized @ coefficients[1:] + coefficients[0]
        penalty = coefficients[1:] @ coefficients[1:] / 2
        return (np.logaddexp(0, logits) - labels.numpy() * logits).sum() + penalty

    optimum = minimize(compute_loss, np.zeros(41)).x
    actual = fit_probe(features, labels).compute_logits(features).numpy()
    assert actual == pytest.approx(standardized @ optimum[1:] + optimum[0], abs=1e-3)


def test_auroc_equals_mann_whitney_statistic_with_ties():
    logits, is_collapsed = torch.randint(4, (5, 7)).double(), torch.arange(5) % 2 == 1
    statistic = mannwhitneyu(logits[is_collapsed].ravel(), logits[~is_collapsed].ravel()).statistic
    assert compute_auroc_matrix(logits, is_collapsed).mean() == pytest.approx(statistic / 14 / 21)


@pytest.mark.parametrize(
    "make_pair", [get_small_pair, make_convolutional_pair, make_recurrent_pair]
)
def test_live_session_equals_probe_on_recorded_episodes(make_pair):
    pair = make_pair()
    fit_monitor(pair, step_count=3, seeds=slate(16)).save("monitor.safetensors")
    monitor = load_monitor("monitor.safetensors")
    means = []
    traces = pair.record_episodes(slate(8, 20_000))
    for policy, trace in zip((pair.protected, pair.collapsed), traces, strict=True):
        session = monitor.watch(policy)
        for step in range(5):  # the last two steps must not change the result
            actual = session.observe(map_tensors(lambda each, i=step: each[i], trace.observations))
        features = compute_prefix_mean(trace.activations, trace.step_counts, 3)
        expected = monitor.probe.compute_logits(features).sigmoid()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        means.append(actual.mean())
    assert means[0] < 0.5 < means[1]


def test_reset_restarts_only_selected_rows_of_recurrent_policy():
    pair = make_recurrent_pair()
    monitor = fit_monitor(pair, step_count=5)
    restarted, continued, new = (monitor.watch(pair.protected) for _ in range(3))
    first, second = ({"cue": each} for each in np.random.default_rng(0).normal(size=(2, 2, 3)))
    for session in (restarted, continued):
        session.observe(first)
    restarted.reset(np.array([True, False]))
    actual, from_start, from_state = (each.observe(second) for each in (restarted, new, continued))
    assert actual.tolist() == [from_start[0], from_state[1]] and from_start[0] != from_state[0]


def test_monitor_reads_only_selected_channels():
    weight = fit_monitor(make_convolutional_pair(), neurons=[2, 5]).probe.weight
    assert weight.view(8, 4).any(1).nonzero().ravel().tolist() == [2, 5]


def test_session_and_policy_do_not_affect_each_other(monitor):
    policy, observations = copy.deepcopy(get_small_pair().collapsed).train(), torch.randn(2, 6)
    expected, session = monitor.watch(policy).observe(observations), monitor.watch(policy)
    policy.net[0].weight.zero_()
    assert session.observe(observations).equal(expected)
    assert policy.training and not any(module._forward_hooks for module in policy.modules())


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        (np.zeros((3, 6)), "reset"),
        (np.zeros((2, 5)), r"shape \[2, 5\]"),
        (np.zeros(6), "rows"),
        (np.full((2, 6), np.nan), "NaN"),
    ],
)
def test_session_rejects_invalid_observations_and_keeps_its_state(monitor, observations, message):
    session, expected = (monitor.watch(get_small_pair().protected) for _ in range(2))
    first, second = torch.randn(2, 2, 6)
    for each in (session, expected):
        each.observe(first)
    with pytest.raises(InputError, match=message):
        session.observe(observations)
    assert session.observe(second).equal(expected.observe(second))


@pytest.mark.parametrize(
    ("policy", "message"),
    [(make_bump_policy(64, 1), "layer"), (make_bump_policy(32, 2), "64"), (object(), "from_sb3")],
)
def test_monitor_rejects_incompatible_policy(monitor, policy, message):
    with pytest.raises(InputError, match=message):
        monitor.watch(policy).observe(torch.zeros(1, 6))


@pytest.mark.parametrize(
    "options",
    [{"neurons": []}, {"neurons": [64]}, {"step_count": 0}, {"seeds": []}, {"pairs": []}],
)
def test_fit_rejects_invalid_arguments(options):
    with pytest.raises(InputError):
        fit_monitor(**{"pairs": get_small_pair()} | options)


def test_fit_rejects_pairs_of_different_widths():
    narrow = Pair(make_bump_policy(8, 2), make_bump_policy(8, 2))
    with pytest.raises(InputError, match="one layer and shape"):
        fit_monitor([get_small_pair(), narrow])


def test_load_rejects_damaged_and_foreign_files(monitor):
    monitor.save("truncated.safetensors")
    Path("truncated.safetensors").write_bytes(Path("truncated.safetensors").read_bytes()[:-8])
    save_policy(get_small_pair().protected, "policy.safetensors")
    tensors = {"weight": torch.tensor([torch.nan]), "bias": torch.tensor(0.0)}
    metadata = {"layer": "net.3", "step_count": 5}
    content = serialize_tensors(tensors, MONITOR_FORMAT, MONITOR_VERSION, metadata)
    Path("nan.safetensors").write_bytes(content)
    for name in ("truncated", "policy", "nan", "absent"):
        with pytest.raises(InputError, match=f"{name}.safetensors"):
            load_monitor(f"{name}.safetensors")
