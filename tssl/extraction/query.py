"""A query's video is embedded as the cache's videos were, but nothing is stored."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from tssl._core.errors import VideoError
from tssl._core.hardware import pick_device
from tssl._core.progress import Phase, Progress
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import TOKENS, Track, Tracks
from tssl.engines.base import Engine
from tssl.engines.choice import MIN_CROPS_TO_CONVERT
from tssl.extraction.embedder import stored_engine
from tssl.extraction.jobs import Job, Start, estimate
from tssl.extraction.pipeline import Chunk, stream_rows
from tssl.video.sources import Source


class QueryEmbedder:
    """This loads an engine at the first video, and a faster one once the work so far would have repaid it."""

    def __init__(self, spec: CacheSpec, folder: Path, device: str, progress: Progress) -> None:
        self.spec = replace(spec, settings=replace(spec.settings, views=1, decoder="pyav", perturbation=None))
        self.folder, self.device, self.progress = folder, pick_device(device), progress
        self._engine: Engine | None = None
        self._crops = 0

    def tracks(self, path: Path, span: tuple[float, float] = Job.span) -> Tracks:
        """Return every stream of the video between these seconds. The tokens have view 0 alone."""
        job = Job(Source(path.name, path), dict.fromkeys(self.spec.streams, Start()), span=span)
        frames = estimate([job.source], self.spec.settings, span).frames[path.name]
        before, self._crops = self._crops, self._crops + frames
        if self._engine is None or before < MIN_CROPS_TO_CONVERT <= self._crops:
            self._engine = stored_engine(
                self.spec, self.folder, self._crops, self.device, self.progress, repeatable=False
            )
        chunks: dict[str, list[Chunk]] = {name: [] for name in job.starts}
        events = stream_rows(self.spec, self._engine, [job])
        with Phase(self.progress, "Embedding the query", "frames", frames) as phase, closing(events):
            for _, event in events:
                if isinstance(event, VideoError):
                    raise event
                if isinstance(event, Chunk):
                    for name in event.rows:
                        chunks[name].append(event)
                    phase.advance(len(event.rows.get(TOKENS, ())))
        return {
            name: Track(
                np.concatenate([c.rows[name] for c in found]), np.concatenate([c.seconds for c in found])
            )
            for name, found in chunks.items()
        }
