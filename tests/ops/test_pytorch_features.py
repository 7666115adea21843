"""The row norms under torch.compile, export, checkpointing, torch.func and in training."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normkit
from support import ada_formula, ada_inputs, assert_differentiates_like, forward_backward, randn, same_bits


def both_norms(x, scale, shift, weight, bias, ada=normkit.ada_layer_norm, plain=normkit.layer_norm):
    return ada(plain(x, x.shape[-1:], weight, bias), scale, shift)


def both_formulas(*tensors):
    return both_norms(*tensors, ada=ada_formula, plain=torch.nn.functional.layer_norm)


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


def test_compiles_once_for_every_length(backend):
    compiled = torch.compile(both_norms, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_differentiates_like(compiled, both_formulas, ada_inputs(2, 16, 48))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_differentiates_like(compiled, both_formulas, ada_inputs(2, 23, 48))


def test_compiles_broadcast_modulation():
    compiled = torch.compile(normkit.ada_layer_norm, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_differentiates_like(compiled, ada_formula, (randn(2, 5, 8), randn(8).half(), randn(1, 5, 8)))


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


def test_inductor_runs_the_backend_chosen_at_run_time():
    compiled = torch.compile(both_norms, fullgraph=True, dynamic=True)
    x, *rest = ada_inputs(2, 16, 48)
    tensors, dy = (x.mT.contiguous().mT, *rest), randn(2, 16, 48)
    for backend in ("cpu", "sim"):
        with normkit.use_backend(backend):
            assert same_bits(
                forward_backward(compiled, tensors, dy), forward_backward(both_norms, tensors, dy)
            )


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operators(strict):
    block = Block()
    tokens = {"x": {1: torch.export.Dim("tokens")}}
    program = torch.export.export(block, (randn(2, 5, 16),), dynamic_shapes=tokens, strict=strict)
    targets = {node.target for node in program.run_decompositions({}).graph.nodes}
    assert {torch.ops.normkit.ada_layer_norm.default, torch.ops.normkit.layer_norm_v3.default} <= targets
    x = randn(2, 9, 16)
    assert torch.equal(program.module()(x), block(x))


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
    torch.testing.assert_close(transform(both_norms)(*tensors), transform(both_formulas)(*tensors))


def test_a_tensor_that_outlives_its_transform_keeps_its_gradient():
    x, *rest = ada_inputs(2, 3, 4)
    escaped = []
    torch.func.grad(lambda t: escaped.append(t) or t.sum())(x.requires_grad_())
    ours, plain = (
        torch.autograd.grad(f(*escaped, *rest).sin().sum(), x) for f in (both_norms, both_formulas)
    )
    torch.testing.assert_close(ours, plain)


def test_batched_backward():
    x, *rest = ada_inputs(2, 3, 4)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, f=f: f(x, *rest), x, vectorize=True)
        for f in (both_norms, both_formulas)
    ]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_second_derivatives_of_every_operand(norm):
    def function(x, scale, shift, weight, bias):
        return normkit.ada_layer_norm(
            normkit.layer_norm(x, 4, weight, bias), scale, shift, weight, bias, norm=norm
        )

    tensors = [t.requires_grad_() for t in ada_inputs(2, 2, 4, dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_inference_mode(backend):
    tensors = ada_inputs(2, 3, 8)
    with torch.inference_mode():
        out = both_norms(*tensors)
    assert torch.equal(out, both_norms(*tensors))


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
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        normkit.ada_layer_norm(x, scale, shift)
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
    tensors[3].requires_grad_()
    loss = both_norms(*tensors).sum()
    with Recorder():
        loss.backward()
    assert masks == [[True, False, False, False, False], [False, True, False]]
