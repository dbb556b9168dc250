"""The commands that run every stage."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import tssl

from . import options as o
from . import tables
from .console import ConsoleProgress, say

if TYPE_CHECKING:
    from tssl.pipeline import Run

app = typer.Typer()


def _show_run(result: Run) -> None:
    if result.encoder:
        tables.show_encoder(result.encoder)
    tables.show_extraction(result.extraction)
    tables.show_head(result.head)
    if result.scores:
        tables.show_scores(result.scores)
    say(f"The report is {result.index.path.with_name('report.html')}.")
    say(
        "Next: "
        + shlex.join(["tssl", "retrieve", result.index.video_ids[0], "--index", str(result.index.path)])
    )
    say("  or: " + shlex.join(["tssl", "serve", "--index", str(result.index.path)]))
    o.exit_if_skipped(result.extraction.skipped)


@app.command()
def demo(
    out: Annotated[Path, Option(help="The folder for the clips and the results.")] = Path("tssl-demo"),
    encoder: o.Encoder = None,
    device: o.Device = "auto",
) -> None:
    """Run everything on synthetic clips whose classes differ only in motion."""
    _show_run(tssl.demo(out, encoder=encoder, device=device, progress=ConsoleProgress()))
    say("These scores are for synthetic clips. Try `tssl run` on your own videos.")


@app.command()
def run(
    videos: o.Videos,
    out: Annotated[Path, Option(help="The folder for the cache, the head and the index.")],
    dataset: Annotated[Path | None, Option(help="A table: train on its train rows, then evaluate.")] = None,
    encoder: o.Encoder = None,
    image_size: o.ImageSize = None,
    views: o.Views = None,
    frame_step: o.FrameStep = None,
    fps: o.Fps = None,
    fit: o.FitOption = None,
    precision: o.PrecisionOption = None,
    decoder: o.DecoderOption = None,
    pretrain_frames: Annotated[bool, Option("--pretrain-frames", help="Train the encoder first.")] = False,
    encoder_steps: Annotated[int | None, Option(help="The steps of --pretrain-frames.")] = None,
    preset: o.PresetOption = o.Preset.default,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    overwrite: o.Overwrite = False,
    tensorboard: o.TensorBoard = False,
    device: o.Device = "auto",
) -> None:
    """Extract, train, index and, given a table, evaluate. Run it again to resume."""
    tokens = o.given(encoder=encoder, image_size=image_size, views=views, frame_step=frame_step, fps=fps)
    tokens |= o.given(fit=fit, precision=precision, decoder=decoder)
    result = tssl.run(
        videos,
        out,
        dataset=dataset,
        pretrain_frames=pretrain_frames,
        encoder_steps=encoder_steps,
        overwrite=overwrite,
        tensorboard=tensorboard,
        device=device,
        progress=ConsoleProgress(),
        **tokens | o.training(preset, steps, seed, settings),
    )
    _show_run(result)
