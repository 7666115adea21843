"""The row norms under torch.compile, export, checkpointing, torch.func and in training."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normkit
from support import (
    ada_formula,
    ada_inputs,
    assert_differentiates_like,
    forward_backward,
    gated_formula,
    randn,
    residual_formula,
    rope_formula,
    same_bits,
    saved_by,
)


def all_functions(x, scale, shift, weight, bias, module=normkit):
    """Every row function, each with every operand."""
    cos, sin = torch.linspace(-1, 1, 4, dtype=torch.float32).view(2, 2)
    y = module.ada_layer_norm(module.layer_norm(x, x.shape[-1:], weight, bias), scale, shift)
    y = module.rms_norm(y, x.shape[-1:], weight, 1e-3).transpose(0, -2)
    y = module.norm_rope(y, cos, sin, weight, bias, norm="layer", rotary_dim=4).transpose(0, -2)
    y, total = module.residual_norm(x, y, shift, scale, shift, weight, bias)
    return module.gated_residual(total, y, scale)


FORMULAS = SimpleNamespace(
    ada_layer_norm=ada_formula,
    layer_norm=torch.nn.functional.layer_norm,
    rms_norm=torch.nn.functional.rms_norm,
    norm_rope=rope_formula,
    residual_norm=residual_formula,
    gated_residual=gated_formula,
)


def all_formulas(*tensors):
    return all_functions(*tensors, module=FORMULAS)


class Block(torch.nn.Module):
    def __init__(self, ada=normkit.ada_layer_norm, norm=normkit.nn.LayerNorm):
        super().__init__()
        self.ada, self.norm = ada, norm(16)
        self.modulation, self.mix = torch.nn.Linear(16, 32), torch.nn.Linear(16, 16)

    def forward(self, x):
        scale, shift = self.modulation(x.mean(1)).chunk(2, -1)
        return self.norm(x + self.mix(self.ada(x, scale, shift)))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiles_once_for_every_length():
    compiled = torch.compile(all_functions, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_differentiates_like(compiled, all_formulas, ada_inputs(2, 16, 48))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_differentiates_like(compiled, all_formulas, ada_inputs(2, 23, 48))


def test_compiles_broadcast_modulation():
    compiled = torch.compile(normkit.ada_layer_norm, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_differentiates_like(compiled, ada_formula, (randn(2, 5, 8), randn(8).half(), randn(1, 5, 8)))


@pytest.mark.parametrize("picks", ["samples", "tokens"])
def test_compiles_for_a_count_of_rows_that_depends_on_data(picks):
    def picking(function, mask):
        def run(x, scale, shift, weight, bias):
            if picks == "samples":
                x, scale, shift = x[mask], scale[mask], shift[mask]
            else:
                x = x[:, mask]
            y = function.ada_layer_norm(function.layer_norm(x, [8], weight), scale, shift)
            y, total = function.residual_norm(
                x, function.rms_norm(y, [8], weight), scale, x, shift, None, bias
            )
            y = function.norm_rope(y, x.detach().cos(), x.detach().sin(), weight)
            return getattr(function, "softmax", torch.softmax)(function.gated_residual(total, y, scale), -1)[
                ..., 0
            ].sum()

        return run

    mask = torch.zeros(3, dtype=torch.bool)
    compiled = torch.compile(picking(normkit, mask), backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (2, 1, 0):
            mask.copy_(torch.arange(3) < count)
            tensors, dy = ada_inputs(3, 3, 8), torch.ones(())
            results = (forward_backward(f, tensors, dy) for f in (compiled, picking(FORMULAS, mask)))
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("head", [8, 2048, 1026])
def test_compiles_for_views_of_such_rows(head):
    def run(function, qkv, table, mask):
        q = qkv[mask][:, :, 1].transpose(1, 2)
        return function.gated_residual(q, function.norm_rope(q, table, table)).sum(0)

    args = randn(3, 4, 3, 2, head), randn(4, head), torch.tensor([True, False, True])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(run, backend="eager", fullgraph=True)(normkit, *args)
    torch.testing.assert_close(compiled, run(FORMULAS, *args))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dynamo_stays_out_of_a_kernel_that_an_eager_fallback_calls(backend, mode):
    @torch.compiler.disable(recursive=False)
    def fallback(x, scale):
        return torch.ops.normkit.ada_layer_norm(x, scale)[0]

    graphs = []
    compiled = torch.compile(lambda *args: fallback(*args), backend=lambda gm, _: graphs.append(gm) or gm)
    with mode():
        x, scale, *_ = ada_inputs(2, 3, 8)
        assert torch.equal(compiled(x, scale), normkit.ada_layer_norm(x, scale))
    assert not graphs


@pytest.mark.long
def test_inductor_runs_the_backend_chosen_at_run_time():
    compiled = torch.compile(all_functions, fullgraph=True, dynamic=True)
    x, *rest = ada_inputs(2, 16, 48)
    tensors, dy = (x.mT.contiguous().mT, *rest), randn(2, 16, 48)
    for backend in ("cpu", "sim"):
        with normkit.use_backend(backend):
            assert same_bits(
                forward_backward(compiled, tensors, dy), forward_backward(all_functions, tensors, dy)
            )


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operators(strict):
    block = Block()
    tokens = {"x": {1: torch.export.Dim("tokens")}}
    program = torch.export.export(block, (randn(2, 5, 16),), dynamic_shapes=tokens, strict=strict)
    targets = {node.target for node in program.run_decompositions({}).graph.nodes}
    assert torch.ops.normkit.row_norm.default in targets
    x = randn(2, 9, 16)
    assert torch.equal(program.module()(x), block(x))


def test_export_of_every_function_serves_any_length():
    class Model(torch.nn.Module):
        def forward(self, x, scale, shift, weight, bias):
            return all_functions(x, scale, shift, weight, bias)

    shapes = [{1: torch.export.Dim("tokens", min=2)}, None, None, None, None]
    program = torch.export.export(Model(), ada_inputs(2, 5, 8), dynamic_shapes=shapes)
    assert {torch.ops.normkit.row_norm.default, torch.ops.normkit.norm_rope.default} <= {
        node.target for node in program.graph.nodes
    }
    tensors = ada_inputs(2, 9, 8)
    assert torch.equal(program.module()(*tensors), all_functions(*tensors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(backend, reentrant):
    block, x, dy = Block(), randn(2, 5, 16).requires_grad_(), randn(2, 5, 16)
    grads = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        block.zero_grad()
        with torch.autocast("cpu"):
            out = run(x)
        out.backward(dy)
        grads.append([parameter.grad for parameter in block.parameters()])
    assert same_bits(*grads)


def test_training_follows_pytorch(backend):
    theirs, ours = Block(ada_formula, torch.nn.LayerNorm), Block()
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    x, target = randn(2, 4, 6, 16)

    def losses(model):
        for _ in range(8):
            loss = (model(x) - target).square().mean()
            for parameter, grad in zip(
                model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
            ):
                parameter.data -= 0.5 * grad
            yield loss.item()

    expected = list(losses(theirs))
    assert expected[-1] < 0.7 * expected[0]
    assert list(losses(ours)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.vmap(f, (0, 0, 0, None, None)),
        lambda f: torch.func.grad(lambda *t: f(*t).sin().sum(), (0, 1, 2, 3, 4)),
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda *t: f(*t).sin().sum()),
    ],
    ids=["vmap", "grad", "jacfwd", "hessian"],
)
def test_torch_func(transform):
    tensors = ada_inputs(2, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(transform(all_functions)(*tensors), transform(all_formulas)(*tensors))


def test_a_tensor_that_outlives_its_transform_keeps_its_gradient():
    x, *rest = ada_inputs(2, 3, 4)
    escaped = []
    torch.func.grad(lambda t: escaped.append(t) or t.sum())(x.requires_grad_())
    ours, plain = (
        torch.autograd.grad(f(*escaped, *rest).sin().sum(), x) for f in (all_functions, all_formulas)
    )
    torch.testing.assert_close(ours, plain)


def test_batched_backward():
    x, *rest = ada_inputs(2, 3, 4)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, f=f: f(x, *rest), x, vectorize=True)
        for f in (all_functions, all_formulas)
    ]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_second_derivatives_of_every_operand(norm):
    def function(x, scale, shift, weight, bias):
        y = torch.ops.normkit.ada_layer_norm(x, scale, shift, weight, bias, norm=norm)[0]
        y = torch.ops.normkit.layer_norm_v3(y, weight, bias, 2, 2)[0].unflatten(-1, (2, 2))
        y = normkit.norm_rope(
            y, torch.tensor([0.6]), torch.tensor([0.8]), weight, norm=norm, across_heads=True
        )
        return all_functions(y.flatten(-2), scale, shift, weight, bias)

    tensors = [t.requires_grad_() for t in ada_inputs(2, 2, 4, dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_inference_mode(backend):
    tensors = ada_inputs(2, 3, 8)
    with torch.inference_mode():
        out = all_functions(*tensors)
    assert torch.equal(out, all_functions(*tensors))


def test_the_output_may_be_changed_in_place_but_the_input_may_not():
    leaf, scale, *_ = ada_inputs(2, 3, 8)
    x = leaf.requires_grad_() * 1
    normkit.ada_layer_norm(x, scale).mul_(2).sum().backward(retain_graph=True)
    out = normkit.ada_layer_norm(x, scale)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_backward_keeps_only_x_the_statistics_and_the_scale(backend):
    x, scale, shift, _, _ = (t.requires_grad_() for t in ada_inputs(2, 50, 64, dtype=torch.bfloat16))
    _, saved = saved_by(normkit.ada_layer_norm, x, scale, shift)
    assert sum(t.nbytes for t in saved) == x.nbytes + scale.nbytes + 2 * 100 * 4
    assert saved[0].data_ptr() == x.data_ptr()


def test_only_needed_gradients_are_asked_for():
    masks = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "normkit":
                masks.append(args[-1])
            return op(*args, **(kwargs or {}))

    tensors = ada_inputs(2, 3, 8)
    x, scale, shift, weight, bias = tensors
    scale.requires_grad_()
    y = normkit.norm_rope(normkit.residual_norm(x, x, shift, scale)[0], bias, bias, weight, bias)
    loss = normkit.gated_residual(y, y).sum()
    with Recorder():
        loss.backward()
    # An ungated residual hands its gradient on without a kernel.
    assert masks == [[True, False, False], [False, False, False, True, False, False, False]]


def test_the_jvp_of_a_jvp_of_a_float64_layer_norm():
    x, first, second = randn(3, 2, 8, dtype=torch.float64)

    def twice(function):
        return torch.func.jvp(lambda x: torch.func.jvp(function, (x,), (first,))[1], (x,), (second,))[1]

    expected = twice(lambda x: (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt())
    torch.testing.assert_close(twice(lambda x: normkit.layer_norm(x, 8)), expected)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "function",
    [lambda x: torch.ops.normkit.row_norm(x)[0], lambda x: normkit.layer_norm(x, 8)],
    ids=["op", "function"],
)
def test_a_tangent_that_a_compiled_graph_makes_is_kept(function, trains):
    def tangent_of(function, x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    x, tangent = randn(2, 8).requires_grad_(trains), randn(2, 8)
    expected = tangent_of(lambda x: torch.layer_norm(x, [8]), x, tangent)
    compiled = torch.compile(tangent_of, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(function, x, tangent), expected)
