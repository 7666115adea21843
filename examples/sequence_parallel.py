"""Adaptive layer norm on a sequence that is split over the ranks, checked against one process.

torchrun --nproc-per-node 2 examples/sequence_parallel.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import normkit


def main() -> None:
    # Importing torch loads torch_npu, where that is installed.
    device = "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"
    dist.init_process_group("hccl" if device == "npu" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    whole_x = torch.randn(2, 257, 384).to(device)
    whole_scale = torch.randn(2, 384).to(device).requires_grad_()

    x = distribute_tensor(whole_x, mesh, [Shard(1)])
    scale = distribute_tensor(whole_scale.detach(), mesh, [Replicate()]).requires_grad_()
    out = normkit.ada_layer_norm(x, scale)  # no communication
    (grad_scale,) = torch.autograd.grad(out, scale, torch.ones_like(out))  # none here either
    assert isinstance(out, DTensor)
    assert isinstance(grad_scale, DTensor)

    expected = torch.nn.functional.layer_norm(whole_x, (384,)) * (1 + whole_scale[:, None])
    (expected_grad,) = torch.autograd.grad(expected.sum(), whole_scale)
    torch.testing.assert_close(out.full_tensor(), expected)
    torch.testing.assert_close(grad_scale.full_tensor(), expected_grad, rtol=0, atol=1e-3)
    if dist.get_rank() == 0:
        print(f"out: {out.placements}, {list(out.to_local().shape)} on this rank")
        print(f"gradient of scale: {grad_scale.placements}")
        print(f"{dist.get_world_size()} ranks on {device} match one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
