"""A query's video is embedded as the cache's videos were, but nothing is stored."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tssl._core.errors import VideoError
from tssl._core.progress import Phase, Progress
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import TEXT, TOKENS, Track, Tracks
from tssl.extraction.jobs import Job, Start, estimate
from tssl.extraction.quantised import int8_engine
from tssl.video.sources import Source

if TYPE_CHECKING:
    from tssl.engines.base import Engine


class QueryEmbedder:
    """This loads an engine at the first video, and a faster one once the work so far would have repaid it."""

    def __init__(self, spec: CacheSpec, folder: Path, device: str, progress: Progress) -> None:
        self.spec = replace(spec, settings=replace(spec.settings, views=1, decoder="pyav", perturbation=None))
        self.folder, self.device, self.progress = folder, device, progress
        self._engines: dict[str, Engine] = {}  # by the stream that each gives
        self._crops: Counter[str] = Counter()
        if self.spec.has_int8_model:
            self._engines[TOKENS] = int8_engine(folder)

    def _encoded(self, encoded: str, path: Path, span: tuple[float, float]) -> dict[str, Track]:
        """Return the streams of one pass: that of the tokens, or that of text."""
        from tssl._core.hardware import pick_device
        from tssl.engines.base import whole_groups
        from tssl.engines.choice import MIN_CROPS_TO_CONVERT
        from tssl.extraction.embedder import stored_engine
        from tssl.extraction.pipeline import Chunk, Findings, stream_rows

        own, device = encoded == TOKENS, pick_device(self.device)
        spec, folder = (self.spec, self.folder) if own else (self.spec.for_text, self.folder / TEXT)
        names = spec.settings.stream_names if own else [TEXT]
        job = Job(Source(path.name, path), dict.fromkeys(names, Start()), span=span)
        frames, before = estimate([job.source], spec.settings, span).frames[path.name], self._crops[encoded]
        self._crops[encoded] = crops = before + frames
        repaid = before < MIN_CROPS_TO_CONVERT <= crops and not spec.has_int8_model
        if encoded not in self._engines or repaid:
            self._engines[encoded] = stored_engine(
                spec, folder, crops, device, self.progress, repeatable=False
            )
        chunks: dict[str, list[Chunk]] = {name: [] for name in names}
        engine = self._engines[encoded]
        share = whole_groups(-(-frames // engine.workers), engine.group_crops)  # so that no worker is idle
        events = stream_rows(self.spec, engine, [job], encoded, share)
        with Phase(self.progress, "Embedding the query", "frames", frames) as phase, closing(events):
            for _, event in events:
                if isinstance(event, VideoError):
                    raise event
                if isinstance(event, Findings) and event.loss and own:
                    self.progress.note(f"Damaged {path}: {event.loss}")
                if isinstance(event, Chunk):
                    for name in event.rows:
                        chunks[name].append(event)
                    phase.advance(len(event.rows.get(encoded, ())))
        return {
            name: Track(
                np.concatenate([c.rows[name] for c in found]), np.concatenate([c.seconds for c in found])
            )
            for name, found in chunks.items()
        }

    def tracks(self, path: Path, span: tuple[float, float] = Job.span) -> Tracks:
        """Return every stream of the video between these seconds. The tokens have view 0 alone."""
        tracks = self._encoded(TOKENS, path, span)
        return tracks | self._encoded(TEXT, path, span) if self.spec.text else tracks
