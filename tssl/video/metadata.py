"""Training on pixels decodes each video once to learn its frames' times, and later only where needed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tssl.video.clock import STAMP_ROUNDING
from tssl.video.damage import Damage
from tssl.video.reader import frame_times
from tssl.video.sources import Source, as_video_error


@dataclass(frozen=True)
class VideoMetadata:
    stamp: str
    digest: str
    frames: int
    seconds: list[float]  # of every frame; or of the first and the last, if the frames are evenly spaced
    loss: str = ""  # to damage

    def times(self) -> np.ndarray:
        even = len(self.seconds) < self.frames
        return np.linspace(0, self.seconds[-1], self.frames) if even else np.array(self.seconds)


def read_metadata(path: Path) -> VideoMetadata:
    """Decode a whole video, and raise `VideoError` if none of it can be read."""
    with as_video_error(path):
        source = Source("", path)
        stamp, times = source.stamp(), frame_times(path, damage := Damage())
        errors = np.abs(np.linspace(0, times[-1], len(times)) - times)
        even = len(times) > 2 and errors.max() < min(STAMP_ROUNDING, times[1] / 4)
        return VideoMetadata(
            stamp, source.digest(), len(times), [0.0, times[-1]] if even else times, damage.loss()
        )
