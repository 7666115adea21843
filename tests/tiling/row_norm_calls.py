"""Calls of the row-norm operators that go straight to tiling or to the Ascend C kernels."""

from dataclasses import dataclass

import pytest
import torch

from normkit import aclnn
from normkit.aclnn import host
from normkit.tools.cases import select_cases
from normkit.tools.cases.ada_layer_norm import EPSILON
from normkit.tools.cases.case import Sampler
from support import assert_errors_pass

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SOCS = {"Ascend910B1": 48, "Ascend910B3": 40}
both_directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def run_and_check(op_name, args):
    """Run the kernel even on empty tensors, which the torch op answers itself, and judge every output."""
    case = select_cases([op_name])[0]
    operator = case.operator
    outputs = operator.allocate(*args)
    aclnn.run_on_sim(operator.op_type, args[: operator.input_count], args[operator.input_count :], outputs)
    assert_errors_pass(case.errors(args, outputs), op_name)


def statistics(x, first_axis, centred=True):
    """mean and variance about it (or about zero), in float64."""
    axes = tuple(range(first_axis % x.dim(), x.dim()))
    mean = x.double().mean(axes, keepdim=True)
    return mean, (x.double() - mean * centred).square().mean(axes, keepdim=True)


@dataclass(frozen=True)
class AdaCall:
    shape: tuple
    x: torch.dtype = BF16
    out: torch.dtype = BF16
    scale: torch.dtype = BF16
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    shift: bool = True
    per_token: bool = False
    centred: bool = True
    mask: tuple = (True,) * 5

    def _specs(self):
        *batch, tokens, width = self.shape
        scale = ((*batch, tokens if self.per_token else 1, width), self.scale)
        weight, bias = (dtype and ((width,), dtype) for dtype in (self.weight, self.bias))
        return (self.shape, self.x), scale, weight, bias

    def _forward_attrs(self):
        return EPSILON, "layer" if self.centred else "rms", 1.0, self.out

    def tile(self, backward):
        x, scale, weight, bias = self._specs()
        if not backward:
            inputs = [x, scale, scale if self.shift else None, weight, bias]
            return host.tile("NkAdaLayerNorm", inputs, self._forward_attrs())
        rstd = ((*self.shape[:-1], 1), F32)
        inputs = [(self.shape, self.out), x, rstd, rstd if self.centred else None, scale, weight, bias]
        return host.tile("NkAdaLayerNormGrad", inputs, [1.0, list(self.mask)])

    def _tensors(self, sampler):
        return (spec and sampler.normal(*spec, mean=0.5) for spec in self._specs())

    def forward_arguments(self):
        sampler = Sampler(self.shape, self.x)
        x, scale, weight, bias = self._tensors(sampler)
        shift = sampler.normal(scale.shape, self.scale) if self.shift else None
        return x, scale, shift, weight, bias, *self._forward_attrs()

    def backward_arguments(self):
        sampler = Sampler(self.shape, self.x)
        x, scale, weight, bias = self._tensors(sampler)
        mean, variance = statistics(x, -1, self.centred)
        rstd, mean = (variance + EPSILON).rsqrt().float(), mean.float() if self.centred else None
        return sampler.normal(dtype=self.out), x, rstd, mean, scale, weight, bias, 1.0, list(self.mask)

    def check(self, backward):
        if backward:
            run_and_check("ada_layer_norm_grad", self.backward_arguments())
        else:
            run_and_check("ada_layer_norm", self.forward_arguments())


@dataclass(frozen=True)
class LayerNormCall:
    shape: tuple
    norm_axis: int
    params_axis: int
    x: torch.dtype = BF16
    gamma: torch.dtype | None = BF16
    beta: torch.dtype | None = BF16
    v3: bool = True
    mask: tuple = (True,) * 3

    def check(self, backward):
        sampler = Sampler(self.shape, self.x)
        x, axes = sampler.normal(mean=0.5), (self.norm_axis, self.params_axis)
        gamma, beta = (
            dtype and sampler.normal(self.shape[self.params_axis :], dtype)
            for dtype in (self.gamma, self.beta)
        )
        mean, variance = statistics(x, self.norm_axis)
        dy, mask = sampler.normal(), list(self.mask)
        if not backward and self.v3:
            run_and_check("layer_norm_v3", (x, gamma, beta, *axes, EPSILON))
        elif not backward:
            run_and_check("layer_norm", (x, gamma, beta, *axes, EPSILON, "high_precision"))
        elif self.v3:
            rstd = (variance + EPSILON).rsqrt().float()
            run_and_check("layer_norm_grad_v3", (dy, x, rstd, mean.float(), gamma, *axes, mask))
        else:
            run_and_check(
                "layer_norm_grad", (dy, x, variance.float(), mean.float(), gamma, *axes, EPSILON, mask)
            )


def random_size(rng, most):
    """From 1 to `most`, each power of two as likely as any other, and often a round number."""
    size = int(max(most, 1) ** rng.random() + 0.5)
    step = rng.choice([1, 1, 8, 64])
    return size // step * step or size


def random_ada_call(rng, most_elements, most_width):
    width = random_size(rng, most_width)
    rows = max(most_elements // width, 2)
    batches = random_size(rng, min(rows, 600))
    dtypes = [F32, F16, BF16]
    return AdaCall(
        (batches, random_size(rng, rows // batches), width),
        *(rng.choice(dtypes) for _ in range(3)),
        *(rng.choice([None, None, *dtypes]) for _ in range(2)),
        shift=rng.random() < 0.7,
        per_token=rng.random() < 0.25,
        centred=rng.random() < 0.7,
        mask=tuple(rng.random() < 0.7 for _ in range(5)),
    )


def random_layer_norm_call(rng, most_elements):
    shape = []
    for _ in range(rng.randint(1, 4)):
        shape.append(random_size(rng, most_elements))
        most_elements //= shape[-1]
    rng.shuffle(shape)
    x = rng.choice([F32, F16, BF16])
    return LayerNormCall(
        tuple(shape),
        *(rng.randrange(-len(shape), len(shape)) for _ in range(2)),
        x,
        *(rng.choice([None, x, F32]) for _ in range(2)),
        v3=rng.random() < 0.5,
        mask=tuple(rng.random() < 0.8 for _ in range(3)),
    )
