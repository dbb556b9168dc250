"""The videos of a run that trains on pixels: which of them decode, how long they are, and their frames."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tssl import ranks
from tssl.artefact import read_json, write_json
from tssl.cache.spec import CacheSpec
from tssl.errors import VideoError
from tssl.hardware import core_count
from tssl.progress import Progress
from tssl.video import render
from tssl.video.seeking import Survey, frames_at, survey
from tssl.video.sources import Source

SURVEYS = "videos.json"


@dataclass
class Collection:
    spec: CacheSpec  # frames are numbered and shrunk as in a cache of these settings
    sources: list[Source]
    surveys: list[Survey]
    progress: Progress
    skipped: dict[str, str] = field(default_factory=dict)  # video id to cause

    @classmethod
    def of(
        cls, sources: Sequence[Source], spec: CacheSpec, folder: Path | None, progress: Progress
    ) -> "Collection":
        """Decode each video once, and leave out those that fail. `folder` remembers them for a rerun."""
        stored = read_json(folder / SURVEYS) if folder and (folder / SURVEYS).exists() else {}

        def look(source: Source) -> tuple[str, Survey | str]:
            try:
                known = stored.get(source.id, {})
                fresh = known and source.path.exists() and known["stamp"] == source.stamp()
                return source.id, Survey(**known) if fresh else survey(source)
            except VideoError as error:
                return source.id, error.cause

        own, mine = sources[ranks.rank() :: ranks.count()], {}
        progress.start("Checking", "videos", len(own))
        pool = ThreadPoolExecutor(core_count())
        try:
            for video, result in pool.map(look, own):
                mine[video] = result
                progress.update(len(mine), len(own))
        finally:
            pool.shutdown(cancel_futures=True)
            progress.finish()
        found = {video: result for share in ranks.collect(mine) for video, result in share.items()}
        made = cls(spec, [], [], progress)
        for source in sources:
            if isinstance(result := found[source.id], str):
                made.skip(source, result)
            else:
                made.sources.append(source)
                made.surveys.append(result)
        if folder:
            table = {
                source.id: asdict(known) for source, known in zip(made.sources, made.surveys, strict=True)
            }
            ranks.on_first(lambda: write_json(folder / SURVEYS, table))
        return made

    def skip(self, source: Source, cause: str) -> None:
        if source.id not in self.skipped:
            self.skipped[source.id] = cause
            self.progress.note(f"Skipped {source.path}: {cause}")

    @cached_property
    def places(self) -> dict[str, int]:
        return {source.id: place for place, source in enumerate(self.sources)}

    @cached_property
    def _steps(self) -> np.ndarray:
        """[video] decoded frames for each one that is kept."""
        settings, rates = self.spec.settings, np.array([known.fps for known in self.surveys])
        return (
            np.maximum(1, rates / settings.fps) if settings.fps else np.full(len(rates), settings.frame_step)
        )

    @cached_property
    def lengths(self) -> np.ndarray:
        """[video] kept frames."""
        return ((np.array([known.frames for known in self.surveys]) - 1) // self._steps + 1).astype(np.int64)

    @property
    def fps(self) -> float:
        return float(np.median([known.fps for known in self.surveys] / self._steps))

    def frames(self, video: int, frames: np.ndarray) -> Tensor:
        """Kept frames of any shape to [..., height, width, 3] uint8. Each is decoded once."""
        numbers, places = np.unique(
            np.ceil(frames * self._steps[video] - 1e-3).astype(int), return_inverse=True
        )
        decoded = frames_at(self.sources[video].path, self.surveys[video], numbers.tolist())
        pixels = [render.shrunk(frame, self.spec.encoder) for frame in decoded]
        if len({frame.shape for frame in pixels}) > 1:  # a seek has passed a change of size
            pixels = [render.resized(frame, *pixels[0].shape[:2]) for frame in pixels]
        return torch.from_numpy(np.stack(pixels)[places])
