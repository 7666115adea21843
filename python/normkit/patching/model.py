"""normkit.patch and normkit.unpatch."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from normkit._torch_internals import has_children, has_hooks
from normkit.patching.blocks import CONTAINERS, traced_parts
from normkit.patching.expression import Site
from normkit.patching.forward import is_wrapped, own_function, patched_forward
from normkit.patching.hub_kernels import keep_patches_through_train, stop_keeping_patches
from normkit.patching.norms import HAS_HOOKS, NormForward
from normkit.patching.recognition import Plan, Recogniser, may_be_a_norm
from normkit.patching.report import NORM, PatchReport
from normkit.patching.sites import QUERY_AND_KEY_NORMS, SITES_BY_CLASS, full_name
from normkit.patching.tracing import BlockForward, Tracer

_TRY_TRACING = "patch(model, trace=True) also fuses rotary embeddings, residuals and any model's modulations"
_PATCH_FIRST = "call patch before anything that wraps a module's forward, such as offloading"
_REPLACED = "the norm's forward has been replaced"


class _Norm(NamedTuple):
    name: str
    module: nn.Module
    owner: nn.Module
    """The module whose forward calls it."""
    attribute: str
    """Its name in the owner."""
    plan: Plan | None
    """None if it is only named like a norm."""


def patch(model: nn.Module, *, strict: bool = False, trace: bool = False) -> PatchReport:
    """Make each of the model's norms one operator, forward and backward, with what lies around it.

    Norms are recognised by what their forward computes. The modulations of diffusers' best-known
    transformers are fused with them. Under ``torch.compile`` the model gets all that ``trace`` gives. It is
    changed in place and its state dict stays the same. Calling this again is harmless.

    Args:
        model: A model or one of its blocks, such as ``pipeline.transformer``.
        strict: Raise, and change nothing, if a norm would be skipped or none would be fused.
        trace: Run the repeated blocks through Dynamo, with no compiler, and so fuse the modulations,
            rotary embeddings and residuals of any model. The first step takes some seconds longer.

    Returns:
        A report, which the model keeps up to date as it runs.
    """
    _check_is_module(model)
    norms = list(_norms_of(model, ""))
    blocks = _blocks_to_trace(model, norms) if trace else []
    report = PatchReport({}, {}, _TRY_TRACING if norms and not trace else None)
    names = {module: name for name, module in model.named_modules()}
    for block in [block for block in blocks if _is_out_of_reach(block)]:
        report.note_skipped(names[block], "its forward has been wrapped, so it is not traced")
        report.advice = _PATCH_FIRST
        blocks.remove(block)
    traced = {part for block in blocks for part in block.modules()}
    sites = [_assess(norm, report, norm.module in traced) for norm in norms]
    if strict and (report.skipped or not (report.fused or (blocks and norms))):
        problem = (
            "would skip some norms" if report.skipped else f"found nothing to fuse in {type(model).__name__}"
        )
        raise ValueError(f"patch(strict=True) {problem}, so it changed nothing.\n{report}")

    unpatch(model)
    for norm, site in zip(norms, sites, strict=True):
        if _can_patch(norm):
            (patched_forward(norm.module) or NormForward(norm.module)).install(norm.name, report)
            vars(norm.module)["normkit_site"] = site or vars(norm.module).get("normkit_site")
    tracers: dict[type, Tracer] = defaultdict(Tracer)
    for block in blocks:
        (patched_forward(block) or BlockForward(block, tracers[type(block)])).install(names[block], report)
    for module in names:
        keep_patches_through_train(module)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``, for a whole model or one of its blocks."""
    _check_is_module(model)
    for module in model.modules():
        stop_keeping_patches(module)
        if (forward := patched_forward(module)) is not None:
            forward.remove()


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass its .transformer" if hasattr(model, "transformer") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def _norms_of(
    module: nn.Module, name: str, owner: nn.Module | None = None, attribute: str = ""
) -> Iterator[_Norm]:
    if type(module).forward is nn.LayerNorm.forward:
        yield _Norm(name, module, module if owner is None else owner, attribute, Plan(None, None))
        return
    plan = Recogniser().typical_plan(module) if may_be_a_norm(module) else None
    if plan is not None or _is_named_like_a_norm(module):
        yield _Norm(name, module, module if owner is None else owner, attribute, plan)
        return
    if owner is None or type(module) not in CONTAINERS:
        owner, attribute = module, ""
    for key, child in module.named_children():
        yield from _norms_of(child, f"{name}.{key}".lstrip("."), owner, f"{attribute}.{key}".lstrip("."))


def _is_named_like_a_norm(module: nn.Module) -> bool:
    """Only so that the report can say why it is left alone."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    return re.search("(Layer|RMS)Norm", type(module).__name__) is not None and not has_children(module)


def _blocks_to_trace(model: nn.Module, norms: list[_Norm]) -> list[nn.Module]:
    unknown = {norm.owner for norm in norms if full_name(_author(norm.owner)) not in SITES_BY_CLASS}
    return traced_parts(model, {norm.module for norm in norms}, unknown)


def _is_out_of_reach(module: nn.Module) -> bool:
    """Whether a wrapper holds the stock forward, and would never call a patched one."""
    return is_wrapped(module) and patched_forward(module) is None


def _can_patch(norm: _Norm) -> bool:
    if _is_out_of_reach(norm.module) or own_function(norm.module) is not None:
        return False
    # Even where its own forward is left alone, a norm asks torch.compile for the graph pass.
    return norm.plan is not None or isinstance(norm.module, nn.LayerNorm | nn.RMSNorm)


def _author(owner: nn.Module) -> type:
    return next(cls for cls in type(owner).__mro__ if "forward" in vars(cls))


def _assess(norm: _Norm, report: PatchReport, is_traced: bool) -> Site | None:
    """Note what to expect of a norm, and return its site if it will wait for a modulation."""
    author = _author(norm.owner)
    site = _known_site(norm.owner, author, norm.attribute)
    is_unmodulated = site is None and (
        full_name(author) in SITES_BY_CLASS or norm.attribute in QUERY_AND_KEY_NORMS
    )
    obstacle = None
    if norm.plan is None:
        obstacle = f"{type(norm.module).__name__}'s forward is not a plain norm of the last axis"
    elif not _can_patch(norm):
        obstacle, report.advice = _REPLACED, _PATCH_FIRST if is_wrapped(norm.module) else report.advice
    elif site is not None:
        obstacle = _obstacle_to_waiting(norm, author)
    elif norm.plan.fused is not None:
        report.note_fused(norm.name, NORM)
    elif not is_traced:
        obstacle = f"{author.__name__}.{norm.attribute} is not a known site, so only tracing can fuse it"
    if obstacle is not None and not is_unmodulated:
        report.note_skipped(norm.name, obstacle)
    elif site is not None:
        report.note_fused(norm.name, site.ending.value)
        return site
    return None


def _known_site(owner: nn.Module, author: type, attribute: str) -> Site | None:
    for sites in SITES_BY_CLASS.get(full_name(author), ()):
        applies = sites.only_if is None or getattr(owner, sites.only_if[0], None) == sites.only_if[1]
        if applies and attribute in sites.attributes:
            return Site(f"{author.__name__}.{attribute}", author.__module__, sites.ending)
    return None


def _obstacle_to_waiting(norm: _Norm, author: type) -> str | None:
    if has_hooks(norm.module):
        return HAS_HOOKS
    # A wrapper, as for offloading, still calls the class's own forward.
    if inspect.unwrap(own_function(norm.owner) or author.forward).__module__ != author.__module__:  # type: ignore[attr-defined]
        return f"{author.__name__}'s forward has been replaced"
    return None
