import sys
from importlib import import_module

import pytest

from normkit.ops.ada_layer_norm import ADA_LAYER_NORM

# These import torch_npu if it is installed, which fails without CANN. They look once, when imported.
with pytest.MonkeyPatch.context() as hidden:
    hidden.setitem(sys.modules, "torch_npu", None)
    import_module("diffusers")
    import_module("peft")


@pytest.fixture
def fused_calls(monkeypatch):
    """The arguments of each run of torch.ops.normkit.ada_layer_norm. Tracing does not count."""
    calls, allocate = [], ADA_LAYER_NORM.allocate
    names = [argument.name for argument in ADA_LAYER_NORM.overload._schema.arguments]

    def recording(*args):
        calls.append(dict(zip(names, args, strict=True)))
        return allocate(*args)

    monkeypatch.setitem(vars(ADA_LAYER_NORM), "allocate", recording)
    return calls
