"Each private torch call against its public fallback."

import re

import pytest
import torch
from conftest import ROOT

from mesa_lit.core import torch_private


def assert_fallback_agrees(monkeypatch, flag, compute):
    torch.manual_seed(0)
    expected = compute()
    monkeypatch.setattr(torch_private, flag, False)
    torch.manual_seed(0)
    torch.testing.assert_close(compute(), expected)


@pytest.mark.parametrize("activation", ["none", "relu", "sigmoid", "tanh"])
@pytest.mark.parametrize("row_count", [0, 1, 48])
def test_fused_linear_matches_fallback(monkeypatch, activation, row_count):
    def compute():
        inputs = torch.randn(8, row_count).T
        weight = torch.randn(8, 5).T
        bias = torch.randn(10)[::2]
        return [
            torch_private.fused_linear(inputs, weight, each, activation) for each in (bias, None)
        ]

    monkeypatch.setattr(torch_private, "USE_ONEDNN", torch.backends.mkldnn.is_available())
    assert_fallback_agrees(monkeypatch, "USE_ONEDNN", compute)


def test_packed_weight_matches_fallback(monkeypatch):
    def compute():
        weight = torch_private.pack_weight(torch.randn(8, 5).T)
        return torch_private.fused_linear(torch.randn(48, 8), weight, None)

    monkeypatch.setattr(torch_private, "USE_ONEDNN", torch.backends.mkldnn.is_available())
    assert_fallback_agrees(monkeypatch, "USE_ONEDNN", compute)


def test_fused_linear_propagates_gradients():
    inputs, weight = torch.randn(16, 8, requires_grad=True), torch.randn(5, 8)
    torch_private.fused_linear(inputs, weight, None).sum().backward()
    torch.testing.assert_close(inputs.grad, weight.sum(0).expand(16, 8))


def test_adamw_matches_fallback(monkeypatch):
    def compute():
        parameters, first, second = ([torch.ones(3, 2), torch.ones(4)] for _ in range(3))
        for step in torch.arange(1.0, 5):
            gradients = [torch.randn(2, 3).T, torch.randn(4)]
            torch_private.apply_adamw_(parameters, gradients, first, second, step, 0.1, 0.01)
        return parameters, first, second

    assert_fallback_agrees(monkeypatch, "HAS_FUSED_ADAMW", compute)


def test_foreach_matches_fallback(monkeypatch):
    def compute():
        tensors = [torch.randn(3, 2), torch.randn(4)]
        torch_private.multiply_tensors_(tensors, [torch.randn(3, 1), torch.randn(4)])
        torch_private.multiply_tensors_(tensors, 0.5)
        torch_private.add_tensors_(tensors, [torch.randn(3, 2), torch.randn(4)], alpha=-2)
        return tensors

    assert_fallback_agrees(monkeypatch, "HAS_FOREACH", compute)


def test_tanh_backward_matches_fallback(monkeypatch):
    def compute():
        gradient = torch.randn(5)
        torch_private.apply_tanh_backward_(gradient, torch.randn(5).tanh())
        return gradient

    assert_fallback_agrees(monkeypatch, "HAS_TANH_BACKWARD", compute)


def test_no_other_module_makes_private_torch_calls():
    pattern = re.compile(r"\btorch(\.\w+)*\.(_[a-zA-Z]|ops\b)")
    paths = [path for path in (ROOT / "mesa_lit").rglob("*.py") if pattern.search(path.read_text())]
    assert [path.name for path in paths] == ["torch_private.py"]
