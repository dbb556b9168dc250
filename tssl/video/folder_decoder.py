"""Read a folder of numbered images, or a single image, as a video."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tssl._core.errors import VideoError
from tssl.video.frames import DEFAULT_FPS, LazyFrame, check_size, thumbnail
from tssl.video.isolation import alive
from tssl.video.sources import frame_files


def decode(path: Path, start: float = 0.0) -> Iterator[LazyFrame]:
    size = None

    def pixels(file: Path, small: bool = False) -> np.ndarray:
        nonlocal size
        try:
            with Image.open(file) as stored:
                check_size(path, *stored.size)
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # `convert` would clip these to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                size = size or image.size
                rgb = np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))
                return thumbnail(rgb) if small else rgb
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise VideoError(path, f"the frame {file.name} is unreadable ({error}); replace it") from None

    files = frame_files(path) if path.is_dir() else [path]
    for index in range(min(int(start * DEFAULT_FPS), max(0, len(files) - 1)), len(files)):
        alive()
        yield index / DEFAULT_FPS, partial(pixels, files[index])
