"""normkit.token_log_probs, normkit.linear_log_probs and normkit.cross_entropy."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from normkit._torch_internals.eager import transforms_active
from normkit.backend import current_backend
from normkit.functional import chunked_head, plain
from normkit.functional.arguments import check_type, get_autocast_dtype, is_autocast_enabled
from normkit.functional.chunked_head import Call
from normkit.native import SHORTCUTS
from normkit.ops import checks
from normkit.ops.loss import TOKEN_LOG_PROBS, scores


@fx.wrap
def _plain_scores(*args: Any) -> Any:
    call = _checked_call(*args)
    logits = call.data if call.weight is None else call.whole_logits()
    options = call.temperature, call.ignore_index, call.with_entropy
    plain.check(TOKEN_LOG_PROBS, logits, call.targets, *options)
    if not torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        _check_targets(call.targets, logits.size(-1), call.ignore_index)
    return scores(logits, call.targets, *options)


def token_log_probs(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    with_entropy: bool = False,
) -> Any:
    """``log_softmax(logits / temperature)`` at each target, in float32, from one pass over the logits.

    Args:
        logits: ``[..., V]``. A view with dense rows is read in place.
        targets: ``[...]``, int64 or int32. One that is out of range raises on the CPU, and gives NaN on a
            device or in compiled code.
        ignore_index: A token with this target gives 0 and no gradient, and its logits are not read.
        with_entropy: Return ``(log_probs, entropy)``. Both have gradients.
    """
    # On a device, where no target's range is checked, the operator's checks are all that there is to do.
    if not is_dynamo_compiling() and SHORTCUTS.all_plain(logits) and not logits.is_cpu:
        shortcut = SHORTCUTS.operators["token_log_probs"]
        if results := shortcut(True, logits, targets, temperature, ignore_index, with_entropy):
            return results[:2] if with_entropy else results[0]
    return _score({"logits": logits}, targets, temperature, ignore_index, with_entropy)


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    with_entropy: bool = False,
) -> Any:
    """`token_log_probs` of ``linear(hidden, weight, bias)``, whose logits never exist whole.

    The backward makes the logits again. The products follow autocast, and otherwise take the wider dtype of
    hidden ``[..., H]`` and weight ``[V, H]``.
    """
    head = {"hidden": hidden, "weight": weight, **({} if bias is None else {"bias": bias})}
    return _score(head, targets, temperature, ignore_index, with_entropy)


def cross_entropy(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negated `token_log_probs`, in float32. The classes are the last axis, whatever the rank.

    Args:
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
    """
    checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
    log_probs: Tensor = token_log_probs(logits, targets, ignore_index=ignore_index)
    if reduction == "none":
        return -log_probs
    return -log_probs.sum() if reduction == "sum" else -log_probs.sum() / (targets != ignore_index).sum()


def _score(
    floats: dict[str, Any], targets: Any, temperature: Any, ignore_index: Any, with_entropy: Any
) -> Any:
    """``floats`` has the logits, or what makes them."""
    if plain.needs_plain_pytorch(*floats.values(), targets):
        results = _plain_scores(floats, targets, temperature, ignore_index, with_entropy)
    else:
        results = _run(_checked_call(floats, targets, temperature, ignore_index, with_entropy))
    return (results[0], results[1]) if with_entropy else results[0]


def _checked_call(floats: dict[str, Any], targets: Any, temperature: Any, ignored: Any, entropy: Any) -> Call:
    """The operator would name its own operands, and see only a chunk or a shard of them."""
    tensors = {**floats, "targets": targets}  # Dynamo 2.6 cannot trace | of dicts.
    for name, tensor in tensors.items():
        check_type(name, tensor, Tensor)
    check_type("temperature", temperature, float)
    check_type("ignore_index", ignored, int)
    check_type("with_entropy", entropy, bool)
    if isinstance(temperature, Tensor) and temperature.requires_grad:
        raise TypeError("temperature gets no gradient: to train it, divide the logits by it")
    checks.check_floats(**floats)
    checks.check_places(tensors)
    checks.check_storage(**tensors)
    checks.check_dtype("targets", targets, torch.int64, torch.int32)
    split = [hasattr(tensor, "device_mesh") for tensor in tensors.values()]
    if any(split) and not all(split[:-1]):
        raise TypeError(f"{' and '.join(floats)} must be DTensors if any argument is")
    (name, data), weight, bias = next(iter(floats.items())), floats.get("weight"), floats.get("bias")
    if data.dim() == 0:
        raise ValueError(f"{name} must have at least 1 axis, got []")
    checks.check_shape("targets", targets, data.shape[:-1], f"{name} without its last axis")
    dtype, device = data.dtype, data.device.type
    if weight is not None:
        if not checks.same_sizes(weight.shape[1:], data.shape[-1:]):
            raise ValueError(f"weight must be [V, {data.size(-1)}] to match hidden, got {list(weight.shape)}")
        checks.check_shape("bias", bias, weight.shape[:1], "weight")
        dtype = torch.promote_types(dtype, weight.dtype)
        if dtype != torch.float64 and device != "meta" and is_autocast_enabled(device):
            dtype = get_autocast_dtype(device)
    return Call(data, weight, bias, targets, dtype, float(temperature), ignored, bool(entropy))


def _check_targets(targets: Tensor, classes: int, ignore_index: int) -> None:
    """Only where the host has the values at hand. The simulator stands for a device."""
    if torch.compiler.is_compiling() or type(targets) is not Tensor or transforms_active():
        return
    if (targets.is_cpu and current_backend() != "sim") or (classes == 0 and not targets.is_meta):
        # numpy takes a fifth of the time for so few numbers.
        values = targets.cpu().numpy()
        wrong = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
        if len(wrong):
            raise ValueError(
                f"targets must be from 0 to {classes - 1}, or be {ignore_index}, got {int(wrong[0])}"
            )


def _run(call: Call) -> list[Tensor]:
    classes = call.data.size(-1) if call.weight is None else call.weight.size(0)
    layout = None
    if hasattr(call.data, "device_mesh"):
        from normkit.functional.split_loss import Layout  # Importing DTensor is slow.

        layout = Layout(call.data, call.weight, call.targets)
        call = layout.local(call)
    options: list[Any]
    data, weight, bias, targets, *options = call
    _check_targets(targets, classes, call.ignore_index)
    if weight is not None or not 2 <= data.dim() <= checks.MAX_RANK:
        call = Call(data.reshape(targets.numel(), data.size(-1)), weight, bias, targets.flatten(), *options)
    outputs = (
        layout.score(call) if layout is not None and layout.splits_vocabulary else chunked_head.run(call)
    )
    results = list(outputs[: 1 + call.with_entropy])
    if call.targets is not targets:
        results = [result.view(targets.shape) for result in results]
    return results if layout is None else [layout.whole(result) for result in results]
