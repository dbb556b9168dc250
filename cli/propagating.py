"""`tssl propagate masks` and `tssl propagate pose`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tssl

from . import options as o
from .console import ConsoleProgress, say, show_json
from .tables import show_table

app = typer.Typer(help="Carry the first frame's masks or joints through a video.", no_args_is_help=True)

Out = Annotated[Path, Option(help="The folder for the results and the overlay videos.")]
Encoder = Annotated[
    str | None, Option(help="As for `tssl extract`.", show_default="vit_small_patch16_224.dino")
]
SubIndex = Annotated[int | None, Option(help="The block whose tokens are matched.", show_default="the last")]
Radius = Annotated[
    int | None, Option(help="How many patches a label moves at most.", show_default="12 at 480")
]
Precision = Annotated[str, Option(help="auto (half precision where the hardware has it) or fp32.")]


@app.command()
def masks(
    root: Annotated[Path, Argument(help="DAVIS's folder; or with --first, a video or a folder of frames.")],
    out: Out,
    first: Annotated[Path | None, Option(help="The first frame's mask, as a PNG.")] = None,
    subset: Annotated[str, Option(help="DAVIS's list of sequences.")] = "val",
    encoder: Encoder = None,
    size: Annotated[int, Option(help="The short side that the encoder sees.")] = 480,
    refine: Annotated[bool, Option("--refine", help="Make edges follow the frame's own.")] = False,
    layer: SubIndex = None,
    radius: Radius = None,
    precision: Precision = "auto",
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Segment objects from their first mask. On DAVIS, report J and F."""
    options = o.given(
        encoder=encoder, size=size, refine=refine, layer=layer, radius=radius, precision=precision
    )
    result = tssl.propagate_masks(
        root, out, first=first, subset=subset, device=device, progress=ConsoleProgress(), **options
    )
    if json:
        show_json(result)
    else:
        if result["jf"] is not None:
            rows = [
                (f"{name} {n}", one)
                for name, objects in result["sequences"].items()
                for n, one in objects.items()
            ]
            show_table(
                ("object", "J", "F"),
                ((name, f"{r['j']:.1f}", f"{r['f']:.1f}") for name, r in [*rows, ("mean", result)]),
            )
            say(f"J&F {result['jf']:.1f}")
        say(f"Masks and overlay videos are in {out}.")
    o.exit_if_skipped(result["skipped"])


@app.command()
def pose(
    root: Annotated[Path, Argument(help="JHMDB's folder; or with --first, a video or a folder of frames.")],
    out: Out,
    first: Annotated[Path | None, Option(help="The first frame's joints: JSON, a list of x and y.")] = None,
    dataset: Annotated[Path | None, Option(help="A table: use only its test rows.")] = None,
    encoder: Encoder = None,
    size: Annotated[int, Option(help="The side of the square that the encoder sees.")] = 320,
    layer: SubIndex = None,
    radius: Radius = None,
    precision: Precision = "auto",
    json: o.Json = False,
    device: o.Device = "auto",
) -> None:
    """Follow joints from their first positions. On JHMDB, report PCK."""
    options = o.given(encoder=encoder, size=size, layer=layer, radius=radius, precision=precision)
    result = tssl.propagate_pose(
        root, out, first=first, dataset=dataset, device=device, progress=ConsoleProgress(), **options
    )
    if json:
        show_json(result)
    else:
        if result["pck"]:
            rows = (("left out", result["pck"]), ("counted wrong", result["pck_with_lost"]))
            header = "lost joints", *(f"PCK@{alpha}" for alpha in result["pck"])
            show_table(header, ((name, *(f"{v:.1f}" for v in row.values())) for name, row in rows))
            say("{lost:,} of {joints:,} joints were lost, in {videos:,} videos.".format(**result))
        say(f"Joints and overlay videos are in {out}.")
    o.exit_if_skipped(result["skipped"])
