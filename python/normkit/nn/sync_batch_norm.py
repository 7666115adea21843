"""normkit.nn.SyncBatchNorm."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from normkit._torch_internals.eager import BatchNormBase
from normkit.functional import arguments
from normkit.functional.sync_batch_norm import Normalise, gather_statistics, with_plain_strides
from normkit.ops import checks

_STOCK_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_HARMLESS_OVERRIDES = ("__init__", "_check_input_dim", "reset_parameters", "extra_repr")


# Not a subclass of torch.nn.SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
class SyncBatchNorm(BatchNormBase):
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
        if isinstance(input, fx.Proxy):
            return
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
            return self._on_one_rank(input)
        self._check_input_dim(input)
        checks.check_floats(input=input, weight=self.weight, bias=self.bias, running_mean=self.running_mean)
        checks.check_storage(
            input=input,
            weight=self.weight,
            bias=self.bias,
            running_mean=self.running_mean,
            running_var=self.running_var,
        )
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

    def _on_one_rank(self, input: Tensor) -> Tensor:
        plain = with_plain_strides(input) if isinstance(input, Tensor) else input
        output = super().forward(plain)
        if plain is not input and output.requires_grad:
            output.register_hook(lambda grad: grad if grad is None else with_plain_strides(grad))  # type: ignore[no-untyped-call]
        return output

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace each batch norm in ``module``, or ``module`` itself. Tensors and hooks are shared.

        Raises TypeError, and changes nothing, if a batch norm has behaviour of its own that would be lost.
        """
        layers = [
            pair
            for pair in module.named_modules(remove_duplicate=False)
            if isinstance(pair[1], BatchNormBase)
        ]
        for name, layer in layers:
            cls._check_convertible(name, layer)
        for name, layer in layers:
            converted = cls(
                layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats
            )
            # A hook's handle removes it from the very table that it was put in.
            state = {
                key: copy.copy(value) if isinstance(value, dict | set) and "hook" not in key else value
                for key, value in vars(layer).items()
            }
            vars(converted).update(state, process_group=process_group)
            if name:
                parent, _, child = name.rpartition(".")
                module.get_submodule(parent).add_module(child, converted)
            else:
                module = converted
        return module

    @classmethod
    def _check_convertible(cls, name: str, layer: nn.Module) -> None:
        what = f"cannot convert {name or 'the module'}, a {type(layer).__name__}"
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise TypeError(f"{what}: it is lazy, so run the model once first")
        known = {base for kind in (*_STOCK_LAYERS, cls) for base in kind.__mro__}
        for owner in (layer, *(kind for kind in type(layer).__mro__ if kind not in known)):
            for member, value in vars(owner).items():
                overrides = callable(value) and callable(getattr(cls, member, None))
                if (overrides or isinstance(value, property)) and member not in _HARMLESS_OVERRIDES:
                    raise TypeError(f"{what}: its own {member} would be lost")
