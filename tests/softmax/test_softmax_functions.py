"""normkit.softmax, normkit.log_softmax and the five torch ops, as PyTorch users meet them."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.accuracy import measure_error
from support import assert_differentiates_like, forward_backward, randn, same_bits

ops = torch.ops.normkit
both_functions = pytest.mark.parametrize(
    ("ours", "theirs"),
    [(normkit.softmax, torch.softmax), (normkit.log_softmax, torch.log_softmax)],
    ids=["softmax", "log_softmax"],
)


def chain(x, module=normkit):
    return module.log_softmax(module.softmax(x, 0) * x, -1)


def test_known_values_and_argument_orders(backend):
    y, grad = torch.tensor([0.25, 0.75]), torch.tensor([4.0, 8.0])
    for actual, expected in [
        (ops.softmax_v2(torch.tensor([0, math.log(3)])), [0.25, 0.75]),
        (ops.log_softmax_v2(torch.tensor([0, math.log(3)]), []), [math.log(0.25), math.log(0.75)]),
        (ops.softmax_grad(y, grad), [-0.75, 0.75]),
        (ops.log_softmax_grad(grad, y.log()), [1, -1]),
        (ops.confusion_softmax_grad(grad, y), [-3, 1]),
    ]:
        assert actual.tolist() == pytest.approx(expected, rel=1e-6)


@both_functions
@pytest.mark.parametrize("dim", range(-4, 4))
def test_any_axis_of_a_strided_tensor(backend, ours, theirs, dim):
    x = randn(5, 9, 3, 14, std=3).transpose(0, 2)[..., ::2]
    assert_differentiates_like(lambda x: ours(x, dim), lambda x: theirs(x, dim), [x])


@both_functions
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((), -1), ((2, 1, 3, 1, 2, 1, 4, 1, 2, 3), 6)])
def test_ranks_that_the_operators_do_not_take(backend, ours, theirs, shape, dim):
    assert_differentiates_like(lambda x: ours(x, dim), lambda x: theirs(x, dim), [randn(*shape)])


@both_functions
def test_the_gradient_is_that_of_the_rounded_output(backend, dtype, ours, theirs):
    x, dy = randn(2, 6, 50, dtype=dtype, std=2)
    y, dx = forward_backward(ours, [x], dy)
    backward = torch._softmax_backward_data if theirs is torch.softmax else torch._log_softmax_backward_data
    assert y.dtype == dx.dtype == dtype
    assert measure_error(dx, backward(dy.double(), y.double(), -1, torch.float64)).passed


def test_half_to_float_has_a_half_gradient(backend):
    x = randn(6, 50, dtype=torch.float16)
    assert_differentiates_like(
        lambda x: ops.softmax_v2(x, [-1], True), lambda x: x.softmax(-1), [x], out_dtype=torch.float32
    )


@both_functions
def test_masked_rows(backend, dtype, ours, theirs):
    inf = math.inf
    x = torch.tensor([[-inf, -inf, -inf], [-inf, 2, -inf], [0, inf, 1], [0, math.nan, 1]], dtype=dtype)
    dy = torch.tensor([1.0, 2, 4], dtype=dtype).expand(4, 3)
    actual = forward_backward(ours, [x], dy)
    assert actual[0][0].isnan().all()
    torch.testing.assert_close(actual, forward_backward(lambda x: theirs(x, -1), [x], dy), equal_nan=True)


@both_functions
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0,)])
def test_empty_tensors(backend, ours, theirs, shape):
    assert [t.shape for t in forward_backward(ours, [randn(*shape)], randn(*shape))] == [shape] * 2


@pytest.mark.parametrize(("grad", "x"), [((1, 3), (0, 3)), ((2, 1), (2, 0)), ((0, 3), (3,))])
def test_broadcasting_to_nothing(backend, grad, x):
    assert ops.confusion_softmax_grad(randn(*grad), randn(*x)).shape == torch.broadcast_shapes(grad, x)


def test_confusion_softmax_grad_differentiates_through_its_broadcast(backend):
    def formula(grad, x):
        return grad - (grad * x).sum(-1, keepdim=True)

    assert_differentiates_like(
        ops.confusion_softmax_grad, formula, [randn(4, 1, 9), randn(3, 9)], randn(4, 3, 9)
    )


def test_backward_keeps_only_the_output_and_runs_the_gradient_kernels():
    x, saved = randn(4, 6).requires_grad_(), []
    with normkit.simulate() as run:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
            y = normkit.softmax(x)
            z = normkit.log_softmax(y)
        z.sum().backward()
    assert saved == [y.data_ptr(), z.data_ptr()]
    launched = [launch.op for launch in run.launches if launch.op != "Contiguous"]
    assert launched == ["NkSoftmaxV2", "NkLogSoftmaxV2", "NkLogSoftmaxGrad", "NkSoftmaxGrad"]


def test_second_derivatives_through_the_kernels(backend):
    def penalty(module):
        def function(x):
            (dx,) = torch.autograd.grad(chain(x, module).sin().sum(), x, create_graph=True)
            return dx

        return function

    assert_differentiates_like(penalty(normkit), penalty(torch), [randn(4, 7)])


def test_float64_passes_gradgradcheck():
    def chain(x):
        return ops.log_softmax_v2(ops.softmax_v2(x, [0]) * x)

    x = randn(3, 4, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(chain, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(chain, x, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).sin().sum()),
    ],
    ids=["vmap", "jacrev", "jacfwd", "hessian"],
)
def test_torch_func(transform):
    x = randn(2, 3, 4)
    torch.testing.assert_close(transform(chain)(x), transform(lambda x: chain(x, torch))(x))


def test_compiles_as_one_dynamic_graph(backend):
    def function(x):
        return ops.confusion_softmax_grad(chain(x), x[0])

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((5, 16), "default"), ((7, 23), "fail_on_recompile")]:
        x, dy = randn(2, *shape)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                forward_backward(compiled, [x], dy), forward_backward(function, [x], dy)
            )


def test_export_keeps_the_operators():
    class Model(torch.nn.Module):
        def forward(self, x):
            return chain(x)

    program = torch.export.export(Model(), (randn(3, 5),), dynamic_shapes=[{1: torch.export.Dim("width")}])
    assert {ops.softmax_v2.default, ops.log_softmax_v2.default} <= {
        node.target for node in program.graph.nodes
    }
    x = randn(3, 9)
    assert torch.equal(program.module()(x), chain(x))


def test_checkpointing_under_autocast(backend):
    x, dy = randn(2, 4, 6, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        results = forward_backward(lambda x: checkpoint(chain, x, use_reentrant=False), [x], dy)
        assert results[0].dtype == chain(x, torch).dtype
    assert same_bits(results, forward_backward(chain, [x], dy))


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normkit.softmax([1.0]), TypeError, "x must be a Tensor, got list"),
        (lambda: normkit.softmax(X.long()), TypeError, "x must be float32.*got torch.int64"),
        (lambda: normkit.softmax(X, None), TypeError, "dim must be an int, got NoneType"),
        (lambda: normkit.log_softmax(X, True), TypeError, "dim must be an int, got bool"),
        (lambda: normkit.log_softmax(X, 2), ValueError, "dim must be from -2 to 1 for 2 axes, got 2"),
        (lambda: ops.softmax_v2(X, [0, 1]), ValueError, r"axes must hold one axis, got \[0, 1\]"),
        (lambda: ops.log_softmax_v2(X.sum()), ValueError, "logits must have 1 to 8 axes"),
        (lambda: ops.softmax_grad(X, X.half()), TypeError, "grad_softmax must be torch.float32, got"),
        (lambda: ops.softmax_grad(X, X[0]), ValueError, r"grad_softmax must be \[2, 3\] to match softmax"),
        (lambda: ops.log_softmax_grad(X, X, [-3]), ValueError, "axis must be from -2 to 1"),
        (lambda: ops.log_softmax_grad(X, X.to("meta")), ValueError, "x must be on cpu like grad"),
        (lambda: ops.confusion_softmax_grad(X, X.T), ValueError, r"x must broadcast with grad \[2, 3\]"),
        (lambda: ops.confusion_softmax_grad(X, X.half()), TypeError, "x must be torch.float32, got"),
    ],
)
def test_bad_input_is_named_before_any_kernel_runs(call, error, message):
    with normkit.simulate() as run, pytest.raises(error, match=message):
        call()
    assert not run.launches
