"""Graph mode under the real torchair. Nothing here registers a converter."""

import io
import math
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import dit
import pytest
import torch
from ge_replay import run_compiled, torchair
from torch.utils._pytree import tree_leaves

import normkit
from loss_formula import loss_inputs
from normkit.tools.cases import CASES
from support import forward_backward


def loss_and_gradients(model, block, device, tokens):
    x, condition, target = dit.make_batch(0, device, tokens)
    loss = (model(x.requires_grad_(), condition) - target).square().mean()
    return loss, torch.autograd.grad(loss, [x, *block.parameters()])


def first_and_last_of_each_operator(cases):
    ends = [{case.operator.name: case for case in order} for order in (cases[::-1], cases)]
    return list({case.name: case for end in ends for case in end.values()}.values())


def small_arguments(case):
    return case.arguments(min(case.verify_shapes, key=math.prod), torch.bfloat16, "npu")


def compile_block(dynamic, token_counts):
    # Tracing attention with symbolic sizes takes torchair ten seconds. And up to torch_npu 2.9, a linear
    # layer on the tokens fixes their number.
    lighter = dit.PointwiseBlock if torch.__version__ < "2.10" else dit.BlockWithoutAttention
    kind = lighter if dynamic else dit.Block
    block, on_cpu = dit.make_block("npu", kind), dit.make_block("cpu", kind)

    def use(compiled):
        for tokens in token_counts:
            expected = loss_and_gradients(on_cpu, on_cpu, "cpu", tokens)
            torch.testing.assert_close(
                loss_and_gradients(compiled, block, "npu", tokens), expected, check_device=False
            )

    runs = run_compiled(block, use, dynamic)
    forward_and_backward = [["NkRowNorm"] * 2, ["NkRowNormGrad"] * 2]
    assert [[node.type for node in run.nodes] for run in runs] == forward_and_backward * len(token_counts)
    assert len({run.graph.name for run in runs}) == 2
    assert [run.replay() for run in runs] == [dynamic] * len(runs)


def check_a_block_compiles_with_static_shapes():
    compile_block(False, [6])


def check_a_block_compiles_once_for_dynamic_shapes():
    compile_block(True, [6, 11])


def check_the_loss_compiles_once_for_dynamic_shapes():
    def use(compiled):
        for shape in ((2, 5, 33), (3, 4, 50)):
            logits, targets = loss_inputs(*shape)
            expected = forward_backward(partial(normkit.cross_entropy, targets=targets), [logits], None)
            found = forward_backward(partial(compiled, targets=targets.npu()), [logits.npu()], None)
            torch.testing.assert_close(found, expected, check_device=False)

    runs = run_compiled(normkit.cross_entropy, use, dynamic=True)
    assert [[node.type for node in run.nodes] for run in runs] == [
        ["NkTokenLogProbs"],
        ["NkTokenLogProbsGrad"],
    ] * 2
    assert len({run.graph.name for run in runs}) == 2
    assert all(run.replay() for run in runs)


def check_every_operator_becomes_its_own_node():
    # Their strided inputs reach a GE node dense, with no views.
    cases = first_and_last_of_each_operator(CASES)
    arguments = list(map(small_arguments, cases))
    overloads = [case.operator.overload for case in cases]

    def call_all(arguments):
        return [overload(*args) for overload, args in zip(overloads, arguments, strict=True)]

    (run,) = run_compiled(call_all, lambda compiled: compiled(arguments), dynamic=False)
    assert [node.type for node in run.nodes] == [case.operator.op_type for case in cases]
    run.replay()


def check_the_backward_graph_of_each_kind_of_training_step():
    cases = first_and_last_of_each_operator([case for case in CASES if case.step])
    arguments = [case.trained(small_arguments(case)) for case in cases]

    def call_all(arguments):
        return tree_leaves([case.step.fused(*args) for case, args in zip(cases, arguments, strict=True)])

    def train(compiled):
        outputs = compiled(arguments)
        torch.autograd.backward(outputs, [torch.randn(out.shape).to(out) for out in outputs])

    forward, backward = run_compiled(call_all, train, dynamic=False)
    assert len(backward.nodes) == len(forward.nodes) >= len(cases)
    forward.replay()
    backward.replay()


def check_arguments_may_be_named_or_left_out():
    def function(x, scale, weight):
        return torch.ops.normkit.ada_layer_norm(x, scale, weight=weight, norm="rms", out_dtype=torch.float16)

    arguments = [torch.randn(shape, device="npu") for shape in ((2, 3, 8), (2, 8), (8,))]
    (run,) = run_compiled(function, lambda compiled: compiled(*arguments), dynamic=False)
    (node,) = run.nodes
    assert [bool(edge) for edge in node.input] == [True, True, False, True, False]
    assert (node.attr["norm"].s, node.attr["out_dtype"].i, node.attr["scale_offset"].f) == (b"rms", 1, 1.0)
    run.replay()


def check_the_graph_mode_example():
    example = str(Path(__file__).resolve().parents[3] / "examples/npu_graph_mode.py")
    with (
        mock.patch.object(sys, "argv", [example, "--run-eagerly"]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(example)
    assert "GE graphs: NkRowNorm NkRowNormGrad" in printed.getvalue()


def check_running_a_graph_in_ge_is_refused():
    torch._dynamo.reset()
    compiled = torch.compile(normkit.ada_layer_norm, backend=torchair.get_npu_backend())
    with pytest.raises(Exception, match="virtual NPU has no GE"):
        compiled(torch.ones(1, 2, 8, device="npu"), torch.ones(1, 8, device="npu"))
