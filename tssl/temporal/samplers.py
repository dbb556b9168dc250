"""These functions choose the frames of clips, for many videos at once.

`lengths` holds each video's number of frames, and clips come back as [video, frame] frame numbers.
"""

import numpy as np

CLIP_FRAMES = 8
_WINDOW_SECONDS = 1.6


def span_frames(skip: int) -> int:
    """Return how many frames of a video a clip covers when its frames are `skip` apart."""
    return (CLIP_FRAMES - 1) * skip + 1


def default_window(fps: float) -> int:
    return max(2 * CLIP_FRAMES, round(_WINDOW_SECONDS * fps))


def spread_clips(lengths: np.ndarray, phases: np.ndarray, frames: int = CLIP_FRAMES) -> np.ndarray:
    """Divide each stretch into equal parts, and take the frame `phases` (0 to 1) of the way through each."""
    return ((np.arange(frames) + phases) * lengths[..., None] / frames).astype(np.int64)


def window_clips(
    rng: np.random.Generator, lengths: np.ndarray, window_frames: int, frames: int = CLIP_FRAMES
) -> np.ndarray:
    """Take evenly spaced frames from a random window of each video."""
    spans = np.minimum(lengths, window_frames)
    starts = rng.integers(lengths - spans + 1)
    return starts[:, None] + spread_clips(spans, rng.random((len(spans), 1)), frames)


def epoch_shares(lengths: np.ndarray, window_frames: int) -> np.ndarray:
    """Return how many clips each video gives in an epoch: one, or one for every 16 windows if it is long."""
    return np.maximum(1, lengths // (16 * window_frames))


def epoch_clips(lengths: np.ndarray, window_frames: int) -> int:
    return int(epoch_shares(lengths, window_frames).sum())
