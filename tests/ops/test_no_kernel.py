"""The functions take what PyTorch's take, and hand PyTorch what has no kernel."""

import io
import itertools
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import normkit
from support import ada_formula, gated_formula, randn, residual_formula, rope_formula

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The PyTorch API of")


class Everything(nn.Module):
    """Each public function and module."""

    def __init__(self):
        super().__init__()
        self.layer, self.rms = normkit.nn.LayerNorm(8), normkit.nn.RMSNorm(8, eps=1e-3)
        self.ada = normkit.nn.AdaLayerNorm(8, elementwise_affine=True, norm="rms")
        self.table = nn.Parameter(torch.empty(2, 5, 4), requires_grad=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        y = self.ada(self.rms(self.layer(x)), scale)
        y = normkit.ada_layer_norm(y, scale, x, scale_offset=0.5)
        y = normkit.norm_rope(y, self.table[0], self.table[1], self.rms.weight, interleaved=False)
        y = normkit.gated_activation(
            torch.cat([x, normkit.gated_rms_norm(y, x, self.rms.weight)], -1), None, "gelu_tanh"
        )
        y, total = normkit.residual_norm(x, y, scale, scale, eps=1e-2)
        return normkit.gated_residual(normkit.softmax(y), normkit.log_softmax(total, 1), scale)

    def expected(self, x, scale):
        y = functional.rms_norm(
            functional.layer_norm(x, [8], *self.layer.parameters()), [8], self.rms.weight, 1e-3
        )
        y = ada_formula(
            ada_formula(y, scale, None, *self.ada.parameters(), norm="rms"), scale, x, scale_offset=0.5
        )
        y = rope_formula(y, *self.table, self.rms.weight, interleaved=False)
        y = (
            functional.rms_norm(y, [8], self.rms.weight, 1e-6)
            * functional.silu(x)
            * functional.gelu(x, approximate="tanh")
        )
        y, total = residual_formula(x, y, scale, scale, eps=1e-2)
        return gated_formula(y.softmax(-1), total.log_softmax(1), scale)


def saved_and_loaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "normkit::" not in str(loaded.inlined_graph)
    return loaded


def through_onnx(model, inputs):
    from onnx.reference import ReferenceEvaluator

    if torch.__version__ < "2.9":
        pytest.skip("there, a module cannot tell an export to ONNX with dynamo=True from torch.export")
    exported = torch.onnx.export(model.eval(), inputs, dynamo=True, verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    evaluator = ReferenceEvaluator(exported)
    return lambda x, scale: torch.from_numpy(evaluator.run(None, {"x": x.numpy(), "scale": scale.numpy()})[0])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, inputs: saved_and_loaded(torch.jit.script(model)),
        lambda model, inputs: saved_and_loaded(torch.jit.trace(model, inputs)),
        lambda model, inputs: torch.fx.symbolic_trace(model),
        through_onnx,
    ],
    ids=["script", "trace", "fx", "onnx"],
)
def test_a_model_converts_as_a_stock_one_does(convert):
    model = Everything()
    converted = convert(model, (randn(2, 5, 8), randn(2, 8)))
    inputs = randn(2, 5, 8), randn(2, 8)
    torch.testing.assert_close(converted(*inputs), model.expected(*inputs), rtol=1e-4, atol=1e-4)


def disabled(model, inputs):
    return mock.patch.dict(os.environ, NORMKIT_DISABLE="1")(lambda *args: model(*args))


CHECKED = {
    "fx": lambda model, inputs: torch.fx.symbolic_trace(model),
    "trace": lambda model, inputs: lambda *args: torch.jit.trace(model, args)(*args),
    "disabled": disabled,
}
PLAIN = {**CHECKED, "script": lambda model, inputs: torch.jit.script(model)}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("way", PLAIN)
def test_the_plain_formula_is_as_strict_as_the_operator(way, norm):
    x, scale = randn(1, 3, 8), randn(1, 8)
    converted = PLAIN[way](normkit.nn.AdaLayerNorm(8, norm=norm), (x, scale))
    x[0, 0] *= 1e20
    assert converted(x, scale).isnan().all(-1).tolist() == [[True, False, False]]
    with pytest.raises(ValueError, match="scale must be") if way in CHECKED else pytest.raises(RuntimeError):
        converted(x, randn(3, 8))


def test_disabled_calls_reach_no_operator_and_no_kernel(monkeypatch):
    model, inputs = Everything(), (randn(2, 5, 8), randn(2, 8))
    model(*inputs)
    monkeypatch.setenv("NORMKIT_DISABLE", "1")
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(*inputs), model.expected(*inputs), rtol=1e-4, atol=1e-4)
    assert not [event.name for event in profile.events() if event.name.startswith("normkit::")]
    assert "normkit" not in torch.export.export(model, inputs, strict=True).graph_module.code
    with normkit.simulate() as run:
        torch.ops.normkit.row_norm(inputs[0])
    assert not run.launches
    with pytest.raises(ValueError, match="cos must be"):
        normkit.norm_rope(inputs[0], torch.ones(5, 1), torch.ones(5, 1))


def test_disabled_calls_take_and_refuse_what_the_others_do(monkeypatch):
    x, head, targets = randn(3, 8), randn(5, 8), torch.tensor([0, 1, 4])

    def results():
        with pytest.raises(ValueError, match="targets must be from 0 to 7"):
            normkit.cross_entropy(x, targets + 4)
        with pytest.raises(TypeError, match="temperature gets no gradient"):
            normkit.token_log_probs(x, targets, temperature=torch.tensor(2.0, requires_grad=True))
        dtypes = itertools.product([torch.float32, torch.bfloat16, torch.float16], repeat=3)
        norms = [normkit.layer_norm(x.to(a), 8, head[0].to(b), head[1].to(c)) for a, b, c in dtypes]
        return normkit.linear_log_probs(x.bfloat16(), head, targets), norms

    expected = results()
    monkeypatch.setenv("NORMKIT_DISABLE", "1")
    torch.testing.assert_close(results(), expected)


def nested(layout):
    return torch.nested.nested_tensor([randn(2, 8), randn(5, 8)], layout=layout)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize(
    "function",
    [normkit.nn.LayerNorm(8), normkit.softmax, lambda x: normkit.gated_residual(x, x)],
    ids=["layer_norm", "softmax", "gated_residual"],
)
def test_nested_sequences_get_their_own_results(layout, function):
    x = nested(layout)
    torch.testing.assert_close(function(x).unbind(), [function(rows) for rows in x.unbind()])


def test_jagged_sequences_in_the_other_norms():
    x, scale = nested(torch.jagged), randn(2, 8)
    torch.testing.assert_close(normkit.rms_norm(x, 8).values(), functional.rms_norm(x.values(), [8]))
    expected = [ada_formula(*pair) for pair in zip(x.unbind(), scale, strict=True)]
    torch.testing.assert_close(normkit.ada_layer_norm(x, scale).unbind(), expected)


def test_float64_gets_pytorchs_own_kernels():
    x, weight = randn(3, 8, dtype=torch.float64).requires_grad_(), randn(8, dtype=torch.float64)
    for name, args in (("layer_norm", ([8], weight)), ("rms_norm", ([8], weight)), ("softmax", (-1,))):
        ours, theirs = (getattr(module, name)(x, *args) for module in (normkit, functional))
        assert torch.equal(ours, theirs)
        assert ours.grad_fn.name() == theirs.grad_fn.name()


def test_a_subclass_with_operators_of_its_own():
    x = torch.masked.masked_tensor(randn(2, 4), torch.tensor([[True, False, True, True]] * 2))
    with normkit.use_backend("sim"):
        torch.testing.assert_close(normkit.softmax(x).to_tensor(0), torch.softmax(x, -1).to_tensor(0))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("given", "asked"),
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.int64, torch.float64),
    ],
    ids=str,
)
def test_softmax_takes_a_dtype(backend, name, given, asked):
    x = randn(2, 5, 3, dtype=given, std=2)
    expected = getattr(torch, name)(x.to(asked).double(), 1).to(asked)
    torch.testing.assert_close(getattr(normkit, name)(x, 1, dtype=asked), expected)


def test_numpy_scalars_are_numbers(backend):
    x, eps, eight = randn(2, 5, 8), np.float32(0.25), np.int64(8)
    cos, sin = randn(2, 2)
    for actual, expected in [
        (normkit.softmax(x, np.int32(1)), x.softmax(1)),
        (normkit.layer_norm(x, (eight,), eps=eps), functional.layer_norm(x, (8,), eps=0.25)),
        (normkit.nn.LayerNorm(eight, eps)(x), functional.layer_norm(x, (8,), eps=0.25)),
        (normkit.rms_norm(x, eight, eps=torch.tensor(0.25)), functional.rms_norm(x, (8,), eps=0.25)),
        (
            normkit.nn.AdaLayerNorm(eight, eps, scale_offset=eps)(x, x),
            ada_formula(x, x, eps=0.25, scale_offset=0.25),
        ),
        (normkit.residual_norm(x, x, eps=eps)[0], functional.layer_norm(2 * x, (8,), eps=0.25)),
        (
            normkit.norm_rope(x, cos, sin, eps=eps, interleaved=np.False_, rotary_dim=np.int64(4)),
            rope_formula(x, cos, sin, eps=0.25, interleaved=False, rotary_dim=4),
        ),
    ]:
        torch.testing.assert_close(actual, expected)
