"""These commands run every stage."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tssl
from tssl.temporal.settings import TemporalSettings

from . import options as o
from . import tables
from .command import Keywords, command
from .console import say
from .options import flag, option

if TYPE_CHECKING:
    from tssl.pipeline import Run


def _show_run(result: Run) -> None:
    if result.encoder:
        tables.show_encoder(result.encoder)
    tables.show_extraction(result.extraction)
    tables.show_head(result.head)
    if result.scores:
        tables.show_scores(result.scores)
    say(f"The report is {result.index.path.with_name('report.html')}.")


@command(o.Device)
def demo(
    keywords: Keywords,
    out: Annotated[Path, option("The folder for the clips and the results.")] = Path("tssl-demo"),
    encoder: o.Encoder = None,
) -> object:
    """Run everything on synthetic clips whose classes differ only in motion."""
    _show_run(result := tssl.demo(**keywords))
    say("These scores are for synthetic clips. Try `tssl run` on your own videos.")
    return result.extraction.faults


@command(*o.TOKENS, o.Recipe, *o.TRAINING, settings=TemporalSettings.names)
def run(
    keywords: Keywords,
    videos: o.Videos,
    out: Annotated[Path, option("The folder for the cache, the head and the index.")],
    dataset: Annotated[Path | None, option("A table: train on its train rows, then evaluate.")] = None,
    pretrain_frames: Annotated[bool, flag("--pretrain-frames", "Train the encoder first.")] = False,
    encoder_steps: Annotated[int | None, option("The steps of --pretrain-frames.")] = None,
) -> object:
    """Extract, train, index and, given a table, evaluate. Run it again to resume."""
    _show_run(result := tssl.run(**keywords))
    return result.extraction.faults
