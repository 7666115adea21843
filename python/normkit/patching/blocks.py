"""Which of a model's modules get a traced forward. This only reads their classes, and runs nothing.

A block is traced with all that it calls. A stage, which loops over blocks, runs as it is: that loop is where
trainers checkpoint, shard and offload. A block's parts are patched too, for when a cut leaves them outside.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import nn

from normkit.functional.loss import cross_entropy

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NORM_CLASS = re.compile("(Layer|RMS)Norm")
_NORM_CALLS = frozenset({"layer_norm", "rms_norm", "npu_rms_norm", "rsqrt"})
_SIGN_OF_A_NORM = re.compile(r"norm$|rms|^(mean|var|rsqrt)$", re.IGNORECASE)
_ACTIVATION = re.compile(r"(^|_)act(_|$)|activation|silu|swish|gelu|sigmoid", re.IGNORECASE)


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def is_torchs(module: nn.Module) -> bool:
    """Whether PyTorch wrote its forward, as of a linear layer, a container or a distributed wrapper."""
    if isinstance(module, torch.jit.ScriptModule):
        return True
    forward = type(module).forward
    return not inspect.isfunction(forward) or (forward.__module__ or "").startswith("torch.")


def is_named_like_a_norm(module: nn.Module) -> bool:
    """Someone's own norm module, of which the report must speak even if no pattern finds a norm in it."""
    is_leaf = next(module.children(), None) is None
    return is_leaf and not is_torchs(module) and _NORM_CLASS.search(type(module).__name__) is not None


def may_be_a_norm(module: nn.Module) -> bool:
    if is_torchs(module):
        return isinstance(module, nn.LayerNorm | nn.RMSNorm)
    if _NORM_CLASS.search(type(module).__name__):
        return True
    names = {name for code in _code_of(module) for name in code.co_names}
    return next(module.children(), None) is None and any(map(_SIGN_OF_A_NORM.search, names))


def holds_a_norm(module: nn.Module) -> bool:
    return any(
        may_be_a_norm(part) or any(_NORM_CALLS.intersection(code.co_names) for code in _code_of(part))
        for part in module.modules()
    )


def calls_an_activation(module: nn.Module) -> bool:
    return any(_ACTIVATION.search(name) for code in _code_of(module) for name in code.co_names)


def is_a_lora_layer(module: nn.Module) -> bool:
    second = dict(module.named_children()).get("lora_B")
    return second is not None and any(isinstance(part, nn.Linear) for part in second.modules())


def outermost_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The blocks, and each lone norm or head that a stage calls."""
    if not holds_a_norm(module):
        return
    is_layer = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
    if may_be_a_norm(module) or is_layer or not (is_torchs(module) or _is_stage(module)):
        yield module
    else:
        for child in module.children():
            yield from outermost_blocks(child)


def _is_stage(module: nn.Module) -> bool:
    lists = [part for part in module.modules() if isinstance(part, CONTAINERS)]
    members = [member for part in lists for member in part.children() if not may_be_a_norm(member)]
    return any(map(holds_a_norm, members))


def has_a_loss_beside_its_loop(module: nn.Module) -> bool:
    """Whether this is a stage whose own code, which is not traced, takes PyTorch's cross entropy."""
    if is_torchs(module):
        return False
    names = {name for code in _code_of(module) for name in code.co_names}
    is_ours = "normkit" in names or type(module).forward.__globals__.get("cross_entropy") is cross_entropy
    has_loss = (
        "CrossEntropyLoss" in names
        or ("cross_entropy" in names and not is_ours)
        or any(isinstance(child, nn.CrossEntropyLoss) for child in module.children())
    )
    return has_loss and _is_stage(module)


def changes_in_place(module: nn.Module) -> bool:
    """Whether its code has anything like ``x += y``, ``x[i] = y`` or ``x.add_(y)``."""
    return any(map(_has_in_place_operation, _code_of(module)))


@lru_cache(maxsize=4096)
def _has_in_place_operation(code: CodeType) -> bool:
    return any(re.fullmatch("[a-z][a-z_]*_", name) for name in code.co_names) or any(
        step.opname.startswith(("INPLACE_", "STORE_SUBSCR", "STORE_SLICE"))
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


def _code_of(module: nn.Module) -> list[CodeType]:
    return _methods(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _methods(cls: Any) -> list[CodeType]:
    """The code of its forward, and of the methods that this names."""
    own = [base for base in reversed(cls.__mro__) if not base.__module__.startswith("torch.")]
    functions = [
        (name, value) for base in own for name, value in vars(base).items() if inspect.isfunction(value)
    ]
    codes = [(name, getattr(inspect.unwrap(value), "__code__", value.__code__)) for name, value in functions]
    named = {"forward"}.union(*(code.co_names for name, code in codes if name == "forward"))
    return [code for name, code in codes if name in named]
