"""The native call path on CPU tensors: the Python path's bits, and its answer to anything unusual."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normkit
from both_paths import OPS, ROW_CALLS, assert_paths_agree, assert_spoilt_calls_agree, functions, python_calls
from normkit import native
from normkit.tools.cases import CASES


@pytest.fixture(autouse=True, scope="module")
def _loaded():
    native.build_now()
    native.load("cpu")
    assert native.status("cpu") is None


def operands():
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (2, 3, 8), (2, 8), (2, 8))]


def block(x, y, gate, scale):
    out, total = normkit.residual_norm(x, y, gate, scale)
    table = torch.linspace(-1, 1, 8)
    return normkit.norm_rope(out, table, table) * normkit.layer_norm(total, 8)


def on_both_paths(function):
    actual = function()
    with native.paused():
        return actual, function()


@pytest.mark.parametrize("make_call", [*ROW_CALLS, functions], ids=lambda function: function.__name__)
def test_outputs_saved_tensors_and_gradients_have_the_python_paths_bits(make_call):
    for seed in range(150):
        assert_paths_agree(make_call, seed)


def test_every_public_function_stays_out_of_the_python_kernels():
    x, y, gate, scale = operands()
    with python_calls() as calls:
        total = normkit.gated_residual(block(x, y, gate, scale), y, gate)
        normkit.rms_norm(normkit.ada_layer_norm(total, scale), (8,)).sum().backward()
        with torch.inference_mode():
            assert block(x, y, gate, scale).is_inference()
    assert calls == []


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.operator.declaration.cpu_kernel], ids=lambda case: case.name
)
def test_a_spoilt_argument_gets_the_python_paths_answer(case):
    assert_spoilt_calls_agree(case, range(40))


def test_a_view_that_outreaches_its_storage_is_refused():
    flat = torch.ones(64)
    weight = flat[56:]
    flat.untyped_storage().resize_(63 * 4)
    with pytest.raises(ValueError, match="storage"):
        normkit.layer_norm(torch.ones(2, 8), 8, weight)


def test_lazy_negation_and_tables_that_need_a_gradient_are_left_to_python():
    x, table = torch.randn(3, 8), torch.randn(3, 4, dtype=torch.complex64)
    assert table.conj().imag.is_neg()
    negated = normkit.norm_rope(x, table.real, table.conj().imag)
    assert torch.equal(negated, normkit.norm_rope(x, table.real, -table.imag))
    cos = torch.randn(3, 4, requires_grad=True)
    torch.testing.assert_close(
        *on_both_paths(lambda: torch.autograd.grad(normkit.norm_rope(x, cos, cos).sum(), cos))
    )


def test_second_derivatives_and_transforms_give_the_python_paths_values():
    inputs, tangent = operands(), torch.randn(2, 3, 8)

    def derivatives():
        first = torch.autograd.grad(block(*inputs).sin().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
        with forward_ad.dual_level():
            dual = OPS.row_norm(forward_ad.make_dual(inputs[0], tangent))[0]
            along = forward_ad.unpack_dual(dual).tangent
        out = block(*inputs)
        batched = torch.func.vmap(lambda grad: torch.autograd.grad(out, inputs, grad))(tangent[None])
        return second, along, batched, torch.func.grad(lambda x: OPS.row_norm(x)[0].sin().sum())(tangent)

    torch.testing.assert_close(*on_both_paths(derivatives))


def test_a_checkpoint_may_recompute_on_the_other_path():
    inputs = operands()
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    with native.paused():
        from_python = checkpoint(block, *inputs, use_reentrant=False).sum()
    from_native = checkpoint(block, *inputs, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(from_python, inputs), expected, rtol=0, atol=0)
    with native.paused():
        torch.testing.assert_close(torch.autograd.grad(from_native, inputs), expected, rtol=0, atol=0)


@pytest.mark.skipif(
    torch.__version__ < "2.7", reason="compiled autograd takes opaque C++ nodes from torch 2.7"
)
def test_compiled_autograd_takes_the_node():
    inputs = operands()
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    loss = block(*inputs).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(tuple(tensor.grad for tensor in inputs), expected)


def test_the_node_notices_changes_and_holds_nothing_once_it_is_gone():
    x, y, gate, scale = operands()
    out, total = normkit.residual_norm(x, y, gate, scale)
    total.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    out, total = normkit.residual_norm(x, y, gate, scale)
    storage = weakref.ref(total.untyped_storage())
    del out, total
    assert storage() is None


@pytest.mark.parametrize("transposed", [False, True])
def test_the_node_notices_a_change_to_an_operand_that_lacked_axes(transposed):
    x, table = torch.randn(2, 3, 3, 8, requires_grad=True), torch.randn(3, 8)
    out = normkit.norm_rope(x.transpose(1, 2) if transposed else x, table, table)
    out.mul_(2)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_transposed_x_keeps_its_tangent_and_takes_inference_tensors():
    x, tangent, table = *torch.randn(2, 2, 3, 3, 8).transpose(2, 3), torch.randn(3, 8)

    def results():
        with forward_ad.dual_level():
            along = forward_ad.unpack_dual(normkit.norm_rope(forward_ad.make_dual(x, tangent), table, table))
        with torch.inference_mode():
            frozen = x.clone()
        return along.tangent, normkit.norm_rope(frozen, table, table)

    torch.testing.assert_close(*on_both_paths(results), rtol=0, atol=0, check_stride=True)


def test_the_profiler_and_both_kinds_of_mode_see_each_call_once():
    def step():
        normkit.rms_norm(torch.ones(2, 8, requires_grad=True), 8).sum().backward()

    def record(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **(kwargs or {}))

    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = [
        (event.name, event.input_shapes[0])
        for event in profile.events()
        if event.name.startswith("normkit::")
    ]
    assert events == [("normkit::row_norm", [2, 8]), ("normkit::row_norm_grad", [2, 8])]
    for base, method in (
        (TorchDispatchMode, "__torch_dispatch__"),
        (TorchFunctionMode, "__torch_function__"),
    ):
        seen = []
        with type("Mode", (base,), {method: record})():
            step()
        assert seen.count("normkit.row_norm.default") == 1
        assert seen.count("normkit.row_norm_grad.default") == (base is TorchDispatchMode)


def test_the_choice_of_backend_is_read_at_each_call(monkeypatch):
    x = torch.ones(2, 8, requires_grad=True)
    out = normkit.layer_norm(x, 8)
    with normkit.simulate() as run:
        out.sum().backward()
    assert "NkRowNormGrad" in [launch.op for launch in run.launches]
    with python_calls() as calls:
        normkit.layer_norm(x, 8)
        assert calls == []
        monkeypatch.setenv("NORMKIT_BACKEND", "reference")
        normkit.layer_norm(x, 8)
    assert calls == ["row_norm"]
