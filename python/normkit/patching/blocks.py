"""Finds the parts of a model that ``trace=True`` traces."""

from collections.abc import Collection, Iterator

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def traced_parts(
    model: nn.Module, norms: Collection[nn.Module], owners: Collection[nn.Module]
) -> list[nn.Module]:
    """The model's repeated blocks, and those of the owners of norms that lie outside them, such as a head."""
    blocks = list(_blocks(model, norms))
    # A model may call its norms as functions. And what the user passes may be a single block.
    blocks = blocks or ([] if norms else list(_blocks(model, None))) or [model]
    inside = {part for block in blocks for part in block.modules()}
    for owner in model.modules():
        if owner in owners and owner not in inside and inside.isdisjoint(owner.modules()):
            blocks.append(owner)
            inside.update(owner.modules())
    return [block for block in dict.fromkeys(blocks) if block not in norms]


def _blocks(module: nn.Module, norms: Collection[nn.Module] | None) -> Iterator[nn.Module]:
    """The members of lists that hold a norm. One with such a list of its own is a stage, not a block."""
    for child in module.children():
        is_member = isinstance(module, CONTAINERS) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_member and _holds(child, norms) and not _is_stage(child, norms):
            yield _unwrapped(child)
        else:
            yield from _blocks(child, norms)


def _holds(module: nn.Module, norms: Collection[nn.Module] | None) -> bool:
    return any(part is not module and (norms is None or part in norms) for part in module.modules())


def _is_stage(module: nn.Module, norms: Collection[nn.Module] | None) -> bool:
    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    return norms is not None and any(_holds(member, norms) for members in lists for member in members)


def _unwrapped(block: nn.Module) -> nn.Module:
    """The block inside the wrappers of checkpointing and FSDP, whose own code must stay outside the graph."""
    while type(block).forward.__module__.startswith("torch.distributed."):
        block = next(block.children())
    return block
