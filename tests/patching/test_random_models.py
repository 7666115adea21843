"""Random blocks, under random checkpointing, autocast and hooks, against the same blocks unpatched."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from comparison import backpropagate
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from small_models import RMSNorm
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import normkit


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


# Each line makes a new h. It may read the block's input x, a scale s, and the h of the line before.
LINES = [
    "h = self.rms(h)",
    "h = self.layer(h) * (1 + s) + s.sin()",
    "h = torch.addcmul(s, self.torchs(h), 1 + s)",
    "h = x + s * self.linear(h)",
    "h = x + self.linear(h); kept.append(h); h = self.rms(h)",
    "h = h * cos + torch.cat([-h[..., 4:], h[..., :4]], -1) * sin",
    "h = self.rms(h.transpose(0, 1)).transpose(0, 1)",
    "h = h.mT.contiguous().mT + s * x",
    "h = F.dropout(h, 0.25)",
    "h = 2 * h.bfloat16(); h += self.linear(self.rms(h)); h = h.float()",
    "h = self.rms(h); h += x",
    "h = Halve.apply(h)",
    "h = h.sin(); h.requires_grad and h.register_hook(lambda grad: 2 * grad)",
    "h = checkpoint(lambda h: F.dropout(self.rms(h)) * s, h, use_reentrant=False)",
    "with torch.autocast('cpu', enabled=False): h = self.linear(self.rms(h.float()))",
    "with torch.no_grad(): s = self.rms(s)",
    "self.last = h.detach()",
]


def block_of(lines):
    body = "".join(f"    {line}\n" for line in lines)
    scope = {"torch": torch, "F": F, "Halve": Halve, "checkpoint": checkpoint, "__name__": __name__}
    exec(
        f"def forward(self, x, s, cos, sin):\n    h, kept = x, []\n{body}    return h.tanh(), h, *kept", scope
    )
    block = type("Block", (nn.Module,), {"forward": scope["forward"]})()
    block.rms, block.layer, block.torchs, block.linear = (
        RMSNorm(),
        nn.LayerNorm(8),
        nn.RMSNorm(8, 1e-6),
        nn.Linear(8, 8),
    )
    return block


def with_scale_bound(lines):
    """A closure is read again in the backward. If s is another by then, the stock gradient is wrong."""
    last = max((at for at, line in enumerate(lines) if ": s = " in line), default=0)
    return [line.replace("lambda h:", "lambda h, s=s:") for line in lines[:last]] + lines[last:]


def outcome(block, reentrant, autocast, hooked):
    torch.manual_seed(1)
    x, scale = torch.randn(2, 5, 8, requires_grad=True), (0.3 * torch.randn(2, 1, 8)).requires_grad_()
    operands = x, scale, *torch.randn(2, 5, 8)
    hook = hooked and getattr(block, hooked).register_forward_hook(lambda _, __, out: out.roll(1, -1))
    with hook or nullcontext(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = (
            block(*operands) if reentrant is None else checkpoint(block, *operands, use_reentrant=reentrant)
        )
        for output in outputs[1:]:
            if output.requires_grad:
                output.register_hook(lambda grad: 0.5 * grad)
        backpropagate(sum(outputs))
    exact = [(output.stride(), output.dtype, output.requires_grad) for output in outputs]
    exact += [torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")]
    exact += [torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()]
    return [*outputs, x.grad, scale.grad, *(parameter.grad for parameter in block.parameters())], exact


@pytest.mark.filterwarnings("error:normkit", "ignore:Mismatch dtype")
# Each example is traced, so shrinking one would take many minutes.
@settings(max_examples=settings().max_examples * 4 // 5, phases=[Phase.generate])
@given(
    lines=st.lists(st.sampled_from(LINES), min_size=2, max_size=5),
    reentrant=st.sampled_from([None, False, True]),
    autocast=st.booleans(),
    hooked=st.sampled_from([None, "rms", "layer", "linear"]),
)
def test_values_strides_gradients_random_state_and_modes_are_stock(lines, reentrant, autocast, hooked):
    torch.manual_seed(0)
    stock = block_of(with_scale_bound(lines))
    patched = copy.deepcopy(stock)
    normkit.patch(patched)
    try:
        expected, expected_exactly = outcome(stock, reentrant, autocast, hooked)
    except CheckpointError:  # PyTorch's own, with some nested checkpoints.
        reject()
    results, exactly = outcome(patched, reentrant, autocast, hooked)
    assert exactly == expected_exactly
    tolerance = 0.05 if autocast or "bfloat16" in "".join(lines) else 1e-4
    for result, value in zip(results, expected, strict=True):
        assert (result is None) == (value is None)
        if value is not None:
            assert (result - value).norm() <= tolerance * max(value.norm(), 1)


def test_a_traced_checkpoint_recomputes_with_what_its_forward_read():
    lines = ["h = checkpoint(lambda h: self.rms(h) * s, h, use_reentrant=False)", "s = 2 * s"]
    plain, patched = block_of(["h = self.rms(h) * s"]), block_of(lines)
    patched.load_state_dict(plain.state_dict())
    normkit.patch(patched)
    torch.testing.assert_close(*(outcome(block, None, False, None)[0] for block in (patched, plain)))
