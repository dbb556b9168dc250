"""Load the weights of DINO, iBOT, MUGS, EsViT and `transformers` as timm models."""

import argparse
import math
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from tssl._core.artefact import read_json
from tssl._core.errors import TsslError, one_line
from tssl.encoders.aligned import FAMILIES, Tower

type State = dict[str, Tensor]

# Training checkpoints hold their options and a few NumPy numbers. Unpickling these runs no foreign code.
_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("f4", "f8", "i8")),
]
_PREFIXES = re.compile(r"^((module|backbone|vit|dinov2|swin)\.)+")
_NOT_ENCODER = re.compile(
    r"^(head|head_dense|(instance|group|local_group)_head|relation_blocks|classifier|pooler)\."
    r"|(masked_embed|mask_token|attn_mask|relative_position_index)$"
)
_TRANSFORMERS = ("vit", "dinov2", "swin")
_FROM_TRANSFORMERS = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.norm": "patch_embed.norm",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"^encoder\.layers\.": "layers.",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.(attention|self)": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_FROM_IMAGE_TOWER = {
    r"^vision_model\.": "",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.class_embedding": "cls_token",
    r"^pre_layrnorm": "norm_pre",
    r"^post_layernorm": "norm",
    r"^encoder\.layers": "blocks",
    r"layer_norm": "norm",
    r"self_attn\.q_proj": "attn.query",
    r"self_attn\.k_proj": "attn.key",
    r"self_attn\.v_proj": "attn.value",
    r"self_attn\.out_proj": "attn.proj",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.attention\.in_proj_": "attn_pool.kv.",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.": "attn_pool.",
    r"^visual_projection": "head",
}


def read_checkpoint(path: Path, allowed: list[Any]) -> Any:
    """Return what the file holds. A pickle may hold only tensors, containers and the `allowed` classes."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a cut or foreign file fails in the zip reader or the unpickler, in many ways
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise TsslError(
                f"{path} holds pickled code ({code[1]}), which tssl does not run; save its state_dict alone"
            ) from None
        raise TsslError(f"{path} is damaged or is no checkpoint; download it again") from None


def _read(path: Path, part: str) -> State:
    stored = read_checkpoint(path, _HARMLESS)
    keys = list(stored) if isinstance(stored, dict) else []
    if part and part not in keys:
        raise TsslError(
            f"{path} has no {part!r}, only {_abridged(keys)}; name one of those, or leave #{part} out"
        )
    inner = next((key for key in (part, "teacher", "state_dict", "model", "student") if key in keys), None)
    state = stored[inner] if inner else stored
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise TsslError(
            f"{path} is no state_dict; it has {_abridged(keys)}. Choose one with {path.name}#NAME"
        )
    return state


def _renamed(key: str, patterns: dict[str, str]) -> str:
    for pattern, replacement in patterns.items():
        key = re.sub(pattern, replacement, key)
    return key


def _with_joined_qkv(state: State) -> State:
    for key in [key for key in state if ".attn.query." in key]:
        parts = [key.replace("query", name) for name in ("query", "key", "value")]
        if all(name in state for name in parts):
            state[key.replace("query", "qkv")] = torch.cat([state.pop(name) for name in parts])
    return state


def _timm_names(stored: State) -> State:
    state = {}
    old_swin = any("layers.0.downsample" in key for key in stored)  # In timm, this starts stage 1.
    for key, value in stored.items():
        key = _renamed(_PREFIXES.sub("", str(key)), _FROM_TRANSFORMERS)
        key = re.sub(r"layers\.(\d+)(?=\.downsample)", lambda m: f"layers.{int(m[1]) + old_swin}", key)
        if not _NOT_ENCODER.search(key):
            state[key] = value
    return _with_joined_qkv(state)


def _image_tower(stored: State) -> State:
    """Return the image tower of SigLIP or CLIP under timm's names. CLIP's projection is the classifier."""
    own = (key for key in stored if key.startswith(("vision_model.", "visual_")) and "_ids" not in key)
    state = _with_joined_qkv({_renamed(key, _FROM_IMAGE_TOWER): stored[key] for key in own})
    state["pos_embed"] = state["pos_embed"][None]
    if "cls_token" in state:
        state["cls_token"] = state["cls_token"][None, None]
        return state | {"head.bias": torch.zeros(len(state["head.weight"]))}
    for kind in ("weight", "bias"):
        query, *others = state[f"attn_pool.kv.{kind}"].chunk(3)
        state |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": torch.cat(others)}
    return state


def _count(state: State, prefix: str) -> int:
    return 1 + max(int(found[1]) for key in state if (found := re.match(rf"{prefix}\.(\d+)\.", key)))


def _architecture(state: State, heads: Any) -> tuple[str, dict[str, Any]]:
    """Infer timm's model name and arguments from the shapes, which do not show a ViT's number of heads."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    arguments: dict[str, Any] = {"embed_dim": width, "patch_size": patch}
    if "cls_token" in state:
        if not heads and (width % 64 or width > 1024):
            raise ValueError(f"a ViT {width} wide has no usual number of heads")
        return "vit_base_patch16_224", arguments | {
            "img_size": patch * math.isqrt(state["pos_embed"].shape[1] - 1),
            "depth": _count(state, "blocks"),
            "num_heads": heads or width // 64,
            "mlp_ratio": len(state["blocks.0.mlp.fc1.weight"]) / width,
            "init_values": 1.0 if "blocks.0.ls1.gamma" in state else None,
        }
    stages = range(_count(state, "layers"))
    tables = [state[f"layers.{stage}.blocks.0.attn.relative_position_bias_table"] for stage in stages]
    window = (math.isqrt(len(tables[0])) + 1) // 2
    return "swin_tiny_patch4_window7_224", arguments | {
        "img_size": 384 if window == 12 else 224,
        "depths": [_count(state, f"layers.{stage}.blocks") for stage in stages],
        "num_heads": [table.shape[1] for table in tables],
        "window_size": window,
    }


def _abridged(keys: list[Any]) -> str:
    return ", ".join(map(str, keys[:4])) + f" and {len(keys) - 4} more" * (len(keys) > 4) or "nothing"


def state_mismatches(state: State, wanted: State) -> str:
    """Describe how the names and shapes in `state` differ from those wanted, or return "" if they match."""
    faults = {
        "lacks": [key for key in wanted if key not in state],
        "has no place for": [key for key in state if key not in wanted],
        "has other shapes in": [
            key for key in wanted if key in state and state[key].shape != wanted[key].shape
        ],
    }
    return "; ".join(f"it {fault} {_abridged(keys)}" for fault, keys in faults.items() if keys)


def _tower_architecture(state: State, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    tower, (width, _, patch, _) = Tower.of(config, "vision"), state["patch_embed.proj.weight"].shape
    return f"vit_base_patch16_{config['model_type']}_224", {
        "embed_dim": width,
        "patch_size": patch,
        "img_size": (config.get("vision_config") or {}).get("image_size", 224),
        "depth": _count(state, "blocks"),
        "num_heads": tower.heads,
        "mlp_ratio": (len(state["blocks.0.mlp.fc1.weight"]) + 0.5) / width,  # timm rounds the width down
        "act_layer": tower.activation,
        "num_classes": len(state.get("head.weight", ())),
    }


def foreign_model(path: Path, part: str = "", config: dict[str, Any] | None = None) -> Any:
    """Load the model in a checkpoint or in its `part`. `config` is a `transformers` model's config.json."""
    config = config or {}
    aligned = config.get("model_type") in FAMILIES
    plain = config.get("model_type") in _TRANSFORMERS and config.get("hidden_act") == "gelu"
    if config and not (aligned or plain):
        raise TsslError(
            f"{path} is a {config.get('model_type')!r} model; "
            "give a timm model, or a ViT, DINOv2, Swin, CLIP or SigLIP of a fixed size"
        )
    state = _read(path, part)
    try:
        if aligned:
            name, arguments = _tower_architecture(state := _image_tower(state), config)
        else:
            name, arguments = _architecture(state := _timm_names(state), config.get("num_attention_heads"))
    except (KeyError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise TsslError(
            f"{path} is no ViT or Swin that tssl knows ({cause}; it has {_abridged(list(state))}); "
            "save it with timm.models.save_for_hf, and give that folder"
        ) from None
    processor = path.with_name("preprocessor_config.json")
    if config and not processor.is_file():
        raise TsslError(
            f"{processor} is missing, and gives the pixels' mean; save the image processor there too"
        )
    pixels = read_json(processor) if config else {}
    preprocessing = {
        "mean": pixels.get("image_mean", IMAGENET_DEFAULT_MEAN),
        "std": pixels.get("image_std", IMAGENET_DEFAULT_STD),
        "input_size": (3, arguments["img_size"], arguments["img_size"]),
    }
    if aligned:
        preprocessing |= {
            "crop_pct": 1.0,
            "crop_mode": "center" if config["model_type"] == "clip" else "squash",
            "interpolation": "bilinear" if pixels.get("resample") == 2 else "bicubic",
        }
    arguments.setdefault("num_classes", 0)
    model = timm.create_model(name, pretrained_cfg_overlay=preprocessing, **arguments)
    if faults := state_mismatches(state, model.state_dict()):
        raise TsslError(f"{path} does not fit timm's model: {faults}. Give a whole ViT or Swin checkpoint")
    model.load_state_dict(state)
    return model
