"""Runs the example in each pattern's docstring."""

import doctest
import inspect

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate

import normkit
from normkit.patching.graph.backend import fuse_module
from normkit.patching.graph.fusion import SWEEPS
from normkit.patching.graph.lowering import Caution

SHAPES = {"x": (2, 5, 8), "y": (2, 5, 8), "scale": (2, 1, 8), "shift": (2, 1, 8), "weight": (8,)}
PATTERNS = {f"{p.__module__.rpartition('.')[2]}.{p.__name__}": p for _, patterns in SWEEPS for p in patterns}


def operand(name):
    if name in ("cos", "sin"):
        return torch.randn(5, 8)
    return torch.randint(8, (2, 5)) if name == "targets" else torch.randn(SHAPES[name], requires_grad=True)


def fused(function):
    """What became one operator, once the values and gradients have been seen to be the stock ones."""
    findings = []

    def backend(graph, inputs):
        findings.extend(fuse_module(graph, lambda _: frozenset(), Caution.of(graph, inputs, False)))
        return graph.forward

    def results(run):
        torch.manual_seed(0)
        operands = [operand(name) for name in inspect.signature(function).parameters]
        backpropagate(output := run(*operands))
        return output, [given.grad for given in operands]

    torch.testing.assert_close(
        results(torch.compile(function, backend=backend, fullgraph=True)), results(function)
    )
    return [finding.fused_as or finding.obstacle for finding in findings]


def turn(a, b, cos, sin):
    return a * cos - b * sin, a * sin + b * cos


def rotate(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


@pytest.mark.parametrize("name", [name for name in PATTERNS if "npu_" not in name])
def test_example(name):
    names = {"torch": torch, "F": F, "normkit": normkit, "fused": fused, "turn": turn, "rotate": rotate}
    test = doctest.DocTestParser().get_doctest(
        PATTERNS[name].__doc__, {**names, "__name__": __name__}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=pytest.fail, clear_globs=False)
    assert attempted > failed == 0
