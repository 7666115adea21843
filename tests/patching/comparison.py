"""One training step's results, and how those of two models are compared."""

import torch
from tiny_models import predict
from torch.utils._python_dispatch import TorchDispatchMode

import normkit

OF_WRITTEN_OUT_NORMS = {"rsqrt", "_fused_rms_norm"}
OF_ROTATIONS = {"neg", "view_as_complex", "empty_like"}


def aten_operators(model, inputs):
    """The names of the operators that one forward calls."""
    names = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Listing():
        predict(model, inputs)
    return names


def fused(function, **options):
    return torch.compile(function, backend=normkit.compile_backend("eager"), fullgraph=True, **options)


def layout(model):
    return [(name, type(module), set(vars(module))) for name, module in model.named_modules()]


def backpropagate(output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(3))
    (output.float() * weights.to(output.device)).sum().backward()


def step(model, inputs, *, autocast=False, run=None):
    """The output and every parameter's gradient, by name. ``run`` is a wrapper of the model to call."""
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = predict(model if run is None else run, inputs)
    backpropagate(output)
    return {"output": output.detach(), **{name: p.grad for name, p in model.named_parameters()}}


def _distances(results, exact):
    """Each tensor's relative error.

    The gradients of attention's query and key biases nearly cancel, so their own size is no yardstick:
    the stock model's are off by a tenth in bfloat16. A share of the typical size is the least one used.
    """
    assert {name for name in results if results[name] is None} == {n for n in exact if exact[n] is None}
    sizes = {name: value.float().norm() for name, value in exact.items() if value is not None}
    floor = 0.25 * torch.stack(list(sizes.values())).median()
    return {
        name: float((results[name].float() - exact[name].float()).norm() / max(size, floor))
        for name, size in sizes.items()
    }


def assert_same_in_float32(results, stock):
    wrong = {name: error for name, error in _distances(results, stock).items() if not error <= 1e-5}
    assert not wrong, wrong


def assert_as_accurate(results, stock, exact):
    """In 16 bits, patched and stock round differently, so both are measured against float32."""
    for name, value in stock.items():
        assert value is None or results[name].dtype == value.dtype, name
    errors, stock_errors = _distances(results, exact), _distances(stock, exact)
    one_rounding = torch.finfo(torch.bfloat16).eps
    bounds = {name: 3 * error + one_rounding for name, error in stock_errors.items()}
    wrong = {name: (error, bounds[name]) for name, error in errors.items() if not error <= bounds[name]}
    assert not wrong, wrong
    total, stock_total = sum(errors.values()), sum(stock_errors.values())
    assert total <= 1.25 * stock_total, (total, stock_total)
