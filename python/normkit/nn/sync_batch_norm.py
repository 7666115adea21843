"""normkit.nn.SyncBatchNorm."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from normkit.functional import arguments
from normkit.functional.sync_batch_norm import Normalise, gather_statistics
from normkit.ops import checks


# Not a subclass of torch.nn.SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
class SyncBatchNorm(_BatchNorm):
    """``torch.nn.SyncBatchNorm`` on normkit's operators, with the same arguments and state dict.

    It also runs on CPU ranks. Ranks may have batches of any size, empty ones included. In eval mode, or with
    one process, it is PyTorch's batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group

    def reset_parameters(self) -> None:
        # Older PyTorch assumes that a weight comes with a bias.
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def _check_input_dim(self, input: Tensor) -> None:
        arguments.check_type("input", input, Tensor)
        checks.check_rank("input", input, 2)
        per_channel = self.weight is not None or self.running_mean is not None
        if input.shape[1] == 0 or (per_channel and input.shape[1] != self.num_features):
            raise ValueError(
                f"input must have {self.num_features} channels on axis 1, got {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        distributed = self.training and dist.is_available() and dist.is_initialized()
        if not distributed or dist.get_world_size(self.process_group) == 1:
            return super().forward(input)
        self._check_input_dim(input)
        checks.check_floats(input=input, weight=self.weight, bias=self.bias, running_mean=self.running_mean)
        running, momentum = None, self.momentum or 0.0
        if self.track_running_stats and self.running_mean is not None and self.running_var is not None:
            running = self.running_mean, self.running_var
            if self.num_batches_tracked is not None:
                self.num_batches_tracked.add_(1)
                if self.momentum is None:
                    momentum = 1 / float(self.num_batches_tracked)
        statistics = gather_statistics(input, running, momentum, self.eps, self.process_group)
        output: Tensor = Normalise.apply(input, self.weight, self.bias, *statistics, self.process_group)  # type: ignore[no-untyped-call]
        return output

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        """Replace each batch norm in ``module``, or ``module`` itself. Parameters and buffers are shared."""
        converted = module
        if isinstance(module, _BatchNorm):
            options = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *options, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "qconfig"):
                if hasattr(module, name):
                    setattr(converted, name, getattr(module, name))
        # named_children() would give a layer that is used twice only once.
        for name, child in list(module._modules.items()):
            if child is not None:
                converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted
