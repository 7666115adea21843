import logging
import sys
from importlib import import_module

import pytest
import torch

from normkit import native

# These import torch_npu if it is installed, which fails without CANN. They look once, when imported.
with pytest.MonkeyPatch.context() as hidden:
    hidden.setitem(sys.modules, "torch_npu", None)
    import_module("diffusers")
    import_module("peft")
    import_module("transformers.modeling_utils")

# pytest gives its handlers to each logger that does not propagate. If this one has any, Dynamo writes out
# every graph and tensor for it, and tracing takes far longer.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture
def on_call(monkeypatch):
    """Gives a function the arguments of each run of row_norm and norm_rope. Tracing does not count."""

    # The first call loads the native path, if it is there, and that sets the shortcuts.
    torch.ops.normkit.row_norm(torch.ones(1))

    def listen(record):
        running = []

        def recorded(run, declared):
            def recording(*args, **kwargs):
                # The autograd kernel calls the operator a second time.
                if type(args[0]) is torch.Tensor and not running:
                    defaults = {argument.name: argument.default_value for argument in declared}
                    record(defaults | dict(zip(defaults, args, strict=False)) | kwargs)
                running.append(run)
                try:
                    return run(*args, **kwargs)
                finally:
                    running.pop()

            return recording

        for name in ("row_norm", "norm_rope"):
            overload = getattr(torch.ops.normkit, name).default
            monkeypatch.setattr(overload, "_op", recorded(overload._op, overload._schema.arguments))
            # The native path's shortcut would go past it. The tests that do not listen take that way.
            monkeypatch.setitem(native.SHORTCUTS.operators, name, lambda *_: None)

    return listen


@pytest.fixture
def calls(on_call):
    found = []
    on_call(found.append)
    return found


@pytest.fixture
def modulations(on_call):
    """The calls that multiply a norm by a scale."""
    found = []
    on_call(lambda call: call.get("scale") is None or found.append(call))
    return found


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def mesh(monkeypatch):
    """One rank is enough to run the code of the distributed wrappers."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()
