"""A model of nobody's, which Dynamo traces in a tenth of a second."""

import copy

import torch
from comparison import backpropagate
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.linear = nn.RMSNorm(8, eps=1e-6), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x, scale):
        x = x + scale * self.linear(self.first(x) * (1 + scale))
        return x + scale * self.second(x).sin()


class Model(nn.Module):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.checkpoints = nn.ModuleList(block() for _ in range(depth)), False

    def forward(self, x, scale):
        for block in self.blocks:
            x = checkpoint(block, x, scale, use_reentrant=False) if self.checkpoints else block(x, scale)
        return x


def inputs(tokens=5):
    torch.manual_seed(tokens)
    return torch.randn(2, tokens, 8, requires_grad=True), (0.3 * torch.randn(2, 1, 8)).requires_grad_()


def gradients(model, tokens=5):
    given = inputs(tokens)
    model.zero_grad()
    output = model(*given)
    backpropagate(output)
    return [output.detach(), *copy.deepcopy([tensor.grad for tensor in (*given, *model.parameters())])]
