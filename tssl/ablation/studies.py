"""Most named studies follow a table of the paper. Each row changes the preset that is in use."""

from dataclasses import dataclass
from typing import Any

_PATCH = 32 / 224
_STATIC = {"feature": "static"}
# View 0 has the same crop in every frame, so a study of crops must keep it out of the tasks.
_AUGMENTED = {"plain_share": 0.0, "motion": False}
_UNFITTED = {"agreement_share": 0, "neighbour_weight": 0, "adapt_weight": False, "text_weight": 0}


@dataclass(frozen=True)
class Study:
    title: str
    variants: dict[str, dict[str, Any]]


STUDIES = {
    "table1": Study(
        "Shortcuts: can a 32 x 32 patch solve the tasks?",
        {
            f"{scale}, {crops} crops": _AUGMENTED | {"contrast": 0, "patch": patch, "frame_crop": frame_crop}
            for crops, frame_crop in (("consistent", False), ("frame-wise", True))
            for scale, patch in (("full", 1.0), ("patch", _PATCH))
        },
    ),
    "table2": Study(
        "Each loss on and off, and consistent against frame-wise crops",
        {
            "init: static": _STATIC,
            "(a) stage one: static": _STATIC | {"pretrain_frames": True, "views": 1},
            "(b) TSP": _AUGMENTED | {"ofl": 0},
            "(c) OFL": _AUGMENTED | {"tsp": 0},
            "(d) OFL + TSP, consistent crops": _AUGMENTED | {"frame_crop": False},
            "(e) OFL + TSP": _AUGMENTED | {"frame_crop": True},
        },
    ),
    "losses": Study(
        "What each term of the default objective adds",
        {
            "untrained": {"steps": 0},
            "OFL + TSP": {"contrast": 0},
            "contrast": {"ofl": 0, "tsp": 0},
            "contrast + OFL": {"tsp": 0},
            "contrast + TSP": {"ofl": 0},
            "contrast + OFL + TSP": {},
            "the same on shuffled frames": {"shuffle_frames": True},
        },
    ),
    "streams": Study(
        "What each stream and each part of the read-out adds",
        {
            "tokens + flow": _UNFITTED | {"moving_share": 0, "order_share": 0, "temporal_weight": 1.0},
            "tokens + moving patches": _UNFITTED
            | {"flow_share": 0, "layout_share": 0, "order_share": 0, "temporal_weight": 2.0},
            "all streams, no transformer": _UNFITTED | {"order_share": 0, "flow_share": 0.4},
            "+ the transformer": _UNFITTED,
            "+ agreement": {"neighbour_weight": 0, "adapt_weight": False, "text_weight": 0},
            "+ neighbours": {"adapt_weight": False, "text_weight": 0},
            "+ weights that fit the collection": {"text_weight": 0},
        },
    ),
    "table3": Study(
        "Clip-level against frame-level tasks",
        {
            f"{task}, {level}-level": {off: 0, "clip_level": level == "clip"}
            for task, off in (("OFL", "tsp"), ("TSP", "ofl"))
            for level in ("clip", "frame")
        },
    ),
    "table4": Study(
        "The share of outliers in OFL",
        {
            "(a) 0": {"ofl": 0},
            "(b) 0.25": {"outliers": (2, 2)},
            "(c) 0.5": {"outliers": (4, 4)},
            "(d) 0 to 0.25": {"outliers": (0, 2)},
            "(e) 0 to 0.5": {"outliers": (0, 4)},
        },
    ),
    "table5": Study(
        "Where OFL's replacements come from",
        {
            "(a) unrestricted": {"max_distance": 2**31},
            "(b) at least 8 away": {"min_distance": 8, "max_distance": 2**31},
            "(c) at most 8 away": {"max_distance": 8},
            "(d) at most 64 away": {"max_distance": 64},
        },
    ),
    "table6": Study(
        "TSP's set of skiprates",
        {
            "(a) none": {"tsp": 0},
            "(b) {1, 4}": {"skips": (1, 4)},
            "(c) {2, 4}": {"skips": (2, 4)},
            "(d) {1, 4, 8}": {"skips": (1, 4, 8)},
            "(e) {2, 4, 8}": {"skips": (2, 4, 8)},
        },
    ),
    "table7": Study(
        "Frame-wise augmentations",
        {
            "crop": _AUGMENTED | {"frame_crop": True},
            "crop + colour": _AUGMENTED | {"frame_colour": True},
            "crop + flip": _AUGMENTED | {"frame_flip": True},
        },
    ),
    "table8": Study(
        "Static against static + temporal",
        {"static only": _STATIC, "temporal only": {"feature": "temporal"}, "static + temporal": {}},
    ),
    "table9": Study(
        "Encoders",
        {
            f"{name}, {feature}": {"encoder": encoder, "feature": feature}
            for name, encoder in (
                ("ViT-S DINO", "vit_small_patch16_224.dino"),
                ("ViT-S DINOv2", "vit_small_patch14_dinov2.lvd142m"),
                ("ViT-B DINO", "vit_base_patch16_224.dino"),
                ("Swin-T supervised", "swin_tiny_patch4_window7_224.ms_in1k"),
            )
            for feature in ("static", "fused")
        },
    ),
    "table16": Study("Layers of the head", {f"layers: {n}": {"layers": n} for n in (6, 3, 1)}),
    "table17": Study("Attention heads", {f"heads: {n}": {"heads": n} for n in (8, 4)}),
    "bevt-lambda": Study(
        "BEVT's Table 1: the weight of the video stream",
        {f"lambda {weight}": {"pretrain_masked": True, "video_weight": weight} for weight in (0.5, 1.0, 2.0)},
    ),
}
