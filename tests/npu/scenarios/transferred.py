"""After torch_npu's transfer_to_npu, which cannot be undone: these come last in their process."""

from importlib import import_module

import torch

import normkit
from normkit._torch_internals.tracing import settle_questions_about_triton


def check_the_functions_compile_whole_after_transfer_to_npu():
    import_module("torch_npu.contrib.transfer_to_npu")
    settle_questions_about_triton()  # Beside a CUDA build of torch, no function would compile otherwise.

    def block(x):
        y = normkit.softmax(normkit.rms_norm(normkit.layer_norm(x, 8), 8))
        return normkit.linear_log_probs(y, x, targets)

    x, targets = torch.randn(3, 8).bfloat16().npu(), torch.arange(3).npu()
    assert torch.equal(torch.compile(block, backend="eager", fullgraph=True)(x).cpu(), block(x).cpu())
