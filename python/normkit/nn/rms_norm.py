"""normkit.nn.RMSNorm."""

import torch
from torch import Tensor

from normkit.functional.rms_norm import rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm`` on normkit's kernels, with the same arguments and state dict."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
