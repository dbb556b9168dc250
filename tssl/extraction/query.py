"""A query's video is embedded as the cache's videos were, but its tokens are not stored."""

from contextlib import closing
from pathlib import Path

import numpy as np

from tssl._core.errors import VideoError
from tssl._core.hardware import pick_device
from tssl._core.progress import Phase, Progress
from tssl.cache.spec import CacheSpec
from tssl.engines.base import Engine
from tssl.engines.choice import MIN_CROPS_TO_CONVERT
from tssl.extraction.embedder import stored_engine
from tssl.extraction.jobs import Job
from tssl.extraction.pipeline import Chunk, stream_tokens
from tssl.video.reader import estimate_frames
from tssl.video.sources import Source


class QueryEmbedder:
    """This loads an engine at the first video, and a faster one once the work so far would have repaid it."""

    def __init__(self, spec: CacheSpec, folder: Path, device: str, progress: Progress) -> None:
        self.spec, self.folder, self.device, self.progress = spec, folder, pick_device(device), progress
        self._engine: Engine | None = None
        self._crops = 0

    def tokens(self, path: Path, span: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the [frame, dim] tokens of view 0 between these seconds, and their times."""
        settings = self.spec.settings
        frames = estimate_frames(path, settings.frame_step, settings.fps, span)
        before, self._crops = self._crops, self._crops + frames
        if self._engine is None or before < MIN_CROPS_TO_CONVERT <= self._crops:
            self._engine = stored_engine(
                self.spec, self.folder, self._crops, self.device, self.progress, repeatable=False
            )
        chunks, events = [], stream_tokens(self.spec, self._engine, [Job(Source(path.name, path), span=span)])
        with Phase(self.progress, "Embedding the query", "frames", frames) as phase, closing(events):
            for _, event in events:
                if isinstance(event, VideoError):
                    raise event
                if isinstance(event, Chunk):
                    chunks.append(event)
                    phase.advance(len(event.tokens))
        return np.concatenate([c.tokens[:, 0] for c in chunks]), np.concatenate([c.seconds for c in chunks])
