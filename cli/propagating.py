"""These commands propagate masks and joints."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import tssl
from tssl.encoders.info import DINO

from . import options as o
from . import tables
from .command import Keywords, command
from .console import show_json
from .options import flag, option

app = typer.Typer(
    name="propagate", help="Carry the first frame's masks or joints through a video.", no_args_is_help=True
)
Out = Annotated[Path, option("The folder for the results and the overlay videos.")]


class Matching:
    encoder: Annotated[str | None, option("As for `tssl extract`.", DINO)] = None
    layer: Annotated[int | None, option("The block whose tokens are matched.", "the last")] = None
    radius: Annotated[int | None, option("How many patches a label moves at most.", "12 at 480")] = None
    precision: Annotated[str, option("auto (half precision where the hardware has it) or fp32.")] = "auto"


@command(Matching, o.Device, under=app)
def masks(
    keywords: Keywords,
    root: Annotated[Path, Argument(help="DAVIS's folder; or with --first, a video or a folder of frames.")],
    out: Out,
    first: Annotated[Path | None, option("The first frame's mask, as a PNG.")] = None,
    subset: Annotated[str, option("DAVIS's list of sequences.")] = "val",
    size: Annotated[int, option("The short side that the encoder sees.")] = 480,
    refine: Annotated[bool, flag("--refine", "Make edges follow the frame's own.")] = False,
    json: o.Json = False,
) -> object:
    """Segment objects from their first mask. On DAVIS, report J and F."""
    result = tssl.propagate_masks(**keywords)
    show_json(result) if json else tables.show_masks(result, out)
    return result["skipped"]


@command(Matching, o.Device, under=app)
def pose(
    keywords: Keywords,
    root: Annotated[Path, Argument(help="JHMDB's folder; or with --first, a video or a folder of frames.")],
    out: Out,
    first: Annotated[Path | None, option("The first frame's joints: JSON, a list of x and y.")] = None,
    dataset: Annotated[Path | None, option("A table: use only its test rows.")] = None,
    size: Annotated[int, option("The side of the square that the encoder sees.")] = 320,
    json: o.Json = False,
) -> object:
    """Follow joints from their first positions. On JHMDB, report PCK."""
    result = tssl.propagate_pose(**keywords)
    show_json(result) if json else tables.show_pose(result, out)
    return result["skipped"]
