"""Options that several commands share."""

import re
import tomllib
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tssl._core.settings import setting_name
from tssl.temporal.settings import TemporalSettings

SKIPPED = 3

_TOKENS = "Tokens (an existing cache keeps its own)"
_TRAINING = "Training"


class Fit(StrEnum):
    crop = "crop"
    whole = "whole"


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"
    int8 = "int8"


class Decoder(StrEnum):
    pyav = "pyav"
    decord = "decord"


class Preset(StrEnum):
    default = "default"
    paper = "paper"


class FinetunePreset(StrEnum):
    default = "default"
    paper = "paper"
    paper_ssv2 = "paper-ssv2"


class Backbone(StrEnum):
    swin = "swin"
    timesformer = "timesformer"


def _tokens(text: str, default: str | bool = False) -> Any:
    return Option(help=text, show_default=default, rich_help_panel=_TOKENS)


Videos = Annotated[Path, Argument(help="A folder of videos or of frame folders, one video, or a .txt list.")]
Cache = Annotated[Path, Argument(help="A folder made by `tssl extract`.")]
Head = Annotated[Path | None, Option(help="A folder made by `tssl pretrain-temporal`.")]
TrainRows = Annotated[Path | None, Option(help="A table: use only its train rows, and no label.")]
Table = Annotated[Path, Option(help="A CSV with video, label, and split or group.")]
MovedVideos = Annotated[Path | None, Option(help="Where the videos are now, if they are needed and moved.")]
Index = Annotated[Path, Option(help="A folder made by `tssl index`.")]
Replace = Annotated[bool, Option("--overwrite", help="Replace another file of that name.")]
Json = Annotated[bool, Option("--json", help="Write JSON alone to standard output.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]

Encoder = Annotated[
    str | None,
    _tokens(
        "A timm name, a Hugging Face id, a model's folder or a checkpoint.", "vit_small_patch16_224.dino"
    ),
]
ImageSize = Annotated[int | None, _tokens("The side of a crop, in pixels.", "the encoder's")]
Views = Annotated[int | None, _tokens("Views of each frame: the plain one, then augmented ones.", "2")]
FrameStep = Annotated[int | None, _tokens("Keep every Nth frame.", "1")]
Fps = Annotated[float | None, _tokens("Keep this many frames a second, instead of every Nth.")]
FitOption = Annotated[Fit | None, _tokens("View 0: timm's centre crop, or the whole frame.", "whole")]
PrecisionOption = Annotated[Precision | None, _tokens("auto is the fastest that stays faithful.", "auto")]
DecoderOption = Annotated[Decoder | None, _tokens("decord is an extra.", "pyav")]

PresetOption = Annotated[Preset, Option(help="Our recipe, or the paper's.", rich_help_panel=_TRAINING)]
FinetunePresetOption = Annotated[
    FinetunePreset, Option(help="Our recipe, or that of the model's paper.", rich_help_panel=_TRAINING)
]
Steps = Annotated[
    int | None, Option(help="Training steps.", show_default="the preset's", rich_help_panel=_TRAINING)
]
Seed = Annotated[int, Option(help="The seed of training.", rich_help_panel=_TRAINING)]
Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME=VALUE", help="Any other setting, as in batch=8.", rich_help_panel=_TRAINING
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a run that is already there.", rich_help_panel=_TRAINING)
]
TensorBoard = Annotated[
    bool, Option("--tensorboard", help="Also write curves for TensorBoard.", rich_help_panel=_TRAINING)
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user gave, as plain values."""
    return {name: getattr(value, "value", value) for name, value in options.items() if value is not None}


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text.strip().lower()}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def parse_values(items: list[str] | None) -> dict[str, list[Any]]:
    """["layers=1,3", "skips=[1,4],[2,4]"] as {"layers": [1, 3], "skips": [[1, 4], [2, 4]]}."""
    parsed: dict[str, list[Any]] = {}
    for item in items or ():
        name, _, text = item.partition("=")
        if not text.strip():
            raise typer.BadParameter(f"expected NAME=VALUE, got {item!r}")
        values = re.findall(r"\[[^\]]*\]|[^,\s][^,]*", text)
        parsed.setdefault(name.strip().lower().replace("-", "_"), []).extend(map(_value, values))
    return parsed


def parse_settings(items: list[str] | None) -> dict[str, Any]:
    """One value for each name; `skips=1,4,8` is the list."""
    return {name: values[0] if len(values) == 1 else values for name, values in parse_values(items).items()}


def training(
    preset: Preset, steps: int | None, seed: int, items: list[str] | None, kind: type = TemporalSettings
) -> dict[str, Any]:
    """The training options as keywords. Names are checked here, so that `--set` reaches nothing else."""
    known = [field.name for field in fields(kind)]
    changes = {setting_name(name, known): value for name, value in parse_settings(items).items()}
    return given(preset=preset, steps=steps, seed=seed) | changes


def exit_if_skipped(skipped: dict[str, str]) -> None:
    if skipped:
        raise typer.Exit(SKIPPED)


def ablation_settings(items: list[str] | None) -> dict[str, Any]:
    from tssl.ablation.plan import named_settings

    return named_settings(parse_settings(items), "--set")
