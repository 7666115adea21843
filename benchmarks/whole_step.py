"""Modelled time and counted peak memory of a whole training step: stock, swapped by hand, and patched.

Each model is checkpointed, in bfloat16, on one sample, with no optimiser or communication. Every parameter is
trained, or else peft's float32 adapters of rank 16 on every linear layer, under autocast. The figures are
those of normkit.compare on the meta device. Before they are taken, it must find that a narrow model of the
same class agrees with its stock self.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable
from typing import Any

from forms import HEAD, LORA, add_lora, in_form, qwen3_config  # isort: skip (it starts torch)

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import Tensor, nn
from transformers import Qwen3ForCausalLM

import normkit
from normkit.tools.cli.common import print_table, show_progress
from normkit.tools.compare import modelled_costs

Step = Callable[[Any], Tensor]


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _denoising(latents: Tensor, **given: Tensor) -> Step:
    target = torch.randn(latents.shape)
    return lambda model: (model(latents, **given).sample.float() - target).square().mean()


def flux(is_full: bool) -> tuple[Any, Step]:
    """Flux.1 12B, on an image of 1,024 by 1,024."""
    image, text = (4096, 512) if is_full else (16, 4)
    narrow = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    model = FluxTransformer2DModel(**{} if is_full else narrow).bfloat16()
    model.enable_gradient_checkpointing()
    prompt = {"encoder_hidden_states": _noise(1, text, 4096), "pooled_projections": _noise(1, 768)}
    places = {"img_ids": torch.rand(image, 3), "txt_ids": torch.zeros(text, 3)}
    return model, _denoising(_noise(1, image, 64), timestep=torch.rand(1), **prompt, **places)


def wan(is_full: bool) -> tuple[Any, Step]:
    """Wan 14B, on 81 frames of 480 by 832: 32,760 tokens."""
    model = WanTransformer3DModel(
        **{} if is_full else {"num_layers": 1, "num_attention_heads": 1, "ffn_dim": HEAD}
    )
    for name, parameter in model.named_parameters():  # As from_pretrained does.
        if not set(model._keep_in_fp32_modules) & set(name.split(".")):
            parameter.data = parameter.data.bfloat16()
    model.enable_gradient_checkpointing()
    latents, text = (
        _noise(1, 16, *(21, 60, 104) if is_full else (2, 4, 4)),
        _noise(1, 512 if is_full else 4, 4096),
    )
    return model, _denoising(latents, timestep=torch.tensor([500]), encoder_hidden_states=text)


def language_model(model: Any, *shape: int) -> tuple[Any, Step]:
    model.bfloat16().activation_checkpointing_enable()
    tokens = torch.randint(99, shape)
    return model, lambda model: model(tokens, labels=tokens, use_cache=False).loss


def qwen3(is_full: bool) -> tuple[Any, Step]:
    """Qwen3 8B, on 8,192 tokens."""
    config = (
        qwen3_config(32, num_hidden_layers=36)
        if is_full
        else qwen3_config(1, num_hidden_layers=1, vocab_size=99)
    )
    return language_model(Qwen3ForCausalLM(config), 1, 8192 if is_full else 16)


MODELS = {"Flux": flux, "Wan": wan, "Qwen3": qwen3}


def build(name: str, is_full: bool) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    with torch.device("meta" if is_full else "cpu"):
        model, step = MODELS[name.removesuffix(LORA)](is_full)
        if name.endswith(LORA):
            add_lora(model)
    return model.train(), torch.autocast("cpu", enabled=name.endswith(LORA))(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [name + adapters for name in MODELS for adapters in ("", LORA)]
    parser.add_argument("--models", choices=names, nargs="+", default=names)
    rows = []
    for name in parser.parse_args().models:
        show_progress(name)
        with contextlib.redirect_stdout(io.StringIO()):
            if not (narrow := normkit.compare(*build(name, False))).agrees:
                sys.exit(f"{name}: {narrow.explanation}")
            model, step = build(name, True)
            result = normkit.compare(model, step)
        with in_form(model, "by hand"):
            costs = result.stock, modelled_costs(model, step), result.patched
        for figure, field, unit in (("modelled s", "seconds", 1), ("peak GB", "peak_bytes", 1e9)):
            values = [getattr(cost, field) / unit for cost in costs]
            rows.append(
                [name, figure, *(f"{value:.2f}" for value in values), f"{1 - values[2] / values[1]:.1%}"]
            )
    show_progress("")
    print_table(["step", "figure", "stock", "by hand", "patch(model)", "saved over by hand"], rows)


if __name__ == "__main__":
    main()
