"""patch beside whatever else wraps a module, changes its class, hooks it or exports it, in any order."""

import copy
import io
import itertools
from contextlib import ExitStack
from types import MethodType

import accelerate
import diffusers.hooks
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from comparison import assert_same_in_float32, backpropagate
from small_models import Block, Model, gradients, inputs, model_of
from tiny_models import FAMILIES, predict
from torch import nn
from torch.nn.utils import parametrize

import normkit

both_forms = pytest.mark.parametrize("trace", [False, True], ids=["norms", "blocks"])
pytestmark = pytest.mark.filterwarnings("error:normkit")


class Same(nn.Module):
    def forward(self, weight):
        return 1 * weight


def swap_class(module):
    module.__class__ = type("Swapped", (type(module),), {})


def swap_back(module):
    module.__class__ = type(module).__base__


def on_each(change, *paths):
    return lambda model: [change(block.get_submodule(path)) for block in model.blocks for path in paths]


WRAPPERS = {
    "offloading": (
        lambda model: accelerate.cpu_offload(model, torch.device("cpu")),
        lambda model: remove_hook_from_module(model, recurse=True),
    ),
    "parametrization": (
        on_each(lambda norm: parametrize.register_parametrization(norm, "weight", Same()), "first", "second"),
        on_each(lambda norm: parametrize.remove_parametrizations(norm, "weight"), "first", "second"),
    ),
    "class swap": (on_each(swap_class, "", "first", "second"), on_each(swap_back, "", "first", "second")),
}


@both_forms
@pytest.mark.parametrize("wrapper", WRAPPERS)
@torch.no_grad()
def test_patch_and_unpatch_in_any_order_with_a_wrapper(wrapper, trace, calls):
    expected = Model(depth=1)(*inputs())
    for our_turns in itertools.combinations(range(4), 2):
        model, theirs = Model(depth=1), iter(WRAPPERS[wrapper])
        ours = iter([lambda model: normkit.patch(model, trace=trace), normkit.unpatch])
        for turn in range(4):
            next(ours if turn in our_turns else theirs)(model)
            calls.clear()
            # Tracing takes time, so it is left to the last turn before unpatch.
            if not trace or not our_turns[0] <= turn < our_turns[1] - 1:
                torch.testing.assert_close(model(*inputs()), expected)
            assert not calls or our_turns[0] <= turn < our_turns[1]
        normkit.patch(model, trace=False)
        torch.testing.assert_close(model(*inputs()), expected)
        assert len(calls) == 1


def test_unpatch_beneath_offloading_gives_the_stock_model(calls):
    family = FAMILIES["cogvideox"]
    model = family.model()
    expected = predict(model, family.inputs())
    normkit.patch(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    normkit.unpatch(model)
    calls.clear()
    assert torch.equal(predict(model, family.inputs()), expected)
    assert not calls


@pytest.mark.slow
def test_leaf_level_offloading_keeps_the_norms_and_rotaries_fused(calls):
    family = FAMILIES["flux"]
    model, cpu = family.model(), torch.device("cpu")
    expected = predict(model, family.inputs())
    report = normkit.patch(model)
    diffusers.hooks.apply_group_offloading(model, cpu, cpu, offload_type="leaf_level")
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    assert (report.kinds["norm(x)"], report.kinds["rotary(x)"]) == (6, 4)


def test_block_level_offloading_keeps_everything_fused(modulations):
    family = FAMILIES["dit"]
    model, cpu = family.model(), torch.device("cpu")
    expected = predict(model, family.inputs())
    report = normkit.patch(model)
    diffusers.hooks.apply_group_offloading(
        model, cpu, cpu, offload_type="block_level", num_blocks_per_group=1
    )
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    assert (len(modulations), list(report.skipped)) == (family.modulations - 1, ["norm_out/modulation"])


@torch.no_grad()
def test_offloading_before_patch(calls):
    model = Model()
    expected = model(*inputs())
    accelerate.cpu_offload(model, torch.device("cpu"))
    report = normkit.patch(model, strict=True)
    torch.testing.assert_close(model(*inputs()), expected)
    assert report.kinds == {"norm(x)": 2, "x + gate * y": 4}
    assert list(report.skipped) == ["blocks.0/modulation", "blocks.1/modulation"]


def test_a_replica_for_data_parallel_uses_its_own_weights(calls):
    norm, x = nn.RMSNorm(8), torch.randn(2, 8)
    normkit.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.full([8], 2.0)
    torch.testing.assert_close(replica(x), 2 * norm(x))
    assert len(calls) == 2


def hook_the_norms(model):
    stack = ExitStack()
    for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
        stack.enter_context(norm.register_forward_hook(lambda _, __, output: output.detach().sum() and None))
    return stack


def hook_everything(model):
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


@both_forms
@pytest.mark.parametrize("hook", [hook_the_norms, hook_everything])
def test_a_recomputation_takes_the_path_of_its_forward_though_hooks_come_and_go(hook, trace):
    family = FAMILIES["dit"]

    def steps(model):
        model.enable_gradient_checkpointing()
        with hook(model):
            hooked = predict(model, family.inputs())
        backpropagate(hooked + predict(model, family.inputs()).sin())
        unhooked = predict(model, family.inputs())
        with hook(model):
            backpropagate(unhooked)
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    model = family.model()
    normkit.patch(model, trace=trace)
    assert_same_in_float32(steps(model), steps(family.model()))


@both_forms
@pytest.mark.parametrize("change", ["patch", "unpatch"])
def test_patch_or_unpatch_between_a_checkpointed_forward_and_its_backward(change, trace, calls):
    if change == "unpatch" and torch.__version__ < "2.8":
        pytest.skip("before torch 2.8 a module cannot tell that it runs in a checkpoint")
    model, given = Model(), inputs()
    expected, model.checkpoints = gradients(model), True
    if change == "unpatch":
        normkit.patch(model, trace=trace)
    output = model(*given)
    normkit.patch(model, trace=trace) if change == "patch" else normkit.unpatch(model)
    backpropagate(output)
    torch.testing.assert_close(given[0].grad, expected[1])
    calls.clear()
    torch.testing.assert_close(gradients(model), expected)
    assert bool(calls) == (change == "patch")


def through_a_file(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


EXPORTS = {
    "script": lambda model, given: through_a_file(torch.jit.script(model)),
    "jit.trace": lambda model, given: through_a_file(torch.jit.trace(model, given)),
    "fx": lambda model, given: torch.fx.symbolic_trace(model),
    "export": lambda model, given: torch.export.export(model, given, strict=False).module(),
    "strict export": lambda model, given: torch.export.export(model, given, strict=True).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@both_forms
@pytest.mark.parametrize("export", EXPORTS)
def test_exporters_see_the_stock_code_and_leave_the_model_patched(export, trace, calls):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block()])

        def forward(self, x, scale):
            return self.blocks[0](x, scale)

    model, given = Outer(), tuple(tensor.detach() for tensor in inputs())
    expected = model(*given)
    normkit.patch(model, trace=trace)
    exported = EXPORTS[export](model, given)
    torch.testing.assert_close(exported(*given), expected)
    assert "normkit." not in str(getattr(exported, "inlined_graph", exported.graph))
    calls.clear()
    model(*given)
    assert calls


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors_get_pytorchs_result(layout):
    stock = nn.Sequential(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)))
    model, rows = copy.deepcopy(stock), [torch.randn(2, 8), torch.randn(5, 8)]
    normkit.patch(model)
    nested = torch.nested.nested_tensor(rows, layout=layout)
    torch.testing.assert_close(model(nested).unbind(), stock(nested).unbind())


@both_forms
@pytest.mark.long
def test_onnx_gets_standard_operators(trace):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model, given = Model(depth=1).eval(), tuple(tensor.detach() for tensor in inputs())
    expected = model(*given)
    normkit.patch(model, trace=trace)
    proto = torch.onnx.export(model, given, dynamo=True, verbose=False).model_proto
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    feeds = {entry.name: tensor.numpy() for entry, tensor in zip(proto.graph.input, given, strict=True)}
    torch.testing.assert_close(torch.from_numpy(ReferenceEvaluator(proto).run(None, feeds)[0]), expected)


@pytest.mark.parametrize("when", ["before a call", "after a call", "after a compiled call"])
@pytest.mark.parametrize("owner", ["class", "base", "instance"])
def test_a_forward_that_is_replaced_after_patch_is_the_one_that_runs(when, owner):
    """verl and Liger replace the forward of a class once the model has been loaded."""

    @torch.compiler.allow_in_graph
    class Base(nn.Module):
        def forward(self, x):
            return self.linear(x)

    class Attention(Base):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

    def replacement(self, x):
        return 100 * self.linear(x)

    model, x = model_of(lambda self, x: x + self.extra(self.norm(x)), Attention), torch.randn(2, 8)
    report, attention = normkit.patch(model), model.blocks[0].extra
    run = torch.compile(model, backend="eager") if "compiled" in when else model
    if when != "before a call":
        run(x)
    if owner == "instance":
        attention.forward = MethodType(replacement, attention)
    else:
        (Attention if owner == "class" else Base).forward = replacement
    result = run(x)
    normkit.unpatch(model)
    torch.testing.assert_close(result, model(x))
    assert not report.skipped
