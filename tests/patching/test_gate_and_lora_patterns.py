"""The graph pass on gates and on the glue of low-rank adapters: what it takes, and what it must leave."""

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate
from transformers.activations import NewGELUActivation

from normkit.patching.graph.backend import fuse_module
from normkit.patching.graph.lowering import Caution

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

SILU, SCALED, UNCAST = "x * silu(gate)", "linear(x * factor)", "linear(x)"


def run(function, *operands, autocast=False):
    """The results and the gradients, and last what the random stream gives next."""
    torch.manual_seed(0)
    leaves = [tensor.clone().requires_grad_() for tensor in operands]
    with torch.autocast("cpu", enabled=autocast):
        output = function(*leaves)
    backpropagate(output)
    return [output, *(leaf.grad for leaf in leaves), torch.rand(1)]


def traced(function, dynamic=False, skip=()):
    """The function after the pass, and lists that fill with its sites and its graphs."""
    sites, graphs = [], []

    def backend(graph, inputs):
        findings = fuse_module(graph, lambda _: frozenset(skip), Caution.of(graph, inputs, False))
        sites.extend(finding.fused_as or f"left {finding.what}" for finding in findings)
        graphs.append(graph.code)
        return graph.forward

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), sites, graphs


def gated_norm(x, gate, weight):
    rows = x.float()
    normed = weight * (rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return (normed * F.silu(gate.float())).to(x.dtype)


def gate_changed_before_the_product(x, gate, _):
    gate = gate.clone()
    activated = gate.sigmoid()
    gate.zero_()
    return x * activated


def gate_changed_after_the_product(x, gate, _):
    gate = gate.clone()
    return x * gate.sigmoid() + gate.add_(1)


def activated_without_gradients(x, gate, _):
    with torch.no_grad():
        activated = F.silu(gate)
    return x * activated


GATES = {
    "gated norm": (gated_norm, ["norm(x) * silu(gate)"]),
    "halves, gate last": (lambda x, *_: x[..., :4] * F.silu(x[..., 4:]), [SILU]),
    "neighbours": (lambda x, *_: x[..., ::2] * F.silu(x[..., 1::2]), [SILU]),
    "not all of the channels": (lambda x, *_: x[..., :3] * F.silu(x[..., 3:6]), [SILU]),
    "transposed": (lambda x, gate, _: x.mT * F.silu(gate.mT), [SILU]),
    "silu written out": (lambda x, gate, _: gate * gate.sigmoid() * x, [SILU]),
    "gelu written out": (
        lambda x, gate, _: NewGELUActivation.forward(None, gate) * x,
        ["x * gelu_tanh(gate)"],
    ),
    "layer norm": (lambda x, gate, w: F.layer_norm(x, [8], w) * F.silu(gate), ["norm(x) * scale"]),
    "changed afterwards": (gate_changed_after_the_product, ["x * sigmoid(gate)"]),
    "another cubic": (lambda x, g, _: 0.5 * g * (1 + torch.tanh(0.8 * (g + 0.044715 * g**3))) * x, []),
    "a gate that broadcasts": (lambda x, gate, _: x * gate[..., :1].sigmoid(), []),
    "exact gelu": (lambda x, gate, _: x * F.gelu(gate), ["left gate"]),
    "float64": (lambda x, gate, _: x.double() * F.silu(gate.double()), ["left gate"]),
    "in place": (lambda x, gate, _: x * F.silu(gate.clone(), inplace=True), ["left gate"]),
    "activation read again": (lambda x, gate, _: torch.maximum(x * (a := F.silu(gate)), a), ["left gate"]),
    "changed before": (gate_changed_before_the_product, ["left gate"]),
    "without gradients": (activated_without_gradients, ["left gate"]),
}


def gate_operands(dtype=torch.float32):
    torch.manual_seed(1)
    return *torch.randn(2, 3, 5, 8, dtype=dtype), torch.randn(8, dtype=dtype)


@pytest.mark.parametrize("name", GATES)
def test_gates_and_their_near_misses(name):
    function, expected = GATES[name]
    ours, sites, _ = traced(function)
    results, stock = run(ours, *gate_operands()), run(function, *gate_operands())
    torch.testing.assert_close(results, stock)
    assert results[0].stride() == stock[0].stride()
    assert sites == expected


@pytest.mark.parametrize("name", ["gated norm", "halves, gate last"])
def test_a_gate_has_the_same_bits_for_symbolic_sizes_and_without_gradients(name):
    function, operands = GATES[name][0], gate_operands(torch.bfloat16)
    (static, _, _), (symbolic, sites, graphs) = traced(function), traced(function, dynamic=True)
    output = run(symbolic, *operands)[0]
    with torch.no_grad():
        assert torch.equal(static(*operands), output)
    torch.testing.assert_close(output, function(*operands), rtol=0.02, atol=0.02)
    assert sites == GATES[name][1]
    assert ".to(" not in graphs[0]
    assert "slice" not in graphs[0]


def test_no_gradient_goes_round_a_half_that_is_returned():
    def function(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up, gate

    x = gate_operands()[0].requires_grad_()
    ours, sites, _ = traced(function)
    grads = [torch.autograd.grad(out.sum(), gate) for out, gate in (ours(x), function(x))]
    torch.testing.assert_close(*grads)
    assert sites == [SILU]


def adapter(x, down, up, factor=2.0, dropout=0.0):
    wide = F.dropout(x.float(), dropout) if dropout else x.float()
    return (x + F.linear(F.linear(wide, down), up) * factor).to(x.dtype)


def changed_after_the_adapter(x, down, up):
    x = x.clone()
    return F.linear(x.float(), down).sum(-1, keepdim=True) + x.add_(1)


def scaled_outside_autocast(x, down, up):
    with torch.autocast("cpu"):
        wide = x.float().sin() @ down.T @ up.T
    return wide * 2


def read_unscaled_too(x, down, up):
    wide = x.float() @ down.T @ up.T
    return torch.maximum(wide * 2, wide)


# With a factor of 2 the results have the stock bits. Each has whether it runs under autocast.
ADAPTERS = {
    "autocast": (adapter, True, [UNCAST, SCALED]),
    "float32 products stay float32": (adapter, False, [SCALED]),
    "dropout": (lambda *operands: adapter(*operands, dropout=0.5), True, ["left lora", SCALED]),
    "autocast ends before the factor": (scaled_outside_autocast, False, []),
    "x changes later": (changed_after_the_adapter, True, []),
    "read unscaled too": (read_unscaled_too, False, []),
    "a bias": (lambda x, down, up: F.linear(x.float() @ down.T, up, down[0]) * 2, False, []),
    "a narrow result": (lambda x, down, up: (x.float() @ (up @ down) @ up) * 2, False, []),
    "float16": (lambda x, down, up: x.half() @ up.half() @ down.half() * 2, False, ["left lora"]),
}


def adapter_operands():
    torch.manual_seed(1)
    return torch.randn(3, 5, 8, dtype=torch.bfloat16), torch.randn(2, 8), torch.randn(8, 2)


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_and_their_near_misses_have_the_stock_bits(name):
    function, autocast, expected = ADAPTERS[name]
    ours, sites, _ = traced(function)
    results, stock = (run(f, *adapter_operands(), autocast=autocast) for f in (ours, function))
    torch.testing.assert_close(results, stock, rtol=0, atol=0)
    assert sites == expected


def test_a_symbolic_factor_is_moved_too():
    ours, sites, _ = traced(adapter, dynamic=True)
    with torch.autocast("cpu"):
        for factor in (2.0, 0.25):
            assert torch.equal(ours(*adapter_operands(), factor), adapter(*adapter_operands(), factor))
    assert set(sites) == {UNCAST, SCALED}


def test_an_adapter_trains_on_an_input_that_was_made_in_inference_mode():
    x, *weights = adapter_operands()
    with torch.inference_mode():
        x = x.clone()
    ours, sites, _ = traced(lambda *weights: adapter(x, *weights))
    stock = run(lambda *weights: adapter(x, *weights), *weights, autocast=True)
    torch.testing.assert_close(run(ours, *weights, autocast=True), stock, rtol=0, atol=0)
    assert sites == [UNCAST, SCALED]


def test_each_kind_can_be_skipped():
    for kind, left in (("gate", [SCALED]), ("lora", [SILU])):
        ours, sites, _ = traced(lambda x, *weights: adapter(x, *weights) * F.silu(x), skip=[kind])
        ours(*adapter_operands())
        assert sites == left
