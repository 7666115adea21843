"""normkit.nn.AdaLayerNorm."""

import torch
from torch import Tensor

from normkit.functional import arguments
from normkit.functional.ada_layer_norm import ada_layer_norm
from normkit.ops import checks


class AdaLayerNorm(torch.nn.Module):
    """``norm(x) * (scale_offset + scale) + shift`` over the last axis; see `normkit.ada_layer_norm`.

    Like the norms of diffusion transformers it has no parameters by default. ``elementwise_affine`` adds
    ``weight`` and, unless ``bias`` is false, ``bias``, named as in ``torch.nn.LayerNorm``.
    """

    weight: torch.nn.Parameter | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        elementwise_affine: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm: str = "layer",
        scale_offset: float = 1.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        arguments.check_type("hidden_size", hidden_size, int)
        if hidden_size < 0:
            raise ValueError(f"hidden_size must not be negative, got {hidden_size}")
        arguments.check_type("eps", eps, float)
        checks.check_number("eps", eps)
        checks.check_choice("norm", norm, arguments.NORMS)
        self.hidden_size = hidden_size
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.norm = norm
        self.scale_offset = scale_offset
        self.out_dtype = out_dtype
        for name, present in (("weight", elementwise_affine), ("bias", elementwise_affine and bias)):
            values = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if present else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 0 and x.size(-1) != self.hidden_size:
            raise ValueError(f"x must end in an axis of hidden_size {self.hidden_size}, got {list(x.shape)}")
        return ada_layer_norm(
            x,
            scale,
            shift,
            self.weight,
            self.bias,
            self.eps,
            norm=self.norm,
            scale_offset=self.scale_offset,
            out_dtype=self.out_dtype,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}, "
            f"norm={self.norm!r}, scale_offset={self.scale_offset}"
        )
