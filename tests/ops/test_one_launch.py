"""The forms that models use cost one kernel each way: no copy by CANN, and no cast or sum by PyTorch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import normkit
from support import randn


def bf16(*shape):
    return randn(*shape, dtype=torch.bfloat16)


X, HEADS, CHUNKS, WEIGHT = bf16(2, 6, 64), bf16(2, 6, 3, 4, 16)[:, :, 1], bf16(2, 192).chunk(3, -1), bf16(16)
TURNS = torch.polar(torch.ones(6, 8), randn(6, 8))
ROW_TABLE = randn(2, 2048)
ada, rope = normkit.ada_layer_norm, normkit.norm_rope
CALLS = {
    "chunked": (ada, X, *CHUNKS[:2]),
    "chunked per token": (ada, X, *bf16(2, 6, 128).chunk(2, -1)),
    "one scale for all": (ada, X, randn(64), bf16(1, 6, 64)),
    "token slice": (ada, X[:, 2:], CHUNKS[0]),
    "sandwich": (lambda *t: ada(*t, norm="rms", scale_offset=0.0), bf16(2, 6, 64), CHUNKS[0], X, bf16(64)),
    "layer_norm": (lambda x, *t: normkit.layer_norm(x, 16, *t), HEADS, WEIGHT.half(), randn(16)),
    "rms_norm": (lambda x, weight: normkit.rms_norm(x, 16, weight), HEADS.transpose(1, 2), WEIGHT),
    "residual_norm": (normkit.residual_norm, X.float(), bf16(2, 9, 64)[:, 3:], *CHUNKS),
    "gated_residual": (normkit.gated_residual, X, bf16(2, 6, 64), randn(2, 64)),
    "gate": (normkit.gated_activation, HEADS.transpose(1, 2), randn(2, 6, 4, 16).transpose(1, 2)),
    "halves": (lambda x: normkit.gated_activation(x, None), X[:, 2:]),
    "gated_rms_norm": (normkit.gated_rms_norm, HEADS, bf16(2, 6, 4, 32)[..., 16:], WEIGHT),
    "heads first": (lambda x, weight: rope(x, TURNS.real, TURNS.imag, weight), HEADS.transpose(1, 2), WEIGHT),
    "across heads": (lambda x: rope(x, TURNS.real[:, None], TURNS.imag[:, None], across_heads=True), HEADS),
    "a whole row": (lambda x: rope(x, ROW_TABLE, ROW_TABLE), bf16(2, 2048)),
}


class Work(TorchDispatchMode):
    """PyTorch's operators that are no mere view."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "normkit" and not op.is_view and op is not torch.ops.aten.promote_types.default:
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS)
def test_one_launch_each_way(name):
    function, *tensors = CALLS[name]
    leaves = [t.detach().requires_grad_() for t in tensors]
    result = function(*leaves)
    grads = [torch.randn_like(t) for t in (result if isinstance(result, tuple) else [result])]
    with normkit.simulate() as run, Work() as work:
        torch.autograd.grad(function(*leaves), leaves, grads)
    forward, backward = (launch.op for launch in run.launches)
    assert backward == forward + "Grad"
    assert not work.seen
