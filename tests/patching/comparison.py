"""One training step's results, and how those of two models are compared."""

import torch
from tiny_models import predict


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
    """Each tensor's error relative to its own size, or to a typical one's if it is only rounding noise."""
    assert {name for name in results if results[name] is None} == {n for n in exact if exact[n] is None}
    sizes = {name: value.float().norm() for name, value in exact.items() if value is not None}
    floor = 0.02 * torch.stack(list(sizes.values())).median()
    return {
        name: float((results[name].float() - exact[name].float()).norm() / max(size, floor))
        for name, size in sizes.items()
    }


def assert_same_in_float32(results, stock):
    assert not {name: error for name, error in _distances(results, stock).items() if not error <= 2e-5}


def assert_as_accurate(results, stock, exact):
    """In 16 bits, patched and stock round differently, so both are measured against float32."""
    assert {n: getattr(t, "dtype", None) for n, t in results.items()} == {
        n: getattr(t, "dtype", None) for n, t in stock.items()
    }
    errors, stock_errors = _distances(results, exact), _distances(stock, exact)
    one_rounding = torch.finfo(torch.bfloat16).eps
    assert not {
        name: (error, stock_errors[name])
        for name, error in errors.items()
        if not error <= 3 * stock_errors[name] + one_rounding
    }
    assert sum(errors.values()) <= 1.25 * sum(stock_errors.values())
