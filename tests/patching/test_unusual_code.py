"""Whatever a block does with a norm's result, the values and the gradients are those of the stock model."""

import warnings

import pytest
import torch
from comparison import backpropagate
from small_models import both, inputs
from tiny_models import FAMILIES
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit


def stock_and_patched(modulate, checkpoints=(False,)):
    def forward(self, x, scale):
        return self.linear(modulate(self.extra(x), 1 + scale, scale.sin()))

    def results(model):
        found = []
        for model.checkpoints in checkpoints:
            given = inputs()
            backpropagate(output := model(*given))
            found += [output, *(tensor.grad for tensor in (*given, *model.parameters()))]
        return found

    return both(forward, results, extra=lambda: nn.LayerNorm(8))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def changed_through_a_slice(x, scale, shift):
    early, rest = x * scale, x[:, 1:]
    with torch.no_grad():
        x[:, :2].data.mul_(2)
    return (early + shift).detach() + torch.cat([x[:, :1], rest * scale + shift], 1)


def with_a_gradient_hook(x, scale, shift):
    x.register_hook(lambda grad: 3 * grad)
    return x * scale + shift


def partly_without_grad(x, scale, shift):
    with torch.no_grad():
        constant = x * scale + shift
    return constant + x


def under_another_autocast(x, scale, shift):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.sin(x) * scale + shift


UNEXPECTED_USES = {
    "no modulation": lambda x, scale, shift: x.sin() + shift,
    "no shift": lambda x, scale, shift: (x * scale).sin(),
    "numbers": lambda x, scale, shift: (2 * x) * scale + 1,
    "two scales": lambda x, scale, shift: x * scale * scale + shift,
    "squared": lambda x, scale, shift: x * x + shift,
    "sum of two products": lambda x, scale, shift: x * scale + x * shift,
    "alpha": lambda x, scale, shift: torch.add(x * scale, shift, alpha=3),
    "a scale for each row": lambda x, scale, shift: x * scale[..., :1] + shift,
    "a scale that widens x": lambda x, scale, shift: (x * scale.unsqueeze(1) + shift).sum(0),
    "transposed scale": lambda x, scale, shift: (torch.zeros(x.shape[::-1]).permute(2, 1, 0) + scale) * x,
    "float64 scale": lambda x, scale, shift: (x * scale.double() + shift).float(),
    "columns": lambda x, scale, shift: (x[:, :, :4] * scale[..., :4] + shift[..., :4]).repeat(1, 1, 2),
    "in a list": lambda x, scale, shift: torch.stack([x, x * scale]).sum(0),
    "by keyword": lambda x, scale, shift: torch.mul(scale, other=x) + shift,
    "in place": lambda x, scale, shift: x.add_(shift) * scale + shift,
    "in place, as an operand": lambda x, scale, shift: torch.zeros(x.shape).add_(x * scale),
    "in place, through a slice": changed_through_a_slice,
    "gradient hook": with_a_gradient_hook,
    "no_grad": partly_without_grad,
    "autocast": under_another_autocast,
    "autograd.Function": lambda x, scale, shift: Square.apply(x) * scale + shift,
    "autograd.Function in place": lambda x, scale, shift: DoubleInPlace.apply(x) * scale + shift,
    "autograd.Function of a product": lambda x, scale, shift: Square.apply(x * scale) + shift,
    "autograd.Function of a slice": lambda x, scale, shift: Square.apply(x[:, :]) + shift,
    "scale made from x": lambda x, scale, shift: Square.apply(x * (x * scale + shift).mean(1, keepdim=True)),
    "reentrant checkpoint": lambda x, scale, shift: checkpoint(
        torch.addcmul, shift, x, scale, use_reentrant=True
    ),
    "kept by a checkpoint": lambda x, scale, shift: (
        checkpoint(lambda _, s: s.sin(), x, scale, use_reentrant=False) + x.cos()
    ),
    "checkpoint": lambda x, scale, shift: checkpoint(torch.addcmul, shift, x, scale, use_reentrant=False),
}


@pytest.mark.parametrize("use", UNEXPECTED_USES)
def test_an_unexpected_use(use):
    torch.testing.assert_close(*stock_and_patched(UNEXPECTED_USES[use], (False, True)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "modulate",
    [
        lambda x, scale, shift: shift + scale * x,
        lambda x, scale, shift: torch.add(torch.mul(x, scale), shift),
        lambda x, scale, shift: x * scale[0, 0] + shift[:1],
        lambda x, scale, shift: x * scale[0].expand(x.shape[1:]) + shift,
        lambda x, scale, shift: x * scale.to(x.device, x.dtype).view(x.size(0), 1, x.shape[-1]) + shift,
    ],
)
def test_other_spellings_are_fused(modulate, modulations):
    torch.testing.assert_close(*stock_and_patched(modulate))
    assert len(modulations) == 1


def wan_block_and_inputs():
    block = FAMILIES["wan"].model().blocks[0]
    return block, (torch.randn(2, 4, 32), torch.randn(2, 5, 32), torch.randn(2, 6, 32), None)


def tangent(block, x, *others):
    return torch.func.jvp(lambda x: block(x, *others), (x,), (x.cos(),))[1]


def second_derivative(block, x, *others):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(block(x, *others).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def through_a_reentrant_checkpoint(block, x, *others):
    x = x.clone().requires_grad_()
    checkpoint(block, x, *others, use_reentrant=True).square().sum().backward()
    return x.grad


def with_other_parameters(block, x, *others):
    parameters = {name: (2 * value).detach().requires_grad_() for name, value in block.named_parameters()}
    output = torch.func.functional_call(block, parameters, (x, *others))
    return torch.autograd.grad(output.square().sum(), parameters["scale_shift_table"])[0]


def exported(block, x, *others, strict=False):
    return torch.export.export(block, (x, *others), strict=strict).module()(x, *others)


def strictly_exported(block, *inputs):
    return exported(block, *inputs, strict=True)


root_keeps_its_forward = pytest.mark.xfail(
    torch.__version__ < "2.10",
    reason="a strict export refuses any root module that has a forward of its own",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    "compute",
    [
        *(tangent, second_derivative, through_a_reentrant_checkpoint, with_other_parameters, exported),
        pytest.param(strictly_exported, marks=root_keeps_its_forward),
    ],
)
def test_other_ways_to_run_and_differentiate(compute):
    block, inputs = wan_block_and_inputs()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("error", "normkit")
        expected = compute(block, *inputs)
        normkit.patch(block, strict=True)
        torch.testing.assert_close(compute(block, *inputs), expected, rtol=1e-4, atol=1e-4)
