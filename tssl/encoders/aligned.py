"""SigLIP and CLIP align an image tower with a text tower. This reads their `transformers` configuration."""

import re
from typing import Any, NamedTuple

DEFAULT_TEXT_MODEL = "google/siglip2-base-patch16-224"
FAMILIES = ("siglip", "clip")  # as `model_type`; SigLIP 2 of a fixed size has the first
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}  # to timm's
_TIMM_NAME = re.compile(
    r"vit_(?P<size>[a-z0-9]+)_(?P<patch>patch\d+)_(siglip|clip|clip_quickgelu)_(?P<pixels>\d+)\.(?P<tag>\w+)"
)


class Tower(NamedTuple):
    """These are the facts of a tower that the shapes of its weights do not show."""

    heads: int
    activation: str  # as timm names it
    epsilon: float

    @classmethod
    def of(cls, config: dict[str, Any], side: str) -> Tower:
        """Read the "vision" or the "text" side. A configuration leaves out what has the default value."""
        own, clip = config.get(f"{side}_config") or {}, config["model_type"] == "clip"
        return cls(
            own.get("num_attention_heads", 8 if clip and side == "text" else 12),
            _ACTIVATIONS[own.get("hidden_act", "quick_gelu" if clip else "gelu_pytorch_tanh")],
            own.get("layer_norm_eps", 1e-5 if clip else 1e-6),
        )


def with_text_tower(name: str) -> str:
    """Return the Hugging Face id of the whole model if `name` is timm's for its image tower, else `name`."""
    size, patch, _, pixels, tag = found.groups() if (found := _TIMM_NAME.fullmatch(name)) else [""] * 5
    return {
        "v2_webli": f"google/siglip2-{size}-{patch}-{pixels}",
        "webli": f"google/siglip-{size}-{patch}-{pixels}",
        "openai": f"openai/clip-vit-{size}-{patch}" + f"-{pixels}" * (pixels != "224"),
    }.get(tag, name)
