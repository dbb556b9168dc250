"""Generate clips for the demo and the tests. Their classes differ only in motion."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tssl._core.artefact import PathLike, new_folder
from tssl._core.errors import TsslError
from tssl.video.writer import write_video

# Each class is the one beside it played backwards, so no single frame tells the two apart.
MOTIONS = ("grow", "shrink", "rise", "fall", "split", "merge")


def motion_frames(motion: str, rng: np.random.Generator, frames: int, size: int) -> Iterator[np.ndarray]:
    """Yield frames of two shapes on a blurred background, whose appearance does not depend on the class."""
    background = Image.fromarray(rng.integers(20, 110, (3, 3, 3), np.uint8))
    background = background.resize((2 * size, 2 * size), Image.Resampling.BICUBIC)
    colour = tuple(rng.integers(140, 256, 3).tolist())
    sides, turn = int(rng.choice([4, 5, 6, 24])), rng.uniform(0, 360)
    x, pose = rng.uniform(0.45, 0.55), rng.uniform(0.3, 0.7, 3)  # radius, height and gap, each from 0 to 1
    moving, backwards = divmod(MOTIONS.index(motion), 2)
    for progress in np.linspace(0, 1, frames)[:: -1 if backwards else 1]:
        pose[moving] = progress
        radius, y, gap = 0.05 + 0.15 * pose[0], 0.85 - 0.7 * pose[1], 0.3 * pose[2]
        image = background.copy()
        for side in (-1, 1):
            circle = tuple(2 * size * float(value) for value in (x + side * gap, y, radius))
            ImageDraw.Draw(image).regular_polygon(circle, sides, turn, fill=colour)
        yield np.asarray(image.reduce(2))


def write_motion_clips(folder: Path, per_class: int, frames: int = 50, size: int = 96, seed: int = 0) -> None:
    """Write `folder/videos` and their table `folder/dataset.csv`, with a third of them for testing."""
    rows = [("video", "label", "split")]
    for label, motion in enumerate(MOTIONS):
        for number in range(per_class):
            video = f"{motion}/{motion}_{number:02}.mp4"
            rng = np.random.default_rng([seed, label, number])
            write_video(folder / "videos" / video, motion_frames(motion, rng, frames, size))
            rows.append((video, motion, "test" if number % 3 == 2 else "train"))
    with (folder / "dataset.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def synthetic_clips(folder: PathLike, per_class: int = 15) -> Path:
    """Generate a folder with `videos` and `dataset.csv`, unless it exists, and return its path."""
    folder = Path(folder)
    if not (folder / "dataset.csv").is_file():
        if folder.exists():
            raise TsslError(f"{folder} exists and is not the demo's; choose another folder")
        with new_folder(folder) as fresh:
            write_motion_clips(fresh, per_class)
    return folder
