"""Patched models under the real torch_npu and torchair. tests/npu/test_scenarios.py runs these."""

import runpy
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_npu
from comparison import assert_as_accurate, assert_same_in_float32, backpropagate, step
from small_models import Block, model_of
from swapped_by_hand import swapped_qwen3
from tiny_models import DIFFUSERS, FAMILIES, QWEN3, predict
from torch_npu.utils import _step

import normkit
from support import forward_backward

sys.path.append(str(Path(__file__).resolve().parents[1] / "npu/scenarios"))
from ge_replay import run_compiled


def on_cpu(results):
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def launched(run):
    """How often each of the Ascend C kernels ran."""
    return Counter(launch.op for launch in run.launches if launch.op.startswith("Nk"))


def skip_if_stock_fails(family):
    """These releases of diffusers fail on any NPU, with no patch."""
    if family.class_name == "FluxTransformer2DModel" and DIFFUSERS.minor == 35:
        pytest.skip("diffusers 0.35 cannot build Flux beside torch_npu")
    if family.class_name == "LTXVideoTransformer3DModel" and DIFFUSERS.minor <= 35:
        pytest.skip("this diffusers calls npu_rms_norm without a weight")


def train_one_step(family):
    skip_if_stock_fails(family)
    # On the CPU, diffusers' RMSNorm would call npu_rms_norm too. So the stock model is on the NPU as well.
    stock, model, inputs = family.model().to("npu"), family.model().to("npu"), family.inputs(device="npu")
    report = normkit.patch(model, strict=True)
    with normkit.simulate() as run:
        results = on_cpu(step(model, inputs))
    counts = launched(run)
    assert counts["NkRowNorm"] >= family.modulations - family.has_inline_head, family.class_name
    # The last block's text stream may lead to no output.
    assert counts["NkRowNormGrad"] >= max(counts["NkRowNorm"] - 2, 1), family.class_name
    assert counts["NkNormRope"] == counts["NkNormRopeGrad"] == family.rotations
    assert all("/residual" in site or site == "norm_out/modulation" for site in report.skipped), report
    assert_same_in_float32(results, on_cpu(step(stock, inputs)))
    for trained in (stock, model):
        torch.optim.SGD(trained.parameters(), lr=1e-3, foreach=False).step()
    after = predict(model, inputs).cpu()
    assert not torch.allclose(after, results["output"], atol=1e-4)
    torch.testing.assert_close(after, predict(stock, inputs).cpu(), rtol=1e-4, atol=1e-4)


def for_families(families):
    for family in families:
        with suppress(pytest.skip.Exception):  # for a class that an older diffusers lacks or fails on
            train_one_step(family)


def check_flux_wan_and_qwen3_take_a_step():
    for_families((FAMILIES["flux"], FAMILIES["wan"], QWEN3))


def check_slowly_every_family_takes_a_step():
    for_families(FAMILIES.values())


def check_slowly_rms_sites_give_the_dtypes_of_npu_rms_norm():
    """diffusers calls it on an NPU, and a float32 weight does not widen its result."""
    family, dtypes = FAMILIES["lumina2"], []
    model, inputs = family.model().to("npu"), family.inputs(device="npu")
    model.layers[0].feed_forward.register_forward_pre_hook(lambda _, args: dtypes.append(args[0].dtype))
    exact = on_cpu(step(model, inputs))
    with torch.autocast("npu", torch.bfloat16):
        stock = on_cpu(step(model, inputs))
    normkit.patch(model, strict=True)
    with torch.autocast("npu", torch.bfloat16), normkit.simulate() as run:
        assert_as_accurate(on_cpu(step(model, inputs)), stock, exact)
    assert launched(run)["NkRowNorm"] >= family.modulations
    assert dtypes[1:] == [torch.bfloat16] * 2


def check_torch_npus_wrapper_of_module_calls_cuts_as_a_hook_does():
    """NPU_ASD_ENABLE and PERF_DUMP_CONFIG make torch_npu install it."""
    block, given = Block().npu(), [torch.randn(2, length, 8).npu() for length in (5, 1)]
    expected, report = block(*given).cpu(), normkit.patch(block)
    with mock.patch.object(torch.nn.Module, "__call__", _step._custom_call), normkit.simulate() as run:
        torch.testing.assert_close(block(*given).cpu(), expected)
    assert (report.kinds, list(report.skipped)) == ({"norm(x)": 1, "x + gate * y": 2}, ["/modulation"]), (
        report
    )
    assert launched(run) == {"NkRowNorm": 3}


@torch.no_grad()
def check_npugraph_ex_captures_a_patched_block_and_replays_it():
    if "npugraph_ex" not in torch.compiler.list_backends():
        pytest.skip(f"torch_npu {torch_npu.__version__} has no npugraph_ex")
    block = Block().npu()
    given = [[tensor.npu() for tensor in (torch.randn(2, 5, 8), torch.randn(2, 1, 8))] for _ in range(3)]
    expected = [block(*inputs).cpu() for inputs in given]
    normkit.patch(block)
    compiled = torch.compile(block, backend="npugraph_ex", fullgraph=True, dynamic=False)
    for number, inputs in enumerate(given):
        with normkit.simulate() as run:
            torch.testing.assert_close(compiled(*inputs).cpu(), expected[number])
        assert number == 0 or launched(run) == {"NkRowNorm": 3}
    if torch.__version__ >= "2.7":  # Before, it is a mode of torchair, and counts nothing.
        assert sum(torch._dynamo.utils.counters["npugraph_ex"].values()) == 1


def assert_same_on_both(on_npu, formula, *shapes):
    """Values and gradients, against float64 autograd of the formula on the CPU."""
    tensors = [torch.randn(shape) for shape in shapes]
    grad = torch.randn(shapes[0])
    results = forward_backward(on_npu, [tensor.npu() for tensor in tensors], grad.npu())
    expected = forward_backward(formula, [tensor.double() for tensor in tensors], grad.double())
    torch.testing.assert_close([result.cpu() for result in results], [value.float() for value in expected])


def check_npu_rms_norm():
    for axes in ((8,), (3, 8)):
        assert_same_on_both(
            lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.1)[0],
            lambda x, gamma: torch.rms_norm(x, gamma.shape, gamma, 0.1),
            *((2, 3, 8), axes),
        )


def check_npu_rotary_mul():
    for mode, partners, signs in (
        ("half", [2, 3, 0, 1], [-1, -1, 1, 1]),
        ("interleave", [1, 0, 3, 2], [-1, 1, -1, 1]),
    ):
        assert_same_on_both(
            partial(torch_npu.npu_rotary_mul, rotary_mode=mode),
            lambda x, cos, sin, partners=partners, signs=signs: (
                x * cos + x[..., partners] * torch.tensor(signs) * sin
            ),
            *((2, 3, 2, 4), (1, 3, 1, 4), (1, 3, 1, 4)),
        )


def check_slowly_the_lora_example_runs():
    skip_if_stock_fails(FAMILIES["flux"])
    example = Path(__file__).resolve().parents[2] / "examples/lora_finetune.py"
    with (
        mock.patch.object(sys, "argv", [str(example), "--device=npu", "--steps=1"]),
        normkit.simulate() as run,
    ):
        runpy.run_path(str(example))
    assert set(launched(run)) == {"NkRowNorm", "NkRowNormGrad", "NkNormRope", "NkNormRopeGrad"}


def check_npu_autocast_gives_the_stock_dtypes():
    """torch_npu runs layer_norm in float32 under autocast, which the CPU does not."""
    if DIFFUSERS.minor <= 35:
        pytest.skip("this Flux needs npu_fusion_attention in 16 bits, which the virtual NPU lacks")
    family, dtypes = FAMILIES["flux"], []
    model, inputs = family.model().to("npu"), family.inputs(device="npu")
    model.transformer_blocks[0].norm1.register_forward_hook(lambda _, __, out: dtypes.append(out[0].dtype))
    exact = on_cpu(step(model, inputs))
    with torch.autocast("npu", torch.bfloat16):
        stock = on_cpu(step(model, inputs))
    normkit.patch(model)
    with torch.autocast("npu", torch.bfloat16), normkit.simulate() as run:
        assert_as_accurate(on_cpu(step(model, inputs)), stock, exact)
    assert launched(run)["NkNormRopeGrad"] == family.rotations
    assert dtypes == [torch.float32] * 3


def check_a_root_under_npu_autocast_has_the_stock_dtype():
    """Autocast widens a power, and not the square root that it is."""
    model = model_of(lambda self, x: (self.norm(x), x**0.5, x**-0.5)).npu()
    x = torch.rand(2, 8).half().npu()
    with torch.autocast("npu"):
        stock, report = [result.dtype for result in model(x)], normkit.patch(model)
        assert [result.dtype for result in model(x)] == stock
    assert (stock[1], len(report.fused)) == (torch.float32, 1)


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

    block.to("npu")
    expected = gradients(checkpointed, "npu")
    normkit.patch(block)
    runs = run_compiled(
        checkpointed, lambda compiled: torch.testing.assert_close(gradients(compiled, "npu"), expected), False
    )
    forward, backward = (Counter(node.type for node in run.nodes) for run in runs)
    # Three norms with their residuals, four of queries and keys, and the last residual.
    assert (forward, backward["NkRowNormGrad"]) == ({"NkRowNorm": 8}, 8)
    runs[0].replay()


def check_the_pass_replaces_npu_rms_norm_and_npu_rotary_mul():
    def function(x, weight, cos, sin):
        normed = torch_npu.npu_rms_norm(x, weight, epsilon=0.1)[0]
        return torch_npu.npu_rotary_mul(normed, cos, sin, "interleave"), torch_npu.npu_rotary_mul(x, cos, sin)

    inputs = [torch.randn(shape).npu() for shape in ((2, 3, 2, 8), (8,), (1, 3, 1, 8), (1, 3, 1, 8))]
    compiled = torch.compile(function, backend=normkit.compile_backend("aot_eager"), fullgraph=True)
    with normkit.simulate() as run:
        outputs = [output.cpu() for output in compiled(*inputs)]
    torch.testing.assert_close(outputs, [output.cpu() for output in function(*inputs)])
    assert launched(run) == {"NkNormRope": 2}


def check_a_model_that_was_swapped_by_hand_ends_as_well_fused():
    def patched_step():
        model = QWEN3.model().to("npu")
        report = normkit.patch(model)
        with normkit.simulate() as run:
            results = on_cpu(step(model, QWEN3.inputs(device="npu")))
        return results, (report.fused, report.skipped, launched(run))

    stock, sites = patched_step()
    with swapped_qwen3():
        swapped, swapped_sites = patched_step()
    assert_same_in_float32(swapped, stock)
    assert swapped_sites == sites, (swapped_sites, sites)
    assert sites[2]["NkGatedNormGrad"] == 2


def check_slowly_compare_counts_hand_swaps_alike_on_the_npu_and_on_meta():
    def compared(device):
        model, tokens = QWEN3.model().to(device), QWEN3.inputs(device=device)["input_ids"]
        result = normkit.compare(model, lambda model: model(tokens, labels=tokens).loss)
        return result, Counter(each.operator for each in result.stock.each_launch if "npu_r" in each.operator)

    with swapped_qwen3():
        (measured, on_npu), (modelled, on_meta) = compared("npu"), compared("meta")
    assert measured.agrees, measured
    assert "measured on npu" in str(measured)
    assert (on_meta, modelled.report.fused) == (on_npu, measured.report.fused)
    assert on_meta["npu_rms_norm_backward"] == 9


def check_the_pass_takes_npu_swiglu_of_the_last_axis_only():
    def function(x):
        return torch_npu.npu_swiglu(x), torch_npu.npu_swiglu(x, 0)

    x = torch.randn(4, 8).npu()
    with normkit.simulate() as run:
        outputs = [
            output.cpu() for output in torch.compile(function, backend=normkit.compile_backend("eager"))(x)
        ]
    torch.testing.assert_close(outputs, [output.cpu() for output in function(x)])
    assert launched(run) == {"NkGatedNorm": 1}
