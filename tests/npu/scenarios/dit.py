"""A small diffusion-transformer block, with normkit's norm or with the plain formula."""

import torch
import torch.nn.functional as F
from torch import nn

import normkit

WIDTH, HEADS = 32, 2


def plain_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-5) * (1 + scale[:, None]) + shift[:, None]


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU("tanh"), nn.Linear(2 * WIDTH, WIDTH))

    def attend(self, x):
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)
        )
        return self.project(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(condition)).chunk(6, -1)
        x = x + gate[:, None] * self.attend(self.norm(x, scale, shift))
        return x + mlp_gate[:, None] * self.mlp(self.norm(x, mlp_scale, mlp_shift))


class BlockWithoutAttention(Block):
    def attend(self, x):
        return self.project(self.qkv(x)[..., :WIDTH])


class PointwiseBlock(Block):
    def __init__(self, norm):
        super().__init__(norm)
        del self.qkv, self.project
        self.mlp = nn.GELU("tanh")

    def attend(self, x):
        return x.tanh()


def make_block(device, kind=Block):
    """The same weights each time. On the CPU it uses nothing of normkit's."""
    torch.manual_seed(0)
    return kind(plain_norm if device == "cpu" else normkit.ada_layer_norm).to(device)


def make_batch(step, device, tokens=6):
    """x, the condition and the target."""
    generator = torch.Generator().manual_seed(step)
    shapes = (2, tokens, WIDTH), (2, WIDTH), (2, tokens, WIDTH)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def train_step(block, optimizer, x, condition, target):
    optimizer.zero_grad()
    loss = F.mse_loss(block(x, condition), target)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(device, steps, make_optimizer):
    """Each step's loss, and the block."""
    block = make_block(device)
    optimizer = make_optimizer(block.parameters())
    return [train_step(block, optimizer, *make_batch(step, device)).item() for step in range(steps)], block
