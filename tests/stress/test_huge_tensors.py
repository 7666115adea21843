"""Each family's kernels on tensors of more than 2^31 elements, whose byte offsets pass 2^32. 9 GB a test."""

import pytest
import torch

import normkit
from normkit.tools.cases import select_cases

# Its size has odd factors, so an offset that wraps at a power of two finds other values.
BLOCK = (7, 64, 1000)
COPIES = 4800


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(
            (backend, name)
            for backend in ("cpu", "sim")
            for name in ("ada_layer_norm", "ada_layer_norm_grad")
        ),
        ("cpu", "token_log_probs_grad"),
        ("sim", "token_log_probs_grad"),
        ("sim", "softmax_grad"),
        ("sim", "sync_batch_norm_backward_elemt"),
    ],
    indirect=["backend"],
)
def test_each_copy_of_a_block_gets_the_blocks_result(backend, name):
    def is_shaped(arg, like):
        return isinstance(arg, torch.Tensor) and arg.shape[: len(like)] == like

    def repeated(arg):
        return arg.repeat(COPIES, *[1] * (arg.dim() - 1)) if is_shaped(arg, BLOCK[:1]) else arg

    case = select_cases([name])[0]
    args = case.arguments(BLOCK, torch.bfloat16)
    # One tensor serves for all of the large inputs.
    small, large = args[0], repeated(args[0])
    with normkit.use_backend("reference"):
        expected = case.run([small if is_shaped(arg, BLOCK) else arg for arg in args])[0]
    result = case.run([large if is_shaped(arg, BLOCK) else repeated(arg) for arg in args])[0]
    assert result.numel() > 1 << 31
    first, *others = result.view(COPIES, *BLOCK)
    torch.testing.assert_close(first, expected, rtol=2**-7, atol=1e-4)
    for other in others:
        if not torch.equal(other, first):
            torch.testing.assert_close(other, expected, rtol=2**-7, atol=1e-4)
