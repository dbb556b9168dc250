"""The commands that train."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import tssl
from tssl.bevt.settings import MaskedSettings
from tssl.train.settings import FinetuneSettings, FrameSettings, JointSettings

from . import options as o
from . import tables
from .console import ConsoleProgress, show_json

app = typer.Typer()


@app.command()
def pretrain_temporal(
    cache: o.Cache,
    out: Annotated[Path, Option(help="The folder for the head.")],
    dataset: o.TrainRows = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Train the temporal head on cached tokens. Run it again to resume."""
    head = tssl.pretrain_temporal(
        cache,
        out,
        dataset=dataset,
        overwrite=overwrite,
        tensorboard=tensorboard,
        device=device,
        progress=ConsoleProgress(),
        **o.training(preset, steps, seed, settings),
    )
    tables.show_head(head)


def _options(context: typer.Context, kind: type) -> dict[str, Any]:
    """The options of a command that trains on pixels, as its function's keywords.

    Call it before naming that function, whose import takes seconds, so that a typo is refused at once.
    """
    options = dict(context.params)
    options.pop("json", None)
    training = o.training(
        options.pop("preset"), options.pop("steps"), options.pop("seed"), options.pop("settings"), kind
    )
    return o.given(**options) | training | {"progress": ConsoleProgress()}


@app.command()
def pretrain_frames(
    context: typer.Context,
    videos: o.Videos,
    out: Annotated[Path, Option(help="The folder for the encoder.")],
    dataset: o.TrainRows = None,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Stage one: train the encoder contrastively on your videos. Run it again to resume."""
    options = _options(context, FrameSettings)
    result = tssl.pretrain_frames(**options)
    tables.show_encoder(result)
    o.exit_if_skipped(result.skipped)


@app.command()
def pretrain_joint(
    context: typer.Context,
    videos: o.Videos,
    out: Annotated[Path, Option(help="The folder for both; it serves as --encoder and as --head.")],
    dataset: o.TrainRows = None,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    fit: o.FitOption = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Train encoder and head together, as the paper does. Run it again to resume."""
    options = _options(context, JointSettings)
    result = tssl.pretrain_joint(**options)
    tables.show_encoder(result)
    tables.show_head(tssl.Head.load(result.path))
    o.exit_if_skipped(result.skipped)


@app.command()
def pretrain_masked(
    context: typer.Context,
    videos: o.Videos,
    out: Annotated[
        Path, Option(help="The folder for the image stream; the video model goes into OUT/video.")
    ],
    dataset: o.TrainRows = None,
    backbone: Annotated[
        o.Backbone | None,
        Option(
            help="The video model; swin starts from Swin-T unless --encoder is given.",
            show_default="timesformer for a ViT, swin for a Swin",
        ),
    ] = None,
    images: Annotated[
        Path | None, Option(help="A folder for the image stream.", show_default="the videos' frames")
    ] = None,
    tokenizer: Annotated[
        Path | None, Option(help="DALL-E's encoder.pkl.", show_default="k-means on the encoder's patches")
    ] = None,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """BEVT: train a video transformer to predict masked tokens. Run it again to resume."""
    options = _options(context, MaskedSettings)
    result = tssl.pretrain_masked(**options)
    tables.show_masked(result)
    o.exit_if_skipped(result.skipped)


@app.command()
def finetune(
    context: typer.Context,
    videos: o.Videos,
    dataset: Annotated[Path, Option(help="A CSV with video, label and split. Join several labels by |.")],
    out: Annotated[Path, Option(help="The folder for the classifier.")],
    head: Annotated[Path | None, Option(help="Start from this head, with its encoder and sampling.")] = None,
    backbone: Annotated[
        o.Backbone | None, Option(help="Inflate the encoder to this video model, which needs no head.")
    ] = None,
    json: o.Json = False,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    preset: o.FinetunePresetOption = o.FinetunePreset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Train encoder and head, or a video model, with labels; score the test rows. Run it again to resume."""
    options = _options(context, FinetuneSettings)
    result = tssl.finetune(**options)
    (show_json if json else tables.show_finetuned)(result.scores)
    o.exit_if_skipped(result.skipped)


@app.command()
def classify(
    videos: o.Videos,
    model: Annotated[Path, Option(help="A folder made by `tssl finetune`.")],
    k: Annotated[int, Option("-k", min=1, help="How many labels for each video.")] = 3,
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Label videos with a fine-tuned model."""
    result = tssl.Classifier.load(model, device).predict(videos, ConsoleProgress())
    best = {video: dict(list(chances.items())[:k]) for video, chances in result.chances.items()}
    (show_json if json else tables.show_labels)(best)
    o.exit_if_skipped(result.skipped)
