"""The loss of any one of PyTorch's private names leaves a patched model that works."""

import re
from pathlib import Path

import pytest

import normkit
from support import run_python

SOURCES = sorted(Path(normkit.__file__).parent.glob("_torch_internals/*.py"))
FOUND_AT_IMPORT = [name for path in SOURCES for name in re.findall(r'find\("([\w.]+)"\)', path.read_text())]
# Those that PyTorch itself runs without.
USED_LATER = [
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_dispatch.python.enable_python_dispatcher",
    "_dynamo.convert_frame.compile_lock",
    "_dynamo.convert_frame.convert_frame_assert",
    "_dynamo.exc.Unsupported",
    "_dynamo.guards.CheckFunctionManager",
    "_dynamo.hooks.Hooks",
    "_dynamo.side_effects.SideEffects",
    "_dynamo.symbolic_convert.InstructionTranslator",
    "_dynamo.symbolic_convert.InstructionTranslatorBase",
    "_dynamo.types.ConvertFrameReturn",
    "_dynamo.types.FrameAction",
    "_dynamo.variables.AutogradFunctionVariable",
    "_dynamo.variables.TensorVariable.method_register_hook",
    "_dynamo.variables.UnspecializedNNModuleVariable",
    "_dynamo.variables.builder._automatic_dynamic",
    "_dynamo.variables.functions.WrapperUserFunctionVariable",
    "_dynamo.variables.higher_order_ops.CheckpointHigherOrderVariable",
    "_subclasses.FakeTensor",
    "utils._python_dispatch._disable_current_modes",
]
QUICK = [
    "_C._current_autograd_node",
    "_dynamo.convert_frame.convert_frame_assert",
    "_dynamo.types.FrameAction",
]

# Each name is removed in a forked process, after torch has been imported and before normkit is.
SCRIPT = """
import operator, os, sys, warnings
import torch, torch._dynamo
sys.path.append({folder!r})
warnings.simplefilter("ignore")

def works():
    from small_models import Model, gradients
    stock, model = Model(depth=1), Model(depth=1)
    normkit.patch(model)
    for each in (stock, model):
        each.blocks[0].linear.register_forward_hook(lambda _, __, out: 2 * out)
    for tokens in (5, 6):
        torch.testing.assert_close(gradients(model, tokens), gradients(stock, tokens))

for path in {names!r}:
    if not (child := os.fork()):
        owner, _, name = path.rpartition(".")
        owner = operator.attrgetter(owner)(torch) if owner else torch
        lost = getattr(owner, name, None)
        if torch.__version__ >= "2.13" or lost is not None:
            delattr(owner, name)
        import normkit.patching
        if path in {at_import!r}:  # PyTorch needs some of them itself. This is as if it had renamed them.
            setattr(owner, name, lost)
        works()
        os._exit(0)
    print(path, os.waitpid(child, 0)[1], flush=True)
"""


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(FOUND_AT_IMPORT + USED_LATER, marks=pytest.mark.slow)], ids=["some", "all"]
)
@pytest.mark.long
def test_each_name_in_turn(names):
    assert QUICK[0] in FOUND_AT_IMPORT
    printed = run_python(
        SCRIPT.format(folder=str(Path(__file__).parent), names=names, at_import=FOUND_AT_IMPORT), timeout=1200
    )
    assert printed.splitlines() == [f"{name} 0" for name in names]
