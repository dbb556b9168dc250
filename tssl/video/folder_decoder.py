"""Read a folder of numbered images, a multi-page TIFF or a single image as a video."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tssl._core.errors import VideoError
from tssl.video import depth
from tssl.video.damage import Damage
from tssl.video.frames import DEFAULT_FPS, LazyFrame, check_size, thumbnail
from tssl.video.isolation import alive
from tssl.video.sources import frame_files, is_stack

_UNREADABLE = OSError, SyntaxError, ValueError, TypeError, EOFError, Image.DecompressionBombError


def _deep_colours(file: Path, page: int) -> np.ndarray:
    """Read RGB of more than 8 bits, which Pillow would cut or refuse."""
    import cv2

    found, pages = cv2.imreadmulti(os.fspath(file), page, 1, flags=cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)
    if not found:
        raise ValueError("it is no image")
    return pages[0]


def _values(stored: Image.Image, file: Path, page: int) -> np.ndarray:
    """Return an open image's values, which are RGB if they have 8 bits."""
    check_size(file, *stored.size)
    if stored.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in stored.tile):  # type: ignore[attr-defined]
        return _deep_colours(file, page)
    image = ImageOps.exif_transpose(stored)
    return np.asarray(image if image.mode[0] in "IF" else image.convert("RGB"))


def _read_file(file: Path) -> np.ndarray:
    try:
        with Image.open(file) as stored:
            return _values(stored, file, 0)
    except UnidentifiedImageError:
        if not file.suffix.lower().startswith(".tif"):
            raise
    return _deep_colours(file, 0)


def _page_count(stack: Image.Image, damage: Damage) -> int:
    count = 0
    try:
        while True:
            stack.seek(count)
            alive()
            count += 1
    except _UNREADABLE as error:
        damage.cut = not isinstance(error, EOFError)
    return count


def _frames(path: Path, held: ExitStack, damage: Damage) -> tuple[list[str], Callable[[int], np.ndarray]]:
    """Return the frames' names, and a function that reads the frame of a number."""
    if not is_stack(path):
        files = frame_files(path) if path.is_dir() else [path]
        return [file.name for file in files], lambda number: _read_file(files[number])
    stack = held.enter_context(Image.open(path))

    def page(number: int) -> np.ndarray:
        # A frame may be asked for after the last one was yielded, and the file is closed by then.
        with ExitStack() as again:
            opened = stack if stack.fp and not stack.fp.closed else again.enter_context(Image.open(path))
            opened.seek(number)
            return _values(opened, path, number)

    return [f"page {number + 1}" for number in range(_page_count(stack, damage))], page


def frame_count(path: Path) -> int:
    with ExitStack() as held:
        return len(_frames(path, held, Damage())[0])


def decode(path: Path, start: float = 0.0, damage: Damage | None = None) -> Iterator[LazyFrame]:
    """Yield the frames from the second `start` on. An unreadable one shows the nearest that is readable."""
    damage, size, failures = damage or Damage(), None, dict[int, Exception]()

    def values(number: int) -> np.ndarray:
        for near in chain(range(number, -1, -1), range(number + 1, len(names))):
            try:
                if near not in failures:
                    return read(near)
            except _UNREADABLE as error:
                if getattr(error, "errno", None):  # the system is at fault, so another try may work
                    raise
                failures[near] = error
                damage.unreadable.append(names[near])
        raise VideoError(path, f"{names[number]} is unreadable ({failures[number]}); replace it")

    @cache
    def scale() -> tuple[float, float]:
        sample = map(values, np.unique(np.linspace(0, len(names) - 1, depth.SAMPLES).astype(int)).tolist())
        return depth.scale_of(frame for frame in sample if frame.dtype != np.uint8)

    def pixels(number: int, small: bool = False) -> np.ndarray:
        nonlocal size
        found = values(number)
        image = Image.fromarray(found if found.dtype == np.uint8 else depth.to_bytes(found, scale()))
        size = size or image.size
        rgb = np.asarray(image.resize(size, Image.Resampling.BICUBIC))
        return thumbnail(rgb) if small else rgb

    with ExitStack() as held:
        names, read = _frames(path, held, damage)
        for number in range(min(int(start * DEFAULT_FPS), max(0, len(names) - 1)), len(names)):
            alive()
            damage.times.append(number / DEFAULT_FPS)
            yield number / DEFAULT_FPS, partial(pixels, number)
