"""The operators that verl and ms-swift put into Qwen3. Dynamo must be able to import this module."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch_npu
from transformers.models.qwen3 import modeling_qwen3


def norm(self, x):
    return torch_npu.npu_rms_norm(x, self.weight, epsilon=self.variance_epsilon)[0]


def rotary(query, key, cos, sin):
    return [torch_npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (query, key)]


def mlp(self, x):
    return self.down_proj(torch_npu.npu_swiglu(torch.cat((self.gate_proj(x), self.up_proj(x)), -1), dim=-1))


@contextmanager
def swapped_qwen3():
    with (
        mock.patch.object(modeling_qwen3.Qwen3RMSNorm, "forward", norm),
        mock.patch.object(modeling_qwen3.Qwen3MLP, "forward", mlp),
        mock.patch.object(modeling_qwen3, "apply_rotary_pos_emb", rotary),
    ):
        yield
