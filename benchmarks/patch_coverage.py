"""Which of diffusers' transformer classes have no norm left unfused by patch(model).

Each class is built from its default config with one block of each kind, and given a few random tokens. Its
linear layers and convolutions are replaced by cheap functions, so their weights are never touched. The
patched forward must give the stock result. What is left is judged from the operators that run, not from the
report: a norm that is written out, or a layer norm whose result is then multiplied.
"""

import argparse
import inspect
import itertools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import accelerate
import diffusers
import torch
from diffusers.models import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from normkit.tools.cli.common import print_table, show_progress

TEXT, SIDE, FRAMES = 6, 4, 2
TOKENS = SIDE * SIDE
DEPTH = re.compile(r"^(num|n)_\w*(layers|blocks)$|^(\w+_)?depth(_single_blocks)?$")
TEXT_WIDTH = re.compile(r"(text|cap|joint|cross|llm).*(dim|channels)")
# What a default config lacks, or has for more blocks than one.
CONFIGS: dict[str, dict[str, Any]] = {
    "DiTTransformer2DModel": {"sample_size": SIDE},
    "DualTransformer2DModel": {"in_channels": 64, "cross_attention_dim": 8},
    "HunyuanDiT2DModel": {
        "in_channels": 4,
        "patch_size": 2,
        "text_len": TEXT,
        "text_len_t5": TEXT,
        "num_layers": 2,
        "hidden_size": 1408,
    },
    "LatteTransformer3DModel": {
        "in_channels": 4,
        "patch_size": 2,
        "sample_size": SIDE,
        "video_length": FRAMES,
        "norm_type": "ada_norm_single",
        "caption_channels": 8,
        "cross_attention_dim": 1408,
    },
    "PixArtTransformer2DModel": {"sample_size": SIDE, "caption_channels": 8},
    "DreamLiteTransformer2DModel": {"in_channels": 64, "cross_attention_dim": 8},
    "PriorTransformer": {"num_embeddings": TEXT},
    "SD3Transformer2DModel": {"num_layers": 2},
    "Transformer2DModel": {"in_channels": 64, "cross_attention_dim": 8},
    "TransformerTemporalModel": {"in_channels": 64},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
    "CogVideoXTransformer3DModel": {"max_text_seq_length": TEXT},
    "ConsisIDTransformer3DModel": {"max_text_seq_length": TEXT, "is_train_face": False},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "EasyAnimateTransformer3DModel": {
        "in_channels": 4,
        "out_channels": 4,
        "patch_size": 2,
        "mmdit_layers": 1,
    },
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "caption_channels": [8, 8],
        "llama_layers": [0, 1],
        "axes_dims_rope": (64, 32, 32),
    },
    "MochiTransformer3DModel": {"num_layers": 2},
    "LuminaNextDiT2DModel": {"hidden_size": 64, "num_attention_heads": 4, "num_kv_heads": 2},
}


class Cheap(TorchDispatchMode):
    """Stands in for the linear layers and convolutions, and counts the norms that are not fused."""

    def __init__(self) -> None:
        super().__init__()
        self.written_out = self.modulated = 0
        self._layer_norms: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            rows, weight = args[-2:]
            return rows[:, torch.arange(weight.shape[1]) % rows.shape[1]].sin()
        if name == "convolution":
            x, weight = args[:2]
            x = x.new_empty(len(x), weight.shape[1] * args[-1], *x.shape[2:], device="meta")
            return torch.randn(func(x, weight.to("meta"), None, *args[3:]).shape)
        result = func(*args, **(kwargs or {}))
        reads_norm = any(self._is_layer_norm(operand) for operand in args[:2])
        self.written_out += name in ("rsqrt", "_fused_rms_norm")
        self.modulated += (
            name == "mul" and reads_norm and min(arg.dim() for arg in args if isinstance(arg, Tensor)) > 1
        )
        if name == "native_layer_norm" or (name == "_to_copy" and reads_norm):
            self._layer_norms.append(tree_leaves(result)[0])
        return result

    def _is_layer_norm(self, value: object) -> bool:
        memory = value.untyped_storage() if isinstance(value, Tensor) else None
        return any(memory is norm.untyped_storage() for norm in self._layer_norms)


def build(cls: Any) -> nn.Module:
    defaults = {name: given.default for name, given in inspect.signature(cls.__init__).parameters.items()}
    config = {
        name: 1 for name, value in defaults.items() if DEPTH.match(name) and type(value) is int and value
    }
    with accelerate.init_empty_weights(include_buffers=False):
        model = cls(**config | CONFIGS.get(cls.__name__, {}))

    def make(shape: torch.Size) -> Tensor:
        return torch.randn(shape) / 4 if shape.numel() < 2**18 else torch.empty(shape)

    model.load_state_dict({name: make(value.shape) for name, value in model.named_parameters()}, False, True)
    return model.eval()


def guesses(model: Any) -> Iterator[dict[str, Any]]:
    """Inputs that might suit the model, going by its config and the names of its forward's arguments."""
    config, names = getattr(model, "config", {}), inspect.signature(model.forward).parameters
    channels = (
        config.get("in_channels")
        or config.get("in_visual_dim")
        or config.get("io_channels")
        or config.get("hidden_size")
        or 64
    )
    widths = [value for name, value in config.items() if TEXT_WIDTH.search(name) and type(value) is int]
    latents = (
        (channels, FRAMES, SIDE, SIDE),
        (channels, SIDE, SIDE),
        (TOKENS, channels),
        (FRAMES, channels, SIDE, SIDE),
    )
    latents += (FRAMES, SIDE, SIDE, channels), (channels, TOKENS), (channels,)
    sizes, time, mask = torch.full((1, 2), 64.0), torch.ones(1), torch.ones(1, TEXT, dtype=torch.bool)
    for shape, width, axes, batch in itertools.product(
        latents, dict.fromkeys([*widths, 8]), (3, 4), ((), (1,))
    ):
        if not {"img_ids", "position_ids"} & {*names} and (axes, batch) != (3, ()):
            continue
        x, text = torch.randn(1, *shape), torch.randn(1, TEXT, width)
        second = torch.randn(
            1, TEXT, config.get("text_embed_2_dim") or config.get("cross_attention_dim_t5") or 8
        )
        known = {
            **dict.fromkeys(
                ("hidden_states", "inputs_embeds", "control_hidden_states", "context_latents"), x
            ),
            **dict.fromkeys(("encoder_hidden_states", "text_bth", "audio_encoder_hidden_states"), text),
            **dict.fromkeys(("encoder_hidden_states_t5", "encoder_hidden_states_2"), second),
            **dict.fromkeys(("timestep", "timesteps", "r_timestep"), time),
            **dict.fromkeys(("original_size", "target_size", "crop_coords"), sizes),
            **dict.fromkeys(("pooled_projections", "pooled_embeds", "proj_embedding"), text[:, 0]),
            **{name: mask for name in names if re.match(r"(\w*encoder\w*|text_embedding)_mask", name)},
            "class_labels": time.long() if "DiTTransformer" in type(model).__name__ else None,
            "img_ids": torch.rand(*batch, TOKENS, axes) if len(shape) == 2 else None,
            "txt_ids": torch.zeros(*batch, TEXT, axes),
            "img_shapes": [[(1, SIDE, SIDE)]],
            "position_ids": torch.zeros(*batch, TEXT + TOKENS, axes),
            "image_embeds": torch.randn(1, TEXT, config.get("image_embed_dim") or 8),
            "indices_latents": torch.arange(FRAMES),
            "text_lens": torch.tensor([TEXT]),
            **{
                "x": list(x),
                "t": time,
                "cap_feats": list(text),
                "num_frames": 1,
                "height": SIDE,
                "width": SIDE,
            },
            **{"global_hidden_states": text[:, :1], "audio_hidden_states": x, "audio_num_frames": TOKENS},
            **{
                "text_encoder_layers": [text, text],
                "encoder_hidden_states_llama3": torch.randn(2, 1, TEXT, 8),
            },
            **{
                "image_meta_size": torch.ones(1, 6),
                "style": time.long() * 0,
                "text_rope_pos": torch.arange(TEXT),
            },
            "visual_rope_pos": [torch.arange(FRAMES), torch.arange(SIDE // 2), torch.arange(SIDE // 2)],
            "prior_token_id": torch.zeros(1, TOKENS // 4, dtype=torch.long),
            "prior_token_drop": torch.zeros(1, dtype=torch.bool),
        }
        given = {name: known[name] for name in names if name in known}
        if "encoder_mask" in names:  # Lumina's first model is handed its rotary table.
            given["image_rotary_emb"] = torch.randn(SIDE, SIDE, 8, dtype=torch.complex64)
        yield given | {name: time for name in ("guidance", "timestep_r") if name in names}
        yield given
        yield {name: value for name, value in given.items() if "mask" not in name}
        yield given | {name: torch.ones(1, FRAMES) for name in ("timestep", "r_timestep") if name in names}
        yield {name: value for name, value in given.items() if names[name].default is inspect.Parameter.empty}
        yield {
            name: value
            for name, value in given.items()
            if not name.endswith(("_2", "_t5", "latents", "image_embeds"))
        }


@torch.no_grad()
def run(model: nn.Module, inputs: dict[str, Any]) -> tuple[list[Tensor], Cheap]:
    torch.manual_seed(0)
    with Cheap() as mode:
        outputs = model(**inputs)
    outputs = tree_leaves(list(outputs.values()) if isinstance(outputs, dict) else outputs)
    return [output for output in outputs if isinstance(output, Tensor)], mode


def stock_run(cls: Any) -> tuple[nn.Module, dict[str, Any], list[Tensor]] | None:
    try:
        model = build(cls)
    except Exception:
        return None
    for inputs in guesses(model):
        try:
            return model, inputs, run(model, inputs)[0]
        except Exception:
            continue
    return None


def judge(cls: Any) -> list[str]:
    if (stock := stock_run(cls)) is None:
        return ["not built", "", ""]
    model, inputs, expected = stock
    report = normkit.patch(model)
    outputs, left = run(model, inputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        if not torch.allclose(ours, theirs, rtol=0.01, atol=0.01, equal_nan=True):
            return ["WRONG", "", f"differs from the stock model by {(ours - theirs).abs().max():.2g}"]
    remarks = [f"{left.written_out} written-out norms"] * bool(left.written_out)
    remarks += [f"{left.modulated} modulations"] * bool(left.modulated)
    verdict = "partly" if remarks else "covered"
    return [verdict, str(len(report.fused)), "; ".join(remarks + sorted(set(report.skipped.values())))[:120]]


def main() -> None:
    classes = {
        name: cls
        for name, cls in vars(transformers).items()
        if inspect.isclass(cls) and issubclass(cls, nn.Module)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--classes", nargs="+", choices=classes, default=list(classes), metavar="NAME")
    names = parser.parse_args().classes
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    rows = []
    for name in sorted(names):
        show_progress(name)
        rows.append([name, *judge(classes[name])])
    show_progress("")
    print_table(["class", "norms", "sites fused", "left"], rows)
    verdicts = [row[1] for row in rows]
    built = len(rows) - verdicts.count("not built")
    covered = verdicts.count("covered")
    print(f"diffusers {diffusers.__version__}: {len(rows)} classes, {built} built, {covered} covered")
    if "WRONG" in verdicts:
        sys.exit(1)


if __name__ == "__main__":
    main()
