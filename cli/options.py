"""Several commands share these options, singly or in groups."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tssl.cache.spec import Decoder, Fit, Precision
from tssl.encoders.aligned import DEFAULT_TEXT_MODEL
from tssl.encoders.info import DEFAULT_ENCODER


def option(text: str, default: str | bool = True, *flags: str, **more: Any) -> Any:
    """Return an option with this help text. `default` says in words what happens when it is left out."""
    return Option(*flags, help=text, show_default=default, **more)


def _tokens(text: str, default: str | bool = False) -> Any:
    return option(text, default, rich_help_panel="Tokens (an existing cache keeps its own)")


def _training(text: str, default: str | bool = True, *flags: str, **more: Any) -> Any:
    return option(text, default, *flags, rich_help_panel="Training", **more)


def flag(name: str, text: str) -> Any:
    return Option(name, help=text)


Videos = Annotated[Path, Argument(help="A folder of videos or of frame folders, one video, or a .txt list.")]
Cache = Annotated[Path, Argument(help="A folder made by `tssl run` or `tssl extract`.")]
Head = Annotated[
    Path | None, option("A folder made by `tssl run` or `tssl pretrain-temporal`.", "the run's own")
]
TrainRows = Annotated[Path | None, option("A table: use only its train rows, and no label.")]
Table = Annotated[Path, option("A CSV with video, label, and split or group; or with start and end.")]
MovedVideos = Annotated[Path | None, option("Where the videos are now, if they are needed and moved.")]
Index = Annotated[Path, option("A folder made by `tssl run` or `tssl index`.")]
Replace = Annotated[bool, flag("--overwrite", "Replace what is already there.")]
Background = Annotated[bool, flag("--background", "Take the unmarked time between intervals for a class.")]
Seed = Annotated[int, option("The seed of all that is random.")]
Json = Annotated[bool, flag("--json", "Write JSON alone to standard output.")]
Encoder = Annotated[
    str | None, _tokens("A timm name, a Hugging Face id, a model's folder or a checkpoint.", DEFAULT_ENCODER)
]
TextModel = Annotated[str | None, _tokens("The SigLIP or CLIP model of the text stream.", DEFAULT_TEXT_MODEL)]
Views = Annotated[int | None, _tokens("Views of each frame: the plain one, then augmented ones.", "2")]
Overwrite = Annotated[bool, _training("Replace a run that is already there.", False, "--overwrite")]
TensorBoard = Annotated[bool, _training("Also write curves for TensorBoard.", False, "--tensorboard")]
Backbone = Literal["swin", "timesformer"]
Preset = Literal["default", "paper"]
FinetunePreset = Literal["default", "paper", "paper-ssv2"]


class Device:
    device: Annotated[str, option("auto, cpu, cuda, cuda:N or mps.")] = "auto"


class Sampling:
    encoder: Encoder = None
    image_size: Annotated[
        int | None, _tokens("The side of a crop, in pixels.", "196, or a named encoder's")
    ] = None
    frame_step: Annotated[int | None, _tokens("Keep every Nth frame.")] = None
    fps: Annotated[float | None, _tokens("Keep this many frames a second, instead of every Nth.")] = None


class Fitting:
    fit: Annotated[Fit | None, _tokens("View 0: timm's centre crop, or the whole frame.", "whole")] = None


class Extraction:
    views: Views = None
    flow: Annotated[bool | None, _tokens("Store motion. Without it, every frame is encoded.", "flow")] = None
    precision: Annotated[Precision | None, _tokens("auto is the lowest that stays faithful.", "auto")] = None
    decoder: Annotated[Decoder | None, _tokens("decord is an extra.", "pyav")] = None
    text: Annotated[
        bool | None, _tokens("Add the stream that words can search, also to a cache.", "no-text")
    ] = None
    text_model: TextModel = None


class Recipe:
    preset: Annotated[Preset | None, _training("Our recipe, or the paper's.", "default")] = None


class FinetuneRecipe:
    preset: Annotated[FinetunePreset, _training("Our recipe, or that of the model's paper.")] = "default"


class Changes:
    steps: Annotated[int | None, _training("Training steps.", "the preset's")] = None
    changes: Annotated[
        list[str] | None, _training("Any other setting, as in batch=8.", False, "--set", metavar="NAME=VALUE")
    ] = None


class RunOptions:
    seed: Annotated[int, _training("The seed of training.")] = 0
    overwrite: Overwrite = False
    tensorboard: TensorBoard = False


TOKENS = Sampling, Fitting, Extraction
TRAINING = Changes, RunOptions, Device
