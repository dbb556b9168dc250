"""Plan Eq. 6: draw the box, flip, colour map and erased patch of each frame of an augmented view.

Each depends only on (seed, video id, view, frame), so chunking, threads and resuming change nothing.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tssl._core.settings import Range, Settings

CLIP_AREA = (0.5, 0.9)  # In Algorithm 1, a clip's crop covers 70% of the frame on average.
FRAME_AREA = (0.65, 0.95)  # Each frame's own crop covers 80% of the clip's.
ERASE_AREA = (0.02, 0.1)
JITTER_PROBABILITY, GREY_PROBABILITY, ERASE_PROBABILITY = 0.8, 0.2, 0.25
BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.4, 0.4, 0.2, 0.1
_STRETCH_FRAMES = 16

# These are the columns of one row of uniform draws. Changing them changes every stored view.
_BOX, _FLIP, _COLOUR, _ERASES, _ERASE_BOX, _DRAWS = slice(0, 4), 4, slice(5, 11), 11, slice(12, 16), 16
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


@dataclass(frozen=True)
class Augmentation(Settings):
    """Choose what is drawn anew for each frame. The defaults are the paper's; Tables 1, 2 and 7 vary them."""

    frame_crop: bool = True
    frame_colour: bool = False
    frame_flip: bool = False
    patch: Annotated[float, Range(0.01, 1)] = 1.0  # side of the centre that is kept; 32 / 224 in Table 1


@dataclass(frozen=True)
class ViewPlan:
    """A plan says how to augment each frame. Its rectangles are (left, top, right, bottom) as fractions."""

    boxes: np.ndarray  # [frame, 4] of the source frame
    flips: np.ndarray  # [frame] bool
    colours: np.ndarray  # [frame, 4, 3]: [r, g, b, 1] @ this, on values of 0 to 255
    erased: np.ndarray  # [frame, 4] of the box, before the flip; empty for none


def _boxes(draws: np.ndarray, areas: tuple[float, float]) -> np.ndarray:
    area = areas[0] + draws[:, :1] * (areas[1] - areas[0])
    widest = np.minimum(4 / 3, 1 / area)  # the most that the aspect can change with the box still inside
    aspect = widest ** (2 * draws[:, 1:2] - 1)
    size = np.sqrt(np.hstack([area * aspect, area / aspect]))
    corner = draws[:, 2:] * (1 - size)
    return np.hstack([corner, corner + size])


def _origin_and_size(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.tile(boxes[:, :2], 2), np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def _within(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    origin, size = _origin_and_size(outer)
    return origin + inner * size


def _colours(draws: np.ndarray) -> np.ndarray:
    """Combine brightness, contrast, saturation, hue and greyscale into one affine map.

    Contrast is scaled around mid-grey and not each frame's mean, so that the map is the same across a clip.
    """
    jitter = (draws[:, 0] < JITTER_PROBABILITY) * (2 * draws[:, 1:5].T - 1)
    brightness, contrast, saturation = 1 + jitter[:3] * np.array([[BRIGHTNESS], [CONTRAST], [SATURATION]])
    chroma = saturation * (draws[:, 5] >= GREY_PROBABILITY) * np.exp(2j * np.pi * HUE * jitter[3])
    in_yiq = np.zeros((len(draws), 3, 3))
    in_yiq[:, 0, 0] = 1
    in_yiq[:, 1, 1] = in_yiq[:, 2, 2] = chroma.real
    in_yiq[:, 2, 1], in_yiq[:, 1, 2] = chroma.imag, -chroma.imag
    linear = (brightness * contrast)[:, None, None] * (np.linalg.inv(_YIQ) @ in_yiq @ _YIQ)
    offset = np.repeat(127.5 * (1 - contrast)[:, None, None], 3, axis=2)
    return np.concatenate([linear.transpose(0, 2, 1), offset], axis=1).astype(np.float32)


def is_augmented(share: float, seed: int, video_id: str, frame: int) -> bool:
    """Return whether a frame lies in the `share` of all stretches of video that get augmented views."""
    key = f"{seed}/{frame // _STRETCH_FRAMES}/{video_id}".encode(errors="surrogateescape")
    return share >= 1 or int.from_bytes(hashlib.sha256(key).digest()[:4]) < share * 2**32


def plan_view(
    augmentation: Augmentation, seed: int, video_id: str, view: int, first: int, count: int
) -> ViewPlan:
    """Plan the augmentation of frames `first` to `first + count` of one view."""
    key = hashlib.sha256(f"{seed}/{view}/{video_id}".encode(errors="surrogateescape")).digest()
    stream = np.random.PCG64(int.from_bytes(key))

    def draw(rows: int) -> np.ndarray:
        return (stream.random_raw((rows, _DRAWS)) >> 11) / 2**53  # NumPy keeps only the raw stream stable

    clip, every_frame = np.repeat(draw(2)[:, None], count, axis=1)
    stream.advance(first * _DRAWS)
    frame = draw(count)

    clip_box = _boxes(clip[:, _BOX], CLIP_AREA)
    crop_draws = frame if augmentation.frame_crop else every_frame
    boxes = _within(clip_box, _boxes(crop_draws[:, _BOX], FRAME_AREA))
    boxes = _within(boxes, 0.5 + augmentation.patch / 2 * np.array([-1, -1, 1, 1]))
    erased = _within(clip_box, _boxes(clip[:, _ERASE_BOX], ERASE_AREA))  # fixed in the scene
    origin, size = _origin_and_size(boxes)
    return ViewPlan(
        boxes=boxes,
        flips=(frame if augmentation.frame_flip else clip)[:, _FLIP] < 0.5,
        colours=_colours((frame if augmentation.frame_colour else clip)[:, _COLOUR]),
        erased=np.clip((erased - origin) / size, 0, 1) * (clip[:, [_ERASES]] < ERASE_PROBABILITY),
    )
