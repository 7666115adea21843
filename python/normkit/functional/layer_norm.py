"""normkit.layer_norm."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkit.functional import arguments, plain
from normkit.functional.layout import run_on_rows
from normkit.native import SHORTCUTS
from normkit.ops import checks
from normkit.ops.row_norm import ROW_NORM


@plain.scripted_as(plain.layer_norm)
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for ``torch.nn.functional.layer_norm``. weight and bias may each have their own dtype."""
    # This replaces a single call of PyTorch's, and the general way would make it slower than that.
    if not is_dynamo_compiling() and SHORTCUTS.is_usual(x) and x.shape[-1:] == normalized_shape:
        call = x, None, None, None, None, weight, bias, eps, "layer", 1.0, None
        if results := SHORTCUTS.operators["row_norm"](True, *call):
            return results[0]  # type: ignore[no-any-return]
    if plain.needs_plain_pytorch(x, weight, bias):
        return plain.layer_norm(x, arguments.as_sizes(normalized_shape), weight, bias, eps)
    try:
        dtype = arguments.autocast_dtype(x)
        if plain.only_has_reference(x) and all(t is None or t.dtype == dtype for t in (weight, bias)):
            checks.check_storage(x=x, weight=weight, bias=bias)
            return plain.layer_norm(x, arguments.as_sizes(normalized_shape), weight, bias, eps)
        rows, *affine = arguments.as_rows(x, normalized_shape, weight, bias)
        others = *affine, eps, "layer", 1.0, dtype
        out = run_on_rows(ROW_NORM, (rows, None, None, None, None), others, keep_order=False)[0]
    except Exception:
        arguments.explain(layer_norm, locals())
        raise
    return out if rows is x else out.view(x.shape)
