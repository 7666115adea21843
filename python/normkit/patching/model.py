"""normkit.patch and normkit.unpatch."""

import inspect
import re
from collections.abc import Iterator

from torch import nn

from normkit.patching import norms
from normkit.patching.expression import Site
from normkit.patching.report import PatchReport
from normkit.patching.sites import QUERY_AND_KEY_NORMS, SITES_BY_CLASS, full_name
from normkit.patching.torch_internals import has_hooks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def patch(model: nn.Module, *, strict: bool = False) -> PatchReport:
    """Make the model run ``norm(x) * (1 + scale) + shift`` as one operator, forward and backward.

    In eager mode this covers the known sites of diffusers' transformers. Under ``torch.compile`` it
    covers any such expression in a graph that holds one of the model's norms. The model is changed in
    place and its state dict stays the same. Calling it again is harmless.

    Args:
        model: A model or one of its blocks, such as ``pipeline.transformer``.
        strict: Raise, and change nothing, if a norm would be skipped or none would be fused.
    """
    _check_is_module(model)
    fused: dict[str, str] = {}
    skipped: dict[str, str] = {}
    sites: dict[nn.Module, Site | None] = {}
    for name, owner, attribute, norm in _norms_of(model, ""):
        author = next(cls for cls in type(owner).__mro__ if "forward" in vars(cls))
        site = None
        if full_name(author) not in SITES_BY_CLASS:
            obstacle: str | None = f"{author.__name__}.{attribute} is not a known site"
        elif (site := _known_site(owner, author, attribute)) is None:
            continue
        else:
            obstacle = _obstacle(owner, author, norm)
        if site is not None and obstacle is None:
            fused[name] = site.ending.value
        else:
            skipped[name] = str(obstacle)
        if norms.can_patch(norm):
            sites[norm] = sites.get(norm) or (site if name in fused else None)
    report = PatchReport(fused, skipped)
    if strict and (skipped or not fused):
        problem = "would skip some norms" if skipped else f"found nothing to fuse in {type(model).__name__}"
        raise ValueError(f"patch(strict=True) {problem}, so it changed nothing.\n{report}")
    for norm, site in sites.items():
        norms.patch_norm(norm, site)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo ``patch``, for a whole model or one of its blocks."""
    _check_is_module(model)
    for module in model.modules():
        if isinstance(module, norms.PatchedNorm):
            norms.unpatch_norm(module)


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass its .transformer" if hasattr(model, "transformer") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def _norms_of(
    owner: nn.Module, prefix: str, container: nn.Module | None = None, path: str = ""
) -> Iterator[tuple[str, nn.Module, str, nn.Module]]:
    """Each row norm's name, the module whose forward calls it, its name in there, and the norm."""
    for attribute, child in (owner if container is None else container).named_children():
        name = path + attribute
        if _is_row_norm(child):
            if attribute not in QUERY_AND_KEY_NORMS:
                yield prefix + name, owner, name, child
        elif type(child) in _CONTAINERS:
            yield from _norms_of(owner, prefix, child, name + ".")
        else:
            yield from _norms_of(child, f"{prefix}{name}.")


def _is_row_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    return re.search("(Layer|RMS)Norm", type(module).__name__) is not None and not list(module.children())


def _known_site(owner: nn.Module, author: type, attribute: str) -> Site | None:
    for sites in SITES_BY_CLASS[full_name(author)]:
        applies = sites.only_if is None or getattr(owner, sites.only_if[0], None) == sites.only_if[1]
        if applies and attribute in sites.attributes:
            return Site(f"{author.__name__}.{attribute}", author.__module__, sites.ending)
    return None


def _obstacle(owner: nn.Module, author: type, norm: nn.Module) -> str | None:
    """Why a known site cannot be fused in eager mode."""
    if not norms.can_defer(norm):
        return f"{full_name(norms.stock_class(norm))} is not a known norm class"
    if has_hooks(norm):
        return "the norm has hooks, which must see its output"
    if "forward" in vars(norm):
        return "the norm's forward has been replaced"
    # A forward that is no method is a wrapper, as for offloading, and still calls the class's own.
    if inspect.ismethod(owner.forward) and inspect.unwrap(owner.forward).__module__ != author.__module__:
        return f"{author.__name__}'s forward has been replaced"
    return None
