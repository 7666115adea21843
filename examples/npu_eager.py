"""Adaptive layer norm on an NPU, forward and backward. With no NPU: normkit run examples/npu_eager.py"""

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

import normkit

x = torch.randn(2, 256, 1152, dtype=torch.bfloat16, device="npu", requires_grad=True)
modulation = torch.randn(2, 2 * 1152, dtype=torch.bfloat16, device="npu", requires_grad=True)
shift, scale = modulation.chunk(2, dim=-1)

out = normkit.ada_layer_norm(x, scale, shift, eps=1e-6)
gradients = torch.autograd.grad(out.sum(), [x, modulation])

plain = F.layer_norm(x.float(), [1152], eps=1e-6) * (1 + scale.float()[:, None]) + shift.float()[:, None]
torch.testing.assert_close(out, plain.bfloat16())
torch.testing.assert_close(gradients, torch.autograd.grad(plain.sum(), [x, modulation]), rtol=0.02, atol=1e-3)
print(f"out and gradients on {out.device} match PyTorch's")
