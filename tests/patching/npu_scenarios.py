"""Patched models under the real torch_npu and torchair. test_training.py runs these on the virtual NPU."""

import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch_npu
from comparison import assert_as_accurate, assert_same_in_float32, backpropagate, step
from tiny_models import FAMILIES, predict

import normkit
from normkit import aclnn

sys.path.append(str(Path(__file__).resolve().parents[1] / "npu/scenarios"))
from ge_replay import run_compiled


@contextmanager
def launches():
    """The operators that go to the Ascend C kernels."""
    operators, launch = [], aclnn.run_on_npu
    with mock.patch.object(aclnn, "run_on_npu", lambda op, *rest: operators.append(op) or launch(op, *rest)):
        yield operators


def on_cpu(results):
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def both_ways(count):
    return ["NkAdaLayerNorm"] * count + ["NkAdaLayerNormGrad"] * count


def train_one_step(name):
    family = FAMILIES[name]
    stock, model = family.model(), family.model().to("npu")
    normkit.patch(model, strict=True)
    with launches() as operators:
        results = on_cpu(step(model, family.inputs(device="npu")))
    assert operators == both_ways(family.modulations)
    assert_same_in_float32(results, step(stock, family.inputs()))
    for trained in (stock, model):
        torch.optim.SGD(trained.parameters(), lr=1e-3, foreach=False).step()
    after = predict(model, family.inputs(device="npu")).cpu()
    assert not torch.allclose(after, results["output"], atol=1e-3)
    torch.testing.assert_close(after, predict(stock, family.inputs()))


def check_flux_takes_a_step():
    train_one_step("flux")


def check_wan_takes_a_step():
    train_one_step("wan")


def check_rms_sites_give_the_dtypes_of_npu_rms_norm():
    """diffusers calls it on an NPU. The virtual one lacks it, so this stands in: x's dtype, rounded once."""

    def npu_rms_norm(x, gamma, epsilon):
        return (torch.rms_norm(x.float(), gamma.shape, gamma.float(), epsilon).to(x.dtype),)

    family, dtypes = FAMILIES["lumina2"], []
    model, inputs = family.model().to("npu"), family.inputs(device="npu")
    model.layers[0].feed_forward.register_forward_pre_hook(lambda _, args: dtypes.append(args[0].dtype))
    with mock.patch.object(torch_npu, "npu_rms_norm", npu_rms_norm):
        exact = on_cpu(step(model, inputs))
        with torch.autocast("npu", torch.bfloat16):
            stock = on_cpu(step(model, inputs))
        normkit.patch(model, strict=True)
        with torch.autocast("npu", torch.bfloat16), launches() as operators:
            assert_as_accurate(on_cpu(step(model, inputs)), stock, exact)
    assert operators == both_ways(family.modulations)
    assert dtypes[1:] == [torch.bfloat16] * 2


def check_the_lora_example_runs():
    example = Path(__file__).resolve().parents[2] / "examples/lora_finetune.py"
    with mock.patch.object(sys, "argv", [str(example), "--device=npu", "--steps=1"]), launches() as operators:
        runpy.run_path(str(example))
    assert set(operators) == set(both_ways(1))


def check_npu_autocast_gives_the_stock_dtypes():
    """torch_npu runs layer_norm in float32 under autocast, which the CPU does not."""
    family, dtypes = FAMILIES["flux"], []
    model, inputs = family.model().to("npu"), family.inputs(device="npu")
    model.transformer_blocks[0].norm1.register_forward_hook(lambda _, __, out: dtypes.append(out[0].dtype))
    exact = on_cpu(step(model, inputs))
    with torch.autocast("npu", torch.bfloat16):
        stock = on_cpu(step(model, inputs))
    normkit.patch(model)
    with torch.autocast("npu", torch.bfloat16), launches() as operators:
        assert_as_accurate(on_cpu(step(model, inputs)), stock, exact)
    assert operators == both_ways(family.modulations)
    assert dtypes == [torch.float32] * 3


def check_torchair_gets_the_operators_from_a_checkpointed_block():
    block = FAMILIES["wan"].model().blocks[0]
    inputs = [torch.randn(shape) for shape in ((2, 4, 32), (2, 5, 32), (2, 6, 32))]

    def gradients(run, device):
        x, *others = (tensor.to(device, copy=True) for tensor in inputs)
        output = run(x.requires_grad_(), *others)
        block.zero_grad()
        backpropagate(output)
        return [tensor.to("cpu", copy=True) for tensor in (output, x.grad, block.scale_shift_table.grad)]

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(block, *args, None, use_reentrant=False)

    expected = gradients(checkpointed, "cpu")
    normkit.patch(block.to("npu"))
    runs = run_compiled(
        checkpointed, lambda compiled: torch.testing.assert_close(gradients(compiled, "npu"), expected), False
    )
    assert [[node.type for node in run.nodes] for run in runs] == [["NkAdaLayerNorm"] * 2, both_ways(2)]
    for run in runs:
        run.replay()


def check_the_pass_replaces_npu_rms_norm():
    """diffusers calls it on an NPU. The virtual one lacks it, so only a fused graph can run."""

    def modulate(x, weight, scale):
        return torch_npu.npu_rms_norm(x, weight, epsilon=0.1)[0] * (1 + scale)

    x, weight, scale = torch.randn(2, 3, 8), torch.randn(8), torch.randn(2, 1, 8)
    compiled = torch.compile(modulate, backend=normkit.compile_backend("aot_eager"), fullgraph=True)
    output = compiled(x.npu(), weight.npu(), scale.npu()).cpu()
    torch.testing.assert_close(output, torch.rms_norm(x, [8], weight, 0.1) * (1 + scale))
