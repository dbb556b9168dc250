"""These functions write what an extraction finds into its cache."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tssl._core.errors import VideoError
from tssl._core.progress import Phase, Progress
from tssl.cache.reader import FeatureCache
from tssl.cache.records import Record
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import TOKENS
from tssl.cache.writer import CacheWriter, update_spec
from tssl.extraction.jobs import Job

if TYPE_CHECKING:
    from tssl.engines.base import Engine


@dataclass
class Extraction:
    """This reports what one call of `extract` did."""

    cache: FeatureCache
    extracted: list[str] = field(default_factory=list)
    unchanged: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # video id to cause
    damaged: dict[str, str] = field(default_factory=dict)  # video id to what was lost of it
    crops: int = 0  # that the encoder ran on
    seconds: float = 0.0  # decoding, inference and writing
    startup_seconds: float = 0.0  # everything before: finding videos, loading, converting, calibrating

    @property
    def faults(self) -> dict[str, str]:
        """Return the videos that were skipped in whole or in part, with the causes."""
        return self.damaged | self.skipped


def record_changes(cache: FeatureCache, spec: CacheSpec, moved: dict[str, list[Record]]) -> FeatureCache:
    """Record a new stream and the new paths of models and videos, and return the updated cache."""
    old = cache.spec
    if changed := (spec.encoder, spec.text, spec.streams) != (old.encoder, old.text, old.streams):
        update_spec(cache.path, spec)
    if any(moved.values()):
        with CacheWriter(cache.path, spec) as writer:
            for stream, records in moved.items():
                for record in records:
                    writer.put(record, stream=stream)
    return FeatureCache.open(cache.path) if any(moved.values()) or changed else cache


def fill(
    result: Extraction,
    spec: CacheSpec,
    engine: Engine,
    jobs: list[Job],
    frames: dict[str, int],
    progress: Progress,
    encoded: str = TOKENS,
) -> None:
    """Do the jobs. `frames` estimates how many frames each video keeps. The engine fills stream `encoded`."""
    from tssl.extraction.pipeline import Findings, Opened, stream_rows

    started, losses = time.perf_counter(), dict[str, str]()
    left = {job.source.id: max(1, frames[job.source.id] - min(job.first_frame, 2**62)) for job in jobs}
    writer, events = CacheWriter(result.cache.path, spec), stream_rows(spec, engine, jobs, encoded)
    label = "Extracting" if encoded == TOKENS else f"Extracting {encoded} vectors"
    with writer, Phase(progress, label, "frames", int(sum(left.values()))) as phase, closing(events):
        for job, event in events:
            video, made, ends = job.source.id, 0, True
            if isinstance(event, Opened):
                for name, start in job.starts.items():
                    writer.begin(video, *start, str(job.source.path), event.stamp, event.digest, name)
                continue
            if isinstance(event, Findings):  # this comes before the chunk that ends the video
                losses[video] = event.loss
                if event.remark and encoded == TOKENS:
                    progress.note(f"{job.source.path}: {event.remark}.")
                continue
            if isinstance(event, VideoError):
                writer.abandon(video)
                result.skipped[video] = event.cause
                kept = " (its earlier tokens are kept)" if video in result.cache.catalogue.videos else ""
                progress.note(f"Skipped {event}{kept}")
            else:
                for name in filter(job.starts.__contains__, event.rows):
                    new = slice(max(0, job.starts[name].first - event.first), None)
                    loss = losses.pop(video, "") if name == TOKENS and event.ends else ""
                    writer.add(video, event.rows[name][new], event.seconds[new], event.ends, name, loss)
                ends = event.ends and (encoded in event.rows or job.first_frame == math.inf)
                made = len(event.seconds) if encoded in event.rows else int(ends)
                result.crops += event.crops
                result.extracted += [video] * ends
            left[video] -= made
            phase.total -= int(left[video]) * ends  # what the estimate was off by
            phase.advance(made)
    result.seconds += time.perf_counter() - started
    result.cache = FeatureCache.open(result.cache.path)
