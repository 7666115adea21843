"""Where diffusers modulates a norm's output, as data. Classes go by name, so nothing is imported."""

from dataclasses import dataclass
from enum import Enum


class Ending(Enum):
    """The last operation of a site's expression, at which the fused operator runs."""

    SCALE = "norm(x) * scale"
    SHIFT = "norm(x) * scale + shift"
    CAST = "(norm(x.float()) * scale + shift).type_as(x)"


@dataclass(frozen=True)
class Sites:
    """Norms that one class holds and modulates in its forward."""

    attributes: tuple[str, ...]
    ending: Ending = Ending.SHIFT
    only_if: tuple[str, object] | None = None
    """An attribute of the owner, and the value without which these norms are not modulated."""


_NORM = Sites(("norm",))
_NORM_OUT = Sites(("norm_out",))
_SECOND_OF_BOTH_STREAMS = Sites(("norm2", "norm2_context"))

# Any other norm that a listed class holds is known not to be modulated.
_CLASSES_BY_MODULE: dict[str, dict[str, list[Sites]]] = {
    "normalization": {
        "AdaLayerNorm": [_NORM],
        "AdaLayerNormContinuous": [_NORM],
        "AdaLayerNormZero": [_NORM],
        "AdaLayerNormZeroSingle": [_NORM],
        "CogVideoXLayerNormZero": [_NORM],
        "LuminaLayerNormContinuous": [Sites(("norm",), Ending.SCALE)],
        "LuminaRMSNormZero": [Sites(("norm",), Ending.SCALE)],
        "SD35AdaLayerNormZeroX": [_NORM],
    },
    "attention": {
        "BasicTransformerBlock": [
            Sites(("norm1", "norm2"), only_if=("norm_type", "ada_norm_single")),
            Sites(("norm3",), only_if=("norm_type", "ada_norm_zero")),
        ],
        "JointTransformerBlock": [_SECOND_OF_BOTH_STREAMS],
    },
    "transformers.cogvideox_transformer_3d": {"CogVideoXTransformer3DModel": []},
    "transformers.dit_transformer_2d": {"DiTTransformer2DModel": [_NORM_OUT]},
    "transformers.pixart_transformer_2d": {"PixArtTransformer2DModel": [_NORM_OUT]},
    "transformers.sana_transformer": {
        "GLUMBConv": [],
        "SanaModulatedNorm": [_NORM],
        "SanaTransformer2DModel": [],
        "SanaTransformerBlock": [Sites(("norm1", "norm2"))],
    },
    "transformers.transformer_flux": {"FluxTransformerBlock": [_SECOND_OF_BOTH_STREAMS]},
    "transformers.transformer_flux2": {
        "Flux2SingleTransformerBlock": [_NORM],
        "Flux2TransformerBlock": [Sites(("norm1", "norm1_context")), _SECOND_OF_BOTH_STREAMS],
    },
    "transformers.transformer_hunyuan_video": {
        "HunyuanVideoIndividualTokenRefinerBlock": [],
        "HunyuanVideoTokenReplaceAdaLayerNormZero": [_NORM],
        "HunyuanVideoTokenReplaceAdaLayerNormZeroSingle": [_NORM],
        "HunyuanVideoTokenReplaceTransformerBlock": [_SECOND_OF_BOTH_STREAMS],
        "HunyuanVideoTransformerBlock": [_SECOND_OF_BOTH_STREAMS],
    },
    "transformers.transformer_ltx": {
        "LTXVideoTransformer3DModel": [_NORM_OUT],
        "LTXVideoTransformerBlock": [Sites(("norm1", "norm2"))],
    },
    "transformers.transformer_lumina2": {
        "Lumina2CombinedTimestepCaptionEmbedding": [],
        "Lumina2TransformerBlock": [Sites(("ffn_norm1",), Ending.SCALE, ("modulation", True))],
    },
    "transformers.transformer_qwenimage": {
        "QwenImageTransformer2DModel": [],
        "QwenImageTransformerBlock": [Sites(("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"))],
    },
    "transformers.transformer_wan": {
        "WanImageEmbedding": [],
        "WanTransformer3DModel": [Sites(("norm_out",), Ending.CAST)],
        "WanTransformerBlock": [Sites(("norm1", "norm3"), Ending.CAST)],
    },
    "transformers.transformer_z_image": {
        "FinalLayer": [Sites(("norm_final",), Ending.SCALE)],
        "ZImageTransformer2DModel": [],
        "ZImageTransformerBlock": [
            Sites(("attention_norm1", "ffn_norm1"), Ending.SCALE, ("modulation", True))
        ],
    },
}

SITES_BY_CLASS = {
    f"diffusers.models.{module}.{name}": sites
    for module, classes in _CLASSES_BY_MODULE.items()
    for name, sites in classes.items()
}

QUERY_AND_KEY_NORMS = frozenset({"norm_q", "norm_k", "norm_added_q", "norm_added_k"})
"""Attention's own norms, which are never modulated, whichever class holds them."""


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
