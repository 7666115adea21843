"""Which classes of diffusers and of transformers have nothing left unfused by patch(model).

What is left is judged from the operators that run, not from the report.

Each of diffusers' transformer classes is built from its default config with one block of each kind, and given
a few random tokens. Its linear layers and convolutions are replaced by cheap functions, so their weights are
never touched. The patched forward must give the stock result. It is covered if it has no norm that is written
out, and no layer norm whose result is then multiplied.

Each family of transformers is built narrow, with one layer of each kind, and takes a real training step. The
loss and every gradient must be the stock ones. It is covered if it has no rotation or gate written out
either.
"""

import argparse
import inspect
import itertools
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import normkit  # isort: skip (first, so that torch starts where torch_npu is installed and CANN is not)

if "ASCEND_HOME_PATH" not in os.environ:
    sys.modules.setdefault("torch_npu", None)  # diffusers would import it, and that needs CANN.

import accelerate
import diffusers
import diffusers.models.transformers
import torch
import transformers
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
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": [0], "min_num_gist_tokens": 4, "gist_step": 4},
    "HunyuanVideoFramepackTransformer3DModel": {"has_image_proj": True, "has_clean_x_embedder": True},
    "KandinskyS2VTransformer3DModel": {"enable_framepack": False, "audio_inject_layers": [0]},
    "OmniGenTransformer2DModel": {"rope_scaling": dict.fromkeys(("short_factor", "long_factor"), [1.0] * 48)},
}


def known_inputs() -> dict[str, tuple[Any, ...]]:
    """The forward's arguments in order, for the classes whose inputs cannot be guessed."""
    rand, time, mask = torch.randn, torch.ones(1), torch.ones(1, TEXT, dtype=torch.bool)
    places, grid = torch.arange(TEXT + TOKENS), torch.ones(TEXT + TOKENS, 3).cumsum(0)
    is_image = (places >= TEXT).long()
    # Each token's time step, kind and position.
    packed = rand(1, TEXT, 5120), time, 0 * places, is_image, grid
    video, axes = rand(1, FRAMES, SIDE, SIDE, 16), [places[:FRAMES], places[:2], places[:2]]
    history = [(rand(1, 16, frames, 8, 8), torch.arange(frames)) for frames in (1, 2, 4)]
    return {
        "BriaFibo2Transformer2DModel": (rand(1, 32, SIDE, SIDE), time, rand(1, 2, TEXT, 7680)),
        "HunyuanVideoFramepackTransformer3DModel": (
            *(rand(1, 16, 1, 8, 8), time, rand(1, TEXT, 4096), mask, rand(1, 768), rand(1, TEXT, 1152)),
            *(places[:1], time, *itertools.chain(*history)),
        ),
        "Ideogram4Transformer2DModel": (
            *(rand(1, len(places), 128), time, rand(1, len(places), 53248)),
            *(grid[None].long(), 0 * places[None], 3 - is_image[None]),
        ),
        "JoyImageEditPlusTransformer3DModel": (
            rand(1, TOKENS, 16, 1, 2, 2),
            time,
            rand(1, TEXT, 4096),
            mask,
            [[(1, SIDE, SIDE)]],
        ),
        "KandinskyS2VTransformer3DModel": (
            *(video, rand(1, TEXT, 3584), rand(1, TEXT, 3584), video, [video] * 3, time, rand(1, 768)),
            *(axes, axes, [axes] * 3, places[:TEXT], places[:TEXT]),
        ),
        "LuminaNextDiT2DModel": (
            rand(1, 4, SIDE, SIDE),
            time,
            rand(1, TEXT, 2048),
            mask,
            rand(SIDE, SIDE, 8, dtype=torch.complex64),
            {},
        ),
        "Krea2Transformer2DModel": (rand(1, TOKENS, 64), rand(1, TEXT, 1, 2560), time, grid),
        "MiniMaxH3ImageTransformer2DModel": (rand(1, TOKENS, 96), *packed, places[TEXT:], places[:TEXT], 0),
        "MiniMaxH3Transformer3DModel": (
            *(rand(1, TOKENS - 2, 96), rand(1, 2, 32), *packed),
            *(places[TEXT:-2], places[-2:], places[:TEXT]),
        ),
        "MiniMaxMusic3Transformer1DModel": (rand(1, 128, TOKENS), time, rand(1, TOKENS, 2048)),
        "OmniGenTransformer2DModel": (rand(1, 4, SIDE, SIDE), time, None, [], {}, None, places[:5]),
        "QwenImage21Transformer2DModel": (
            *(rand(1, TOKENS, 64), rand(1, TEXT, 4096), time),
            *([[(1, SIDE, SIDE)]], is_image[None, : TEXT + TOKENS // 4].bool()),
        ),
        "StableAudio3DiTModel": (rand(1, 256, TOKENS), time, rand(1, TEXT, 768), rand(1, 768)),
        "T5FilmDecoder": ([(rand(1, TEXT, 768), mask)], rand(1, TOKENS, 128), time),
    }


FAMILIES = (
    *("apertus", "cohere2", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "exaone4", "gemma2", "gemma3_text"),
    *("glm4", "glm4_moe", "granite", "hunyuan_v1_dense", "llama", "minimax_m2", "ministral3", "mistral"),
    *("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen2_5_vl", "qwen2_moe", "qwen3"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl", "seed_oss", "smollm3"),
)
# Each is set where a family's config has it.
NARROW = {
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "depth", "first_k_dense_replace", "moe_k"), 1),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 24),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("hidden_size", "out_hidden_size"), 256),
    **{"vocab_size": 64, "pad_token_id": 0, "image_token_id": 63, "vision_start_token_id": 62},
    **{"head_dim": 128, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [0], "patch_size": 2},
}
_ACTIVATIONS = ("silu", "gelu", "sigmoid")


class Watching(TorchDispatchMode):
    """Counts the sites that run unfused."""

    def __init__(self) -> None:
        super().__init__()
        self.left = Counter[str]()
        self._made: dict[str, list[Tensor]] = {"layer norm": [], "table": [], "activation": []}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        reads = {
            what
            for what, tensors in self._made.items()
            if any(one.untyped_storage() is other.untyped_storage() for one in given for other in tensors)
        }
        is_trained = any(tensor.requires_grad for tensor in given)
        self.left["written-out norms"] += name in ("rsqrt", "_fused_rms_norm")
        if name in ("mul", "mul_") and len(given) == 2:
            self.left["modulations"] += "layer norm" in reads and min(tensor.dim() for tensor in given) > 1
            self.left["products with a rotary table"] += (
                "table" in reads and is_trained and given[0].dim() > 2
            )
            self.left["gates"] += "activation" in reads and is_trained and given[0].shape == given[1].shape
        made = reads if name == "_to_copy" else reads & {"table"} if not is_trained else set()
        made |= (
            {"layer norm"}
            if name == "native_layer_norm"
            else {"activation"}
            if name in _ACTIVATIONS
            else set()
        )
        for what in made | ({"table"} if name in ("cos", "sin", "polar") else set()):
            self._made[what] += [leaf for leaf in tree_leaves(result)[:1] if isinstance(leaf, Tensor)]
        return result


class Cheap(Watching):
    """Stands in for the linear layers and convolutions."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm"):
            rows, weight = args[-2:]
            return rows[:, torch.arange(weight.shape[1]) % rows.shape[1]].sin()
        if name == "convolution":
            x, weight = args[:2]
            x = x.new_empty(len(x), weight.shape[1] * args[-1], *x.shape[2:], device="meta")
            return torch.randn(func(x, weight.to("meta"), None, *args[3:]).shape)
        return super().__torch_dispatch__(func, types, args, kwargs)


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
    if (ordered := known_inputs().get(type(model).__name__)) is not None:
        yield dict(zip(names, ordered, strict=False))
        return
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
    outputs, mode = run(model, inputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        if not torch.allclose(ours, theirs, rtol=0.01, atol=0.01, equal_nan=True):
            return ["WRONG", "", f"differs from the stock model by {(ours - theirs).abs().max():.2g}"]
    return verdict(report, Counter({what: mode.left[what] for what in ("written-out norms", "modulations")}))


def verdict(report: Any, left: Counter[str]) -> list[str]:
    remarks = [f"{count} {what}" for what, count in left.items() if count]
    reasons = "; ".join(remarks + sorted(set(report.skipped.values())))
    return ["partly" if remarks else "covered", str(len(report.fused)), reasons[:120]]


def narrowed(config: Any) -> dict[str, Any]:
    """The arguments for a narrow model. Its heads stay wide, as the rotary's settings need."""
    given = config.to_dict()
    changes = {name: value for name, value in NARROW.items() if given.get(name, 0) != 0}
    changes |= {name: narrowed(getattr(config, name)) for name in config.sub_configs}
    if "num_hidden_layers" in given:
        kinds = list(dict.fromkeys(given.get("layer_types") or ()))
        changes["num_hidden_layers"] = max(len(kinds), 1 + bool(given.get("first_k_dense_replace")))
        changes |= {"layer_types": (kinds * 2)[: changes["num_hidden_layers"]]} if kinds else {}
    if "qk_rope_head_dim" in given:
        changes.pop("head_dim", None)
    if "_vl_text" in config.model_type:
        changes["rope_parameters"] = given["rope_parameters"] | {"mrope_section": [24, 20, 20]}
    return changes


def judge_family(family: str) -> list[str]:
    tokens = torch.arange(1, TOKENS + 1)[None]
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}

    def step() -> tuple[list[Tensor], Counter[str]]:
        torch.manual_seed(0)
        with Watching() as mode:
            loss = model(**inputs).loss
        return [loss, *torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)], mode.left

    try:
        config = transformers.AutoConfig.for_model(
            family, **narrowed(transformers.AutoConfig.for_model(family))
        )
        auto = transformers.AutoModelForCausalLM
        if vision := getattr(config, "vision_config", None):
            auto, tokens[0, 1], tokens[0, 2:6] = transformers.AutoModelForImageTextToText, 62, 63
            inputs["pixel_values"] = torch.randn(
                TOKENS, 3 * vision.temporal_patch_size * vision.patch_size**2
            )
            inputs["image_grid_thw"] = torch.tensor([[1, SIDE, SIDE]])
            inputs["mm_token_type_ids"] = (tokens == 63).int()
        model = auto.from_config(config).train()
        expected = step()[0]
    except Exception as error:
        return ["not built", "", repr(error)[:120]]
    report = normkit.patch(model)
    results, left = step()
    # Some gradients nearly cancel, as that of a key's bias does, so their own size is no yardstick.
    floor = torch.stack([value.norm() for value in expected]).median()
    error = max(
        (ours - stock).norm() / stock.norm().maximum(floor)
        for ours, stock in zip(results, expected, strict=True)
    )
    if not error < 1e-4 or not all(value.isfinite().all() for value in results):
        return ["WRONG", "", f"differs from the stock model by {error:.2g}"]
    return verdict(report, left)


def main() -> None:
    classes = {
        name: cls
        for name, cls in vars(diffusers.models.transformers).items()
        if inspect.isclass(cls) and issubclass(cls, nn.Module)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--classes", nargs="+", choices=classes, default=[], metavar="NAME", help="of diffusers"
    )
    parser.add_argument("--families", nargs="+", default=[], metavar="MODEL_TYPE", help="of transformers")
    args = parser.parse_args()
    if not args.classes and not args.families:
        args.classes, args.families = sorted(classes), FAMILIES
    warnings.simplefilter("ignore")
    is_wrong = False
    for library, names in ((diffusers, args.classes), (transformers, args.families)):
        library.logging.set_verbosity_error()
        rows = []
        for name in names:
            show_progress(name)
            rows.append([name, *(judge(classes[name]) if library is diffusers else judge_family(name))])
        show_progress("")
        verdicts = Counter(row[1] for row in rows)
        is_wrong |= "WRONG" in verdicts
        if rows:
            print_table(["model", "verdict", "sites fused", "left"], rows)
            counts = (
                f"{len(rows)} tried, {len(rows) - verdicts['not built']} built, {verdicts['covered']} covered"
            )
            print(f"{library.__name__} {library.__version__}: {counts}")
    if is_wrong:
        sys.exit(1)


if __name__ == "__main__":
    main()
