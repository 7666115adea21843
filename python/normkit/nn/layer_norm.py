"""normkit.nn.LayerNorm."""

import torch
from torch import Tensor

from normkit.functional.layer_norm import layer_norm


class LayerNorm(torch.nn.LayerNorm):
    """``torch.nn.LayerNorm`` on normkit's kernels, with the same arguments and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
