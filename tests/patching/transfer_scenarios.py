"""Code for CUDA, under torch_npu's transfer_to_npu. That cannot be undone, so these run apart."""

import tempfile
from collections import Counter
from pathlib import Path

import torch
from small_models import MakesACudaTensor, Model, gradients, inputs
from tiny_models import DIFFUSERS, FAMILIES, predict, with_dense_tokens
from torch_npu.contrib import transfer_to_npu  # noqa: F401

import normkit


def launched(run):
    return Counter(launch.op for launch in run.launches)


def check_a_checkpointed_model_on_the_cpu_does_not_start_the_npu():
    """A checkpoint raises if the device is started inside it. This must run first."""
    model = Model(depth=1)
    model.checkpoints, report = True, normkit.patch(model)
    gradients(model)
    assert len(report.fused) == 3


def check_a_block_that_makes_a_cuda_tensor():
    model, given = Model(MakesACudaTensor, depth=1).cuda(), [tensor.cuda() for tensor in inputs()]
    expected, report = model(*given).cpu(), normkit.patch(model)
    for run in (model, torch.compile(model, backend="eager")):
        with normkit.simulate() as simulated:
            torch.testing.assert_close(run(*given).cpu(), expected)
        assert (launched(simulated)["NkRowNorm"], launched(simulated)["NkNormRope"]) == (3, 1), (
            run,
            launched(simulated),
            report,
        )
    assert not report.skipped, report


def check_wans_rotaries_are_fused():
    family = FAMILIES["wan"]
    model, given = with_dense_tokens(family.model()).to("cuda"), family.inputs(device="cuda")
    expected, report = predict(model, given).cpu(), normkit.patch(model)
    torch.testing.assert_close(predict(model, given).cpu(), expected, rtol=1e-4, atol=1e-4)
    # In diffusers 0.33 each rotation is an operator apart from its norm.
    kind, sites = ("rotary(x)", 10) if DIFFUSERS.minor < 35 else ("rotary(norm(x))", 8)
    assert (report.kinds[kind], len(report.fused)) == (2, sites), report


def check_slowly_transformers_trainer():
    import trainers

    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), {"per_device_train_batch_size": 2}
        stock = trainers.transformers_trainer(trainers.loaded_model(folder), folder, **options)
        report = normkit.patch(model := trainers.loaded_model(folder), strict=True)
        with normkit.simulate() as run:
            patched = trainers.transformers_trainer(model, folder, **options)
    torch.testing.assert_close(patched, stock, rtol=1e-4, atol=0)
    assert launched(run)["NkNormRopeGrad"] == 3 * 2 * trainers.LAYERS
    assert launched(run)["NkRowNormGrad"] == 3 * (2 * trainers.LAYERS + 1)
    assert not report.skipped, report
