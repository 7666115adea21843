"""normkit.rms_norm."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit._torch_internals import BEFORE_2_7
from normkit.functional import arguments, plain
from normkit.functional.layout import run_on_rows
from normkit.native import SHORTCUTS
from normkit.ops import checks
from normkit.ops.row_norm import ROW_NORM

# A drop-in follows the installed PyTorch. Before 2.7 the default eps was x's dtype's, and weight promoted x.
# Before 2.9 the result kept x's order in memory.
_KEEPS_ORDER = torch.__version__ < "2.9"
_EPSILON = torch.finfo(torch.float32).eps
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@plain.scripted_as(plain.rms_norm)
def rms_norm(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """A drop-in for ``torch.nn.functional.rms_norm``. weight may have its own dtype."""
    # This replaces a single call of torch_npu's, and the general way would make it slower than that.
    usual = not (BEFORE_2_7 or is_dynamo_compiling()) and SHORTCUTS.all_plain(x) and x.is_contiguous()
    if usual and x.shape[-1:] == normalized_shape:
        call = x, None, None, None, None, weight, None, _EPSILON if eps is None else eps, "rms", 1.0, None
        if results := SHORTCUTS.operators["row_norm"](True, *call):
            return results[0]  # type: ignore[no-any-return]
    if plain.needs_plain_pytorch(x, weight):
        return plain.rms_norm(x, arguments.as_sizes(normalized_shape), weight, eps)
    try:
        if plain.only_has_reference(x):
            checks.check_storage(x=x, weight=weight)
            return plain.rms_norm(x, arguments.as_sizes(normalized_shape), weight, eps)
        rows, row_weight = arguments.as_rows(x, normalized_shape, weight)
        dtype = torch.promote_types(x.dtype, weight.dtype) if BEFORE_2_7 and weight is not None else None
        others = row_weight, None, default_epsilon(x.dtype) if eps is None else eps, "rms", 1.0, dtype
        out = run_on_rows(ROW_NORM, (rows, None, None, None, None), others, _KEEPS_ORDER)[0]
    except Exception:
        arguments.explain(rms_norm, locals())
        raise
    if rows is not x:
        out = out.reshape(x.shape)
    memory_format = None if x.stride(-1) == 1 else _CHANNELS_LAST.get(x.dim())
    if memory_format is not None and x.is_contiguous(memory_format=memory_format):
        return out.contiguous(memory_format=memory_format)
    return out


def default_epsilon(dtype: torch.dtype) -> float:
    """What ``eps=None`` means for an x of this dtype."""
    return torch.finfo(dtype).eps if BEFORE_2_7 or dtype == torch.float64 else _EPSILON
