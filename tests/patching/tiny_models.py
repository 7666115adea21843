"""A tiny random model of each diffusers family, with inputs and the number of modulations it runs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import pytest
import torch
from packaging.version import Version
from torch import randn

BATCH = 2
DIFFUSERS = Version(diffusers.__version__)
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


@dataclass(frozen=True)
class Family:
    class_name: str
    config: dict
    make_inputs: Callable[[], dict]
    modulations: int
    """Counted in diffusers' source: how often one forward multiplies a norm's output by a scale."""
    rotations: int = 0
    """How often one forward rotates queries or keys, if Flux's text and image count apart."""
    since: str = "0"
    """The first diffusers that takes these inputs, where the class and its config do not tell."""

    @property
    def has_inline_head(self):
        """Whether the last modulation is written in the model's own forward, beside the loop over blocks."""
        return self.class_name.startswith(("DiT", "PixArt", "Wan", "LTX"))

    def build(self):
        if Version(self.since) > DIFFUSERS:
            pytest.skip(f"this variant of {self.class_name} came with diffusers {self.since}")
        cls = getattr(diffusers, self.class_name, None)
        if cls is None or not self.config.keys() <= inspect.signature(cls.__init__).parameters.keys():
            pytest.skip(f"diffusers {diffusers.__version__} lacks this {self.class_name}")
        return cls(**self.config)

    def model(self, dtype=torch.float32):
        torch.manual_seed(0)
        model = self.build()
        with torch.no_grad():
            # Norm weights start as ones and pad tokens as zeros, which would hide mistakes.
            for name, parameter in model.named_parameters():
                if "pad_token" in name:
                    parameter.normal_()
                elif parameter.dim() == 1:
                    parameter.add_(0.2 * torch.randn_like(parameter))
        # A buffer that is a view would else keep its float32 base, which Dynamo cannot trace.
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.clone())
        # As from_pretrained does, leave in float32 what the model asks to keep so.
        kept = model._keep_in_fp32_modules or []
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dtype == torch.float32 and not set(kept) & set(name.split(".")):
                tensor.data = tensor.data.to(dtype)
        return model

    def inputs(self, dtype=torch.float32, device="cpu"):
        torch.manual_seed(1)
        return torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None),
            self.make_inputs(),
        )


class LanguageModel(Family):
    def build(self):
        import transformers

        config = transformers.AutoConfig.for_model(self.class_name, **self.config)
        return transformers.AutoModelForCausalLM.from_config(config)


def enable_checkpointing(language_model):
    """transformers has renamed it."""
    getattr(language_model, "activation_checkpointing_enable", language_model.gradient_checkpointing_enable)()


def predict(model, inputs):
    torch.manual_seed(2)  # DiT drops class labels at random.
    output = model(**inputs, return_dict=False)[0]
    return torch.stack(output) if isinstance(output, list) else output


def _usual(*latent_shape, timesteps=(), **others):
    """Latents, timesteps and five text tokens. The others are functions, to be drawn under the seed."""
    return lambda: {
        "hidden_states": randn(BATCH, *latent_shape),
        "timestep": torch.randint(1, 200, (BATCH, *timesteps)),
        "encoder_hidden_states": randn(BATCH, 5, 8),
        **{name: value() if callable(value) else value for name, value in others.items()},
    }


def _pooled():
    return randn(BATCH, 8)


def _fractions():
    return torch.tensor([0.25, 0.5])


def _text_mask():
    return torch.ones(BATCH, 5, dtype=torch.bool)


def _positions(count, axes):
    return torch.arange(count * axes, dtype=torch.float32).view(count, axes)


def _flux_inputs(axes, **others):
    return _usual(
        6, 4, timestep=_fractions, img_ids=_positions(6, axes), txt_ids=_positions(5, axes), **others
    )


def _dit_inputs():
    labels = torch.tensor([1, 2])
    return {"hidden_states": randn(BATCH, 4, 4, 4), "timestep": labels * 30, "class_labels": labels}


def _z_image_inputs():
    images, captions = list(randn(BATCH, 4, 1, 4, 4)), list(randn(BATCH, 5, 8))
    return {"x": images, "t": _fractions(), "cap_feats": captions}


def _z_image_omni_inputs():
    return {
        "x": [list(pair) for pair in randn(BATCH, 2, 4, 1, 4, 4)],
        "t": _fractions(),
        "cap_feats": [list(pair) for pair in randn(BATCH, 2, 5, 8)],
        "siglip_feats": [None] * BATCH,
        "image_noise_mask": [[0, 1]] * BATCH,
    }


_IMAGE = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 1}
_SD3 = {
    **_IMAGE,
    "num_layers": 2,  # The last block drops the text stream.
    "sample_size": 4,
    "joint_attention_dim": 8,
    "caption_projection_dim": 32,
    "pooled_projection_dim": 8,
    "pos_embed_max_size": 4,
}
_FLUX = {**_IMAGE, "num_single_layers": 1, "joint_attention_dim": 8}
_WAN = {**_IMAGE, "text_dim": 8, "freq_dim": 8, "ffn_dim": 32, "rope_max_seq_len": 8}
_HUNYUAN = {
    **_IMAGE,
    "num_single_layers": 1,
    "num_refiner_layers": 1,
    "text_embed_dim": 8,
    "pooled_projection_dim": 8,
    "rope_axes_dim": (4, 6, 6),
    "guidance_embeds": False,
}
_HUNYUAN_INPUTS = _usual(4, 3, 4, 4, encoder_attention_mask=_text_mask, pooled_projections=_pooled)
_COGVIDEO = {
    **_IMAGE,
    "time_embed_dim": 8,
    "text_embed_dim": 8,
    "sample_width": 4,
    "sample_height": 4,
    "sample_frames": 5,
    "max_text_seq_length": 5,
}
_QWEN = {**_IMAGE, "in_channels": 16, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
_QWEN_LENGTHS = {"txt_seq_lens": [5] * BATCH} if Version("0.37") > DIFFUSERS else {}
_LUMINA = {
    "sample_size": 4,
    "in_channels": 4,
    "hidden_size": 32,
    "num_layers": 1,
    "num_refiner_layers": 1,
    "num_attention_heads": 2,
    "num_kv_heads": 1,
    "multiple_of": 16,
    "axes_dim_rope": (4, 6, 6),
    "axes_lens": (16, 8, 8),
    "cap_feat_dim": 8,
}
_Z_IMAGE = {
    "in_channels": 4,
    "dim": 32,
    "n_layers": 1,
    "n_refiner_layers": 1,
    "n_heads": 2,
    "n_kv_heads": 2,
    "cap_feat_dim": 8,
    "axes_dims": [4, 6, 6],
    "axes_lens": [128, 8, 8],
}
_LTX = {**_IMAGE, "cross_attention_dim": 32, "caption_channels": 8}
_LTX_VIDEO = {"encoder_attention_mask": _text_mask, "num_frames": 2, "height": 2, "width": 2}
_SANA = {
    **_IMAGE,
    "num_cross_attention_heads": 2,
    "cross_attention_head_dim": 16,
    "cross_attention_dim": 32,
    "caption_channels": 8,
    "sample_size": 4,
}

FAMILIES = {
    "dit": Family("DiTTransformer2DModel", {**_IMAGE, "sample_size": 4}, _dit_inputs, 3),
    "pixart": Family(
        "PixArtTransformer2DModel",
        {**_IMAGE, "sample_size": 4, "cross_attention_dim": 32, "caption_channels": 8},
        _usual(4, 4, 4),
        3,
    ),
    "sd3": Family("SD3Transformer2DModel", _SD3, _usual(4, 4, 4, pooled_projections=_pooled), 8),
    "sd3.5": Family(
        "SD3Transformer2DModel",
        {**_SD3, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        _usual(4, 4, 4, pooled_projections=_pooled),
        9,
    ),
    "flux": Family(
        "FluxTransformer2DModel",
        {**_FLUX, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)},
        _flux_inputs(3, pooled_projections=_pooled),
        6,
        rotations=6,
    ),
    "flux2": Family(
        "Flux2Transformer2DModel",
        {**_FLUX, "timestep_guidance_channels": 8, "axes_dims_rope": (4, 4, 4, 4)},
        _flux_inputs(4, guidance=_fractions),
        6,
        rotations=6,
    ),
    "wan": Family("WanTransformer3DModel", _WAN, _usual(4, 2, 4, 4), 3, rotations=2),
    "wan-i2v": Family(
        "WanTransformer3DModel",
        {**_WAN, "image_dim": 8, "added_kv_proj_dim": 32},
        # The attention takes all but the last 512 context tokens to be the image's.
        _usual(
            *(4, 2, 4, 4),
            encoder_hidden_states=lambda: randn(BATCH, 512, 8),
            encoder_hidden_states_image=lambda: randn(BATCH, 3, 8),
        ),
        3,
        rotations=2,
    ),
    "wan-per-token": Family(
        "WanTransformer3DModel", _WAN, _usual(4, 2, 4, 4, timesteps=(8,)), 3, rotations=2, since="0.35"
    ),
    "hunyuan": Family("HunyuanVideoTransformer3DModel", _HUNYUAN, _HUNYUAN_INPUTS, 6, rotations=4),
    "hunyuan-i2v": Family(
        "HunyuanVideoTransformer3DModel",
        {**_HUNYUAN, "image_condition_type": "token_replace"},
        _HUNYUAN_INPUTS,
        9,
        rotations=4,
    ),
    "cogvideox": Family("CogVideoXTransformer3DModel", _COGVIDEO, _usual(2, 4, 4, 4), 5),
    "cogvideox-i2v": Family(
        "CogVideoXTransformer3DModel",
        {**_COGVIDEO, "in_channels": 8, "ofs_embed_dim": 8},
        _usual(2, 8, 4, 4, ofs=_fractions, image_rotary_emb=lambda: tuple(randn(2, 8, 16))),
        5,
        rotations=2,
    ),
    "qwen": Family(
        "QwenImageTransformer2DModel",
        _QWEN,
        _usual(4, 16, timestep=_fractions, img_shapes=[[(1, 2, 2)]] * BATCH, **_QWEN_LENGTHS),
        5,
        rotations=4,
    ),
    "qwen-per-token": Family(
        "QwenImageTransformer2DModel",
        {**_QWEN, "zero_cond_t": True},
        _usual(8, 16, timestep=_fractions, img_shapes=[[(1, 2, 2), (1, 2, 2)]] * BATCH),
        5,
        rotations=4,
    ),
    "lumina2": Family(
        "Lumina2Transformer2DModel",
        _LUMINA,
        _usual(4, 4, 4, timestep=_fractions, encoder_attention_mask=_text_mask),
        5,
        rotations=6,
    ),
    "z-image": Family("ZImageTransformer2DModel", _Z_IMAGE, _z_image_inputs, 5, rotations=6),
    "z-image-per-token": Family("ZImageTransformer2DModel", _Z_IMAGE, _z_image_omni_inputs, 5, rotations=6),
    "ltx": Family("LTXVideoTransformer3DModel", _LTX, _usual(8, 4, **_LTX_VIDEO), 3, rotations=2),
    "ltx-i2v": Family(
        "LTXVideoTransformer3DModel", _LTX, _usual(8, 4, timesteps=(8,), **_LTX_VIDEO), 3, rotations=2
    ),
    "sana": Family("SanaTransformer2DModel", _SANA, _usual(4, 4, 4), 3),
}
# Beside the modulations, a traced graph has these families' gated norms: `x + gate * rms(y)`.
GATED_NORMS = {"lumina2": 4, "z-image": 4, "z-image-per-token": 4}

_DECODER = {
    **{
        "vocab_size": 32,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "use_cache": False,
    },
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
}
QWEN3 = LanguageModel("qwen3", _DECODER, lambda: {"input_ids": torch.randint(32, (BATCH, 6))}, 0, rotations=4)
GEMMA3 = LanguageModel("gemma3_text", _DECODER, QWEN3.make_inputs, 0, rotations=4)


def with_dense_tokens(wan):
    """An older diffusers leaves Wan's tokens transposed in memory, and its residuals are then not fused."""
    wan.blocks[0].register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))
    return wan
