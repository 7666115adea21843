"""normkit.patch and normkit.unpatch."""

import warnings
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from normkit.patching import blocks
from normkit.patching.forward import PatchedForward, is_out_of_reach, patched_forward
from normkit.patching.graph.skipping import KINDS, disabled_by_name, parse_skip, pattern_of
from normkit.patching.hub_kernels import keep_patches_through_train, stop_keeping_patches
from normkit.patching.model_loss import hand_back_loss, take_over_loss
from normkit.patching.report import PatchReport
from normkit.patching.scope import Scope, is_query_or_key_norm

_BESIDE_THE_LOOP = "it is written beside the loop over the blocks, which is not traced"


def patch(
    model: nn.Module, *, strict: bool = False, trace: bool = True, skip: Iterable[str] = ()
) -> PatchReport:
    """Fuse each of the model's norms with its residual, modulation or rotary embedding, forward and backward.

    The model's blocks run through Dynamo, with no compiler, and their arithmetic decides what is fused. The
    first step takes some seconds longer. The model is changed in place and its state dict stays the same.
    A second call replaces the first, with its options and its report.

    Args:
        model: A model or one of its blocks, such as ``pipeline.transformer``.
        strict: Raise if the model has no norm, or one that cannot be fused: here, or else at the first call.
        trace: With False, fuse only inside norm modules.
        skip: Kinds of site to leave alone, such as ``"rotary"``; patterns of module names, such as
            ``"blocks.1?"`` or ``"*.norm_q"``; and sites, such as ``"blocks.0/residual"``.

    Returns:
        A report, which the model fills as it runs.
    """
    check_is_module(model)
    names = {module: name for name, module in model.named_modules()}
    scope = Scope(PatchReport(), _checked(skip, names.values()), strict)
    outermost = list(blocks.outermost_blocks(model))
    if strict and not outermost:
        raise ValueError(f"patch(strict=True) found nothing to fuse in {type(model).__name__}")
    wrapped = [part for block in outermost for part, _ in _parts(block, trace) if is_out_of_reach(part)]
    for part in filter(blocks.holds_a_norm, wrapped):
        advice = "call patch before whatever wraps the forward"
        scope.report.note(names[part], None, "its forward has been replaced", advice)
    if strict and any(
        blocks.may_be_a_norm(part) and not is_query_or_key_norm(names[part]) for part in wrapped
    ):
        raise ValueError(f"patch(strict=True) would skip some norms, so it changed nothing.\n{scope.report}")

    unpatch(model)
    for block in outermost:
        install(block, names[block], scope, trace)
        if trace and block is not model and patched_forward(block) and _is_bare_norm(block):
            scope.report.note(
                f"{names[block]}/modulation",
                None,
                _BESIDE_THE_LOOP,
                "that is one site in a step; in a module of its own with its norm, it would be fused",
            )
    for module, name in names.items():
        keep_patches_through_train(module)
        if trace:
            take_over_loss(module, blocks.join(name, "loss"), scope)
            is_skipped = "loss" in parse_skip(scope.skip).kinds_in(name)
            if not is_skipped and blocks.has_a_loss_beside_its_loop(module):
                advice = "call normkit.cross_entropy there, to save time and memory"
                scope.report.note(f"{name}/loss", None, _BESIDE_THE_LOOP, advice)
    if not outermost:
        scope.report.advice = "patch found no module with a norm; normkit.compile_backend needs none"
    return scope.report


def install(block: nn.Module, name: str, scope: Scope, trace: bool) -> None:
    names, skipped = {part: path for path, part in block.named_modules(prefix=name)}, parse_skip(scope.skip)
    for part, in_place in _parts(block, trace):
        if not is_out_of_reach(part) and not skipped.has(names[part]):
            (patched_forward(part) or PatchedForward(part)).install(names[part], scope, in_place)


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``, for a whole model or any part of it."""
    check_is_module(model)
    told = set()
    for path, module in model.named_modules():
        stop_keeping_patches(module)
        hand_back_loss(module)
        if (forward := patched_forward(module)) is None:
            continue
        # A block around the part is still traced, and must leave the part out.
        name = forward.name.removesuffix(path).rstrip(".") if forward.name.endswith(path) else ""
        if name and forward.active and forward.scope not in told:
            told.add(forward.scope)
            forward.scope.skip += (pattern_of(name),)
            forward.scope.report.forget(name)
        forward.remove()


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass its .transformer" if hasattr(model, "transformer") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def _checked(skip: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    def names_nothing(entry: str) -> bool:
        skipped = parse_skip((entry,))
        return not any(skipped.has(name) or skipped.kinds_in(name) for name in names)

    entries = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    complaint = f"which names no module and is none of {', '.join(KINDS)}"
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(f"skip must hold strings, got {type(entry).__name__}")
        if names_nothing(entry):
            raise ValueError(f"skip has {entry!r}, {complaint}")
    # Only a warning, since the setting may be meant for another model of the process.
    for entry in filter(names_nothing, disabled_by_name()):
        message = f"NORMKIT_DISABLE has {entry!r}, {complaint}. The value 1 disables everything"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return entries


def _parts(module: nn.Module, trace: bool, in_place: bool | None = None) -> Iterator[tuple[nn.Module, bool]]:
    """What to patch of a block, each with whether the block's code around it changes tensors in place."""
    is_norm, is_block = blocks.may_be_a_norm(module), in_place is None
    has_code = is_block or (not blocks.is_torchs(module) and next(module.children(), None) is not None)
    if is_norm or (trace and has_code):
        yield module, bool(in_place)
    for child in module.children():
        yield from _parts(child, trace, in_place or blocks.changes_in_place(module))


def _is_bare_norm(module: nn.Module) -> bool:
    """A norm with no weight of its own is there to be modulated."""
    return blocks.may_be_a_norm(module) and not [*module.children(), *module.parameters()]
