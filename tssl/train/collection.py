"""A collection holds the videos of a run that trains on pixels: their lengths, splits and frames."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tssl._core import ranks
from tssl._core.artefact import SaveTimer, read_json, write_json
from tssl._core.errors import TsslError, VideoError
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl._core.progress import Phase, Progress
from tssl.cache.spec import CacheSpec
from tssl.datasets.folds import hold_out
from tssl.datasets.table import Row
from tssl.encoders.files import METADATA
from tssl.extraction.frames import shrunk
from tssl.video import render
from tssl.video.clock import Clock, median_fps, sampling_ticks
from tssl.video.isolation import isolated, isolated_call
from tssl.video.metadata import VideoMetadata, read_metadata
from tssl.video.reader import frames_at
from tssl.video.sources import Source, as_video_error


def _scan(
    sources: Sequence[Source], folder: Path | None, progress: Progress
) -> dict[str, VideoMetadata | str]:
    """Return each video's metadata, or why it does not decode. `folder` remembers them for a rerun."""
    stored = read_json(folder / METADATA) if folder and (folder / METADATA).exists() else {}
    found: dict[str, VideoMetadata | str] = {}

    def read(source: Source) -> VideoMetadata | str:
        try:
            with as_video_error(source.path):
                if "seconds" in (known := stored.get(source.id, {})) and known["stamp"] == source.stamp():
                    return VideoMetadata(**known)
                return isolated_call(read_metadata, source.path)
        except VideoError as error:
            return error.cause

    def remember() -> None:
        if folder and not ranks.rank():
            readable = {video: vars(known) for video, known in found.items() if not isinstance(known, str)}
            write_json(folder / METADATA, stored | readable, indent=None)

    own, timer = sources[ranks.rank() :: ranks.count()], SaveTimer()
    with (
        ThreadPoolExecutor(cores := worker_count(DECODER_BYTES)) as pool,
        Phase(progress, "Checking", "files", len(own)) as phase,
    ):
        for source, result in zip(own, pool.map(read, own, buffersize=4 * cores), strict=True):
            found[source.id] = result
            phase.advance()
            timer.save_if_due(remember)
    found = {video: result for share in ranks.collect(found) for video, result in share.items()}
    remember()
    return found


class Collection:
    """Frames are numbered and shrunk as in a cache of `spec`. An image is a video of one frame."""

    def __init__(
        self,
        sources: Sequence[Source],
        spec: CacheSpec,
        folder: Path | None,
        progress: Progress,
        fps: float | None = None,
    ) -> None:
        """Leave out the videos that do not decode. Pass a trained model's `fps`, or None for the median."""
        self.spec, self.progress, found = spec, progress, _scan(sources, folder, progress)
        self.skipped: dict[str, str] = {}  # video id to cause, of those that are left out in whole or in part
        for source in sources:
            if isinstance(cause := found[source.id], str):
                self.skip(source, cause)
        self.sources = [source for source in sources if source.id not in self.skipped]
        self.metadata = [known for source in sources if not isinstance(known := found[source.id], str)]
        for source, known in zip(self.sources, self.metadata, strict=True):
            if known.loss:
                self.skipped[source.id] = known.loss
                progress.note(f"Damaged {source.path}: {known.loss}")
        self.indices = {source.id: index for index, source in enumerate(self.sources)}
        self.splits = {"train": np.arange(len(self.sources))}
        videos = range(len(self.sources))
        counts, last = np.array([(len(t), t[-1]) for t, _ in map(self._kept, videos)]).reshape(-1, 2).T
        self.fps = fps or median_fps(counts, last)
        self.clock = Clock(counts.astype(int), ((video, self._kept(video)[0]) for video in videos), self.fps)

    def _kept(self, video: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the times of the frames that a cache would keep, and a time just before each of them."""
        times, settings = self.metadata[video].times(), self.spec.settings
        ticks = sampling_ticks(np.arange(len(times)), times, settings.frame_step, settings.fps)
        kept = np.flatnonzero(np.diff(ticks, prepend=-1))
        return times[kept], (times[kept] + times[np.maximum(0, kept - 1)]) / 2

    def skip(self, source: Source, cause: str) -> None:
        if self.skipped.get(source.id) != cause:
            self.skipped[source.id] = cause
            self.progress.note(f"Skipped {source.path}: {cause}")

    def split(self, rows: Sequence[Row], share: float, unit: str = "videos") -> Collection:
        """Divide these rows into `splits`. Without a table, the copies of a video stay together."""
        digests = {video: self.metadata[index].digest for video, index in self.indices.items()}
        rows = [replace(row, group=row.group or digests[row.video]) for row in rows if row.video in digests]
        if len(rows) < 2:
            raise TsslError(
                f"training on pixels needs 2 {unit} that decode, and there are {len(rows)}; add more"
            )
        splits = hold_out(rows, max(share, 1 / (len(rows) // 2)) if share and len(rows) >= 6 else share)
        if min(map(len, splits.values())) < 2:  # one video has no negatives
            splits = hold_out(rows, 0)
        self.splits = {split: np.array([self.indices[v] for v in ids]) for split, ids in splits.items()}
        return self

    @property
    def train_lengths(self) -> np.ndarray:
        return self.clock.lengths[self.splits["train"]]

    def trained_on(self) -> list[str]:
        """Return digests of the train videos, and of those that the starting encoder learned from."""
        return sorted(
            {*self.spec.trained_on, *(self.metadata[video].digest for video in self.splits["train"])}
        )

    def frames(self, video: int, ticks: np.ndarray) -> Tensor:
        """Turn ticks of any shape into [..., height, width, 3] uint8. Each frame is decoded once."""
        wanted, indices = np.unique(ticks, return_inverse=True)
        times = self._kept(video)[1][self.clock.frames(np.array([video]), wanted[None])[0]]
        decoded = isolated(frames_at, self.sources[video].path, times.tolist())
        pixels = [shrunk(frame, self.spec.encoder) for frame in decoded]
        if len({frame.shape for frame in pixels}) > 1:  # a seek has passed a change of size
            pixels = [render.resized(frame, *pixels[0].shape[:2]) for frame in pixels]
        return torch.from_numpy(np.stack(pixels)[indices])
