"""Fine-tune a Flux transformer with LoRA and flow matching. normkit takes one line.

The model is tiny and random and so is the data, so nothing is downloaded. For real work, load
`FluxTransformer2DModel.from_pretrained(...)` and encode your own images and prompts.
On an NPU: --device npu. With no NPU: normkit run examples/lora_finetune.py --device npu
"""

import argparse
import os
import sys

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import torch
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
model = FluxTransformer2DModel(
    in_channels=16,
    num_layers=2,
    num_single_layers=2,
    num_attention_heads=2,
    attention_head_dim=32,
    joint_attention_dim=32,
    pooled_projection_dim=32,
    axes_dims_rope=(8, 12, 12),
)
model.requires_grad_(False)
model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0", "norm1.linear"]))
model.to(args.device).enable_gradient_checkpointing()

report = normkit.patch(model)

latents, noise = torch.randn(2, 4, 16, 16).to(args.device)
noise_levels = torch.rand(4).to(args.device)
conditions = {
    "encoder_hidden_states": torch.randn(4, 8, 32).to(args.device),
    "pooled_projections": torch.randn(4, 32).to(args.device),
    "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)).to(args.device),
    "txt_ids": torch.zeros(8, 3).to(args.device),
}
noisy = torch.lerp(latents, noise, noise_levels[:, None, None])
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)

for step in range(1, args.steps + 1):
    velocity = model(noisy, timestep=noise_levels, **conditions).sample
    loss = torch.nn.functional.mse_loss(velocity, noise - latents)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (1, args.steps) or step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

print(report)
