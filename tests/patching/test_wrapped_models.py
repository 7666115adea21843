"""A patched model inside what training scripts wrap it in. One rank is enough to run the wrappers' code."""

import diffusers.hooks
import pytest
import torch
import torch.distributed as dist
from comparison import assert_same_in_float32, step
from tiny_models import FAMILIES, predict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_module, distribute_tensor

import normkit

pytestmark = pytest.mark.filterwarnings("error:normkit")

COGVIDEO = FAMILIES["cogvideox"]  # Its norms have weights, which the wrappers replace.
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 runs on the CPU from torch 2.7")


def sharded_step(mesh, patch_when):
    model = COGVIDEO.model()
    model.enable_gradient_checkpointing()
    if patch_when == "before":
        normkit.patch(model, strict=True)
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    if patch_when == "after":
        normkit.patch(model, strict=True)
    results = step(model, COGVIDEO.inputs())
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in results.items()
    }


@needs_fsdp2
@pytest.mark.parametrize("patch_when", ["before", "after"])
def test_fsdp2_with_checkpointing(patch_when, mesh, modulations):
    assert_same_in_float32(sharded_step(mesh, patch_when), sharded_step(mesh, "never"))
    assert len(modulations) == 2 * COGVIDEO.modulations - 1


@needs_fsdp2
def test_a_norm_sharded_by_itself_takes_the_plain_path(mesh, modulations):
    model = COGVIDEO.model()
    expected = predict(model, COGVIDEO.inputs())
    normkit.patch(model)
    fully_shard(model.norm_out.norm, mesh=mesh)
    torch.testing.assert_close(predict(model, COGVIDEO.inputs()), expected)
    assert len(modulations) == COGVIDEO.modulations - 1
    normkit.unpatch(model)
    torch.testing.assert_close(predict(model, COGVIDEO.inputs()), expected)
    assert len(modulations) == COGVIDEO.modulations - 1


def test_a_dtensor_takes_the_plain_path(mesh, modulations):
    block = FAMILIES["flux"].model().norm_out
    inputs = torch.randn(2, 4, block.linear.in_features), torch.randn(2, block.linear.in_features)
    expected = block(*inputs)
    normkit.patch(block, strict=True)
    output = distribute_module(block, mesh)(*(distribute_tensor(tensor, mesh) for tensor in inputs))
    torch.testing.assert_close(output.full_tensor(), expected)
    assert not modulations


def test_ddp_under_compile_which_splits_the_graph_at_each_bucket(mesh, modulations, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
    family = FAMILIES["ltx"]
    model = family.model()
    stock = step(model, family.inputs())
    normkit.patch(model)
    torch._dynamo.reset()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)
    assert_same_in_float32(step(model, family.inputs(), run=torch.compile(wrapped, backend="eager")), stock)
    assert len(modulations) == family.modulations


def test_diffusers_own_hooks_on_the_blocks(modulations):
    family = FAMILIES["flux"]
    model = family.model()
    expected = predict(model, family.inputs())
    for module in (model, *model.transformer_blocks):
        registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module)
        registry.register_hook(diffusers.hooks.ModelHook(), "nothing")
    normkit.patch(model, strict=True)
    torch.testing.assert_close(predict(model, family.inputs()), expected)
    assert len(modulations) == family.modulations
