"""Generate clips for the demo and the tests. Their classes differ only in motion."""

import csv
from collections.abc import Callable, Iterable, Iterator
from functools import partial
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


def _write_rows(path: Path, rows: Iterable[Iterable[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_motion_clips(folder: Path, per_class: int, frames: int = 50, size: int = 96, seed: int = 0) -> None:
    """Write `folder/videos` and their table `folder/dataset.csv`, with a third of them for testing."""
    rows = [("video", "label", "split")]
    for label, motion in enumerate(MOTIONS):
        for number in range(per_class):
            video = f"{motion}/{motion}_{number:02}.mp4"
            rng = np.random.default_rng([seed, label, number])
            write_video(folder / "videos" / video, motion_frames(motion, rng, frames, size))
            rows.append((video, motion, "test" if number % 3 == 2 else "train"))
    _write_rows(folder / "dataset.csv", rows)


def write_recordings(folder: Path, count: int = 6, events: int = 12) -> None:
    """Write recordings of one scene, `intervals.csv` with all events, and `marks.csv` with a third."""
    rows = [("video", "start", "end", "label")]
    for number in range(count):
        rng, pictures = np.random.default_rng([1, number]), list[np.ndarray]()
        for pair, backwards in zip(rng.permutation(events) % 3, rng.integers(2, size=events), strict=True):
            motion, start = MOTIONS[2 * pair + backwards], len(pictures)
            pictures += motion_frames(motion, np.random.default_rng(3), int(rng.integers(40, 90)), 96)
            rows.append((f"day{number + 1}.mp4", str(start / 25), str(len(pictures) / 25), motion))
        write_video(folder / "videos" / rows[-1][0], pictures)
    _write_rows(folder / "intervals.csv", rows)
    _write_rows(folder / "marks.csv", rows[: 1 + events * -(-count // 3)])


def _generated(folder: PathLike, table: str, write: Callable[[Path], None]) -> Path:
    if not Path(folder, table).is_file():
        if Path(folder).exists():
            raise TsslError(f"{folder} exists and is not the demo's; choose another folder")
        with new_folder(Path(folder)) as fresh:
            write(fresh)
    return Path(folder)


def synthetic_clips(folder: PathLike, per_class: int = 15) -> Path:
    """Generate a folder with `videos` and `dataset.csv`, unless it exists, and return its path."""
    return _generated(folder, "dataset.csv", partial(write_motion_clips, per_class=per_class))


def synthetic_recordings(folder: PathLike, count: int = 6) -> Path:
    """Do the same for recordings of 30 seconds, with the tables `marks.csv` and `intervals.csv`."""
    return _generated(folder, "intervals.csv", partial(write_recordings, count=count))
