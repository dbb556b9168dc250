"""These commands train."""

from pathlib import Path
from typing import Annotated

import tssl
from tssl._core.artefact import located
from tssl.bevt.settings import MaskedSettings
from tssl.temporal.settings import TemporalSettings
from tssl.train.settings import FinetuneSettings, FrameSettings, JointSettings

from . import options as o
from . import tables
from .command import Keywords, command
from .console import show_json
from .options import option


@command(o.Recipe, *o.TRAINING, settings=TemporalSettings.names)
def pretrain_temporal(
    keywords: Keywords,
    cache: o.Cache,
    out: Annotated[Path, option("The folder for the head.")],
    dataset: o.TrainRows = None,
) -> None:
    """Train the temporal head on cached tokens. Run it again to resume."""
    keywords["out"] = located(out, "head")
    tables.show_head(tssl.pretrain_temporal(**keywords))


@command(o.Sampling, o.Recipe, *o.TRAINING, settings=FrameSettings.names)
def pretrain_frames(
    keywords: Keywords,
    videos: o.Videos,
    out: Annotated[Path, option("The folder for the encoder.")],
    dataset: o.TrainRows = None,
) -> object:
    """Stage one: train the encoder contrastively on your videos. Run it again to resume."""
    tables.show_encoder(result := tssl.pretrain_frames(**keywords))
    return result.skipped


@command(o.Sampling, o.Fitting, o.Recipe, *o.TRAINING, settings=JointSettings.names)
def pretrain_joint(
    keywords: Keywords,
    videos: o.Videos,
    out: Annotated[Path, option("The folder for both; it serves as --encoder and as --head.")],
    dataset: o.TrainRows = None,
) -> object:
    """Train encoder and head together, as the paper does. Run it again to resume."""
    tables.show_encoder(result := tssl.pretrain_joint(**keywords))
    tables.show_head(tssl.Head.load(result.path))
    return result.skipped


@command(o.Sampling, o.Recipe, *o.TRAINING, settings=MaskedSettings.names)
def pretrain_masked(
    keywords: Keywords,
    videos: o.Videos,
    out: Annotated[Path, option("The folder for the image stream; the video model goes into OUT/video.")],
    dataset: o.TrainRows = None,
    backbone: Annotated[
        o.Backbone | None,
        option(
            "The video model. Without --encoder, swin starts from Swin-T.", "timesformer; swin for a Swin"
        ),
    ] = None,
    images: Annotated[Path | None, option("A folder for the image stream.", "the videos' frames")] = None,
    tokenizer: Annotated[Path | None, option("DALL-E's encoder.pkl.", "k-means on patch tokens")] = None,
) -> object:
    """BEVT: train a video transformer to predict masked tokens. Run it again to resume."""
    tables.show_masked(result := tssl.pretrain_masked(**keywords))
    return result.skipped


@command(o.Sampling, o.FinetuneRecipe, *o.TRAINING, settings=FinetuneSettings.names)
def finetune(
    keywords: Keywords,
    videos: o.Videos,
    dataset: Annotated[Path, option("A CSV with video, label and split. Join several labels by |.")],
    out: Annotated[Path, option("The folder for the classifier.")],
    head: Annotated[Path | None, option("Start from this head, with its encoder and sampling.")] = None,
    backbone: Annotated[
        o.Backbone | None, option("Inflate the encoder to this video model, which needs no head.")
    ] = None,
    json: o.Json = False,
) -> object:
    """Train encoder and head, or a video model, with labels; score the test rows. Run it again to resume."""
    (show_json if json else tables.show_finetuned)((result := tssl.finetune(**keywords)).scores)
    return result.skipped
