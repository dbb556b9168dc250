"""The videos of a run that trains on pixels: which of them decode, how long they are, and their frames."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tssl._core import ranks
from tssl._core.artefact import SaveTimer, read_json, write_json
from tssl._core.errors import VideoError
from tssl._core.hardware import core_count
from tssl._core.progress import Progress
from tssl.cache.spec import CacheSpec
from tssl.cache.writer import PART_SECONDS
from tssl.extraction.frames import shrunk_frames_at
from tssl.video import render
from tssl.video.clock import TOLERANCE
from tssl.video.isolation import isolated, isolated_call
from tssl.video.reader import as_video_error
from tssl.video.seeking import VideoMetadata, read_metadata
from tssl.video.sources import Source

METADATA = "videos.json"


@dataclass
class Collection:
    spec: CacheSpec  # frames are numbered and shrunk as in a cache of these settings
    sources: list[Source]
    metadata: list[VideoMetadata]
    progress: Progress
    skipped: dict[str, str] = field(default_factory=dict)  # video id to cause
    unit: str = "videos"  # or "images", which are videos of one frame
    rate: float | None = None  # of a trained head's clock; None: the median of these videos'

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        spec: CacheSpec,
        folder: Path | None,
        progress: Progress,
        unit: str = "videos",
    ) -> Collection:
        """Decode each video once, and leave out those that fail. `folder` remembers them for a rerun."""
        stored = read_json(folder / METADATA) if folder and (folder / METADATA).exists() else {}

        def look(source: Source) -> tuple[str, VideoMetadata | str]:
            try:
                with as_video_error(source.path):
                    if (known := stored.get(source.id, {})) and known["stamp"] == source.stamp():
                        return source.id, VideoMetadata(**known)
                    return source.id, replace(
                        isolated_call(read_metadata, source.path), digest=source.digest()
                    )
            except VideoError as error:
                return source.id, error.cause

        def remember(found: dict[str, VideoMetadata | str]) -> None:
            if folder and not ranks.rank():
                sound = {video: vars(known) for video, known in found.items() if not isinstance(known, str)}
                write_json(folder / METADATA, stored | sound, indent=None)

        own, mine, timer = sources[ranks.rank() :: ranks.count()], {}, SaveTimer(PART_SECONDS)
        progress.start("Checking", unit, len(own))
        pool = ThreadPoolExecutor(core_count())
        try:
            for video, result in pool.map(look, own):
                mine[video] = result
                progress.update(len(mine), len(own))
                if timer.due():
                    with timer.saving():
                        remember(mine)
        finally:
            pool.shutdown(cancel_futures=True)
            progress.finish()
        found = {video: result for share in ranks.collect(mine) for video, result in share.items()}
        made = cls(spec, [], [], progress, unit=unit)
        for source in sources:
            if isinstance(result := found[source.id], str):
                made.skip(source, result)
            else:
                made.sources.append(source)
                made.metadata.append(result)
        remember(found)
        return made

    def skip(self, source: Source, cause: str) -> None:
        if source.id not in self.skipped:
            self.skipped[source.id] = cause
            self.progress.note(f"Skipped {source.path}: {cause}")

    @cached_property
    def indices(self) -> dict[str, int]:
        return {source.id: place for place, source in enumerate(self.sources)}

    @cached_property
    def _rates(self) -> tuple[np.ndarray, np.ndarray]:
        """[video] frames per second: decoded, and kept by the settings."""
        settings, rates = self.spec.settings, np.array([known.fps for known in self.metadata])
        return rates, np.minimum(rates, settings.fps) if settings.fps else rates / settings.frame_step

    @cached_property
    def fps(self) -> float:
        return self.rate or float(np.percentile(self._rates[1], 50, method="lower"))

    @cached_property
    def _steps(self) -> np.ndarray:
        """[video] decoded frames for each one that is kept. As in a `Clock`, fast videos are thinned."""
        decoded, kept = self._rates
        return (decoded / np.where(kept > TOLERANCE * self.fps, self.fps, kept)).round(9)

    @cached_property
    def steady(self) -> np.ndarray:
        """[video]: whether it is fast enough for a skip to mean what it does in the others."""
        return self._rates[1] * TOLERANCE >= self.fps

    @cached_property
    def lengths(self) -> np.ndarray:
        """[video] kept frames."""
        return ((np.array([known.frames for known in self.metadata]) - 1) // self._steps + 1).astype(np.int64)

    def frames(self, video: int, frames: np.ndarray) -> Tensor:
        """Kept frames of any shape to [..., height, width, 3] uint8. Each is decoded once."""
        numbers, indices = np.unique(
            np.ceil(frames * self._steps[video] - 1e-3).astype(int), return_inverse=True
        )
        pixels = list(
            isolated(
                shrunk_frames_at,
                self.sources[video].path,
                self.metadata[video],
                numbers.tolist(),
                self.spec.encoder,
            )
        )
        if len({frame.shape for frame in pixels}) > 1:  # a seek has passed a change of size
            pixels = [render.resized(frame, *pixels[0].shape[:2]) for frame in pixels]
        return torch.from_numpy(np.stack(pixels)[indices])
