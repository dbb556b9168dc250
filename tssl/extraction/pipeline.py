"""Decoder threads feed the engine's workers, and the tokens come out in order.

    decoders --chunks of frames--> workers (views, encoder) --futures, in a bounded queue--> the caller

The queue's bound is what keeps memory flat, however long a video is.
"""

import queue
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tssl._core.errors import VideoError
from tssl._core.hardware import core_count
from tssl.cache.spec import CacheSpec
from tssl.engines.base import Engine, whole_groups
from tssl.extraction.embedder import embed_frames
from tssl.extraction.frames import frames_of
from tssl.extraction.jobs import Job
from tssl.video.reader import as_video_error

_MAX_CODEC_THREADS = 8


@dataclass(frozen=True)
class Opened:
    """This precedes a video's chunks. It is taken before decoding, so that a later change is noticed."""

    stamp: str
    digest: str


@dataclass(frozen=True)
class Chunk:
    tokens: np.ndarray  # [frame, view, dim]
    seconds: np.ndarray  # [frame]
    ends: bool


type Event = Opened | Chunk | VideoError
type _Queued = tuple[Job, Future[Chunk] | Opened | Exception] | None  # None: a decoder has finished


class _Stopped(Exception):
    pass


def stream_tokens(spec: CacheSpec, engine: Engine, jobs: Sequence[Job]) -> Generator[tuple[Job, Event]]:
    """Decode each video once. Videos interleave; each ends with its last chunk or with one error."""
    cores = core_count()
    # A CPU engine needs most cores itself; a GPU needs them all to decode for it.
    decoders = min(len(jobs), max(2, cores // 4) if engine.device.type == "cpu" else cores)
    spare = cores // 4 if engine.device.type == "cpu" else cores
    codec_threads = min(_MAX_CODEC_THREADS, max(1, spare // max(1, decoders)))
    chunk_frames = whole_groups(max(1, engine.batch_crops // spec.settings.views), spec.encoder.frames)
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    events: queue.Queue[_Queued] = queue.Queue(3 * engine.workers)
    stop = threading.Event()

    def emit(event: _Queued) -> None:
        while not stop.is_set():
            with suppress(queue.Full):
                return events.put(event, timeout=0.1)
        raise _Stopped

    def embed(job: Job, first: int, pixels: list[np.ndarray], seconds: list[float], ends: bool) -> Chunk:
        tokens = embed_frames(spec, engine, job, first, pixels)
        return Chunk(tokens, np.array(seconds), ends)

    def decode(job: Job, pool: ThreadPoolExecutor) -> None:
        source, first = job.source, job.first
        frames = frames_of(spec, source.path, skip=first, threads=codec_threads, span=job.span)
        with closing(frames):
            with as_video_error(source.path):
                stamp = source.stamp()
                chunk = list(islice(frames, 1))
                emit((job, Opened(stamp, source.digest() if job.span == Job.span else "")))
            while chunk:
                # Hold one frame more than a chunk, to know whether this chunk is the last.
                chunk += islice(frames, chunk_frames)
                now, chunk = chunk[:chunk_frames], chunk[chunk_frames:]
                pixels, seconds = [f.pixels for f in now], [f.seconds for f in now]
                emit((job, pool.submit(embed, job, first, pixels, seconds, not chunk)))
                first += len(now)
        if first == job.first:
            raise VideoError(source.path, "it changed while it was being read; run the command again")

    def decode_all(pool: ThreadPoolExecutor) -> None:
        with suppress(_Stopped):
            with suppress(queue.Empty):
                while job := waiting.get_nowait():
                    try:
                        decode(job, pool)
                    except Exception as error:  # raised again by the caller's thread, unless a VideoError
                        emit((job, error))
            emit(None)

    with engine.pool() as pool:
        threads = [threading.Thread(target=decode_all, args=(pool,), daemon=True) for _ in range(decoders)]
        for thread in threads:
            thread.start()
        failed: set[str] = set()
        try:
            for _ in threads:
                for job, item in iter(events.get, None):
                    event = item.result() if isinstance(item, Future) else item
                    if isinstance(event, Chunk) and not np.isfinite(event.tokens).all():
                        event = VideoError(job.source.path, "its tokens are not finite; use precision fp32")
                    if isinstance(event, Exception) and not isinstance(event, VideoError):
                        raise event
                    if job.source.id not in failed:
                        yield job, event
                    if isinstance(event, VideoError):
                        failed.add(job.source.id)
        finally:
            stop.set()
            for thread in threads:
                thread.join(timeout=5)
