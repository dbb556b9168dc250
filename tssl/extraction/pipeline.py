"""Decoder threads feed the engine's workers, and the rows of every stream come out in order.

    decoders --chunks of frames--> workers (views, encoder) --futures, in a bounded queue--> the caller

The queue's bound is what keeps memory flat, however long a video is.
"""

import math
import queue
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tssl._core.errors import VideoError
from tssl._core.limits import DECODER_BYTES, core_count, worker_count
from tssl.cache.spec import CacheSpec
from tssl.cache.streams import FLOW, TOKENS
from tssl.engines.base import Engine, whole_groups
from tssl.extraction.embedder import embed_frames
from tssl.extraction.frames import Findings, FlowRows, KeptFrame, frames_of
from tssl.extraction.jobs import Job
from tssl.video.sources import as_video_error

_MAX_CODEC_THREADS = 8


@dataclass(frozen=True)
class Opened:
    """This precedes a video's chunks. It is taken before decoding, so that a later change is noticed."""

    stamp: str
    digest: str


@dataclass(frozen=True)
class Chunk:
    """These are consecutive rows of the streams that share their times. A video's tokens end last."""

    rows: dict[str, np.ndarray]
    seconds: np.ndarray
    first: int  # the number of the first row
    ends: bool
    crops: int = 0  # that the encoder ran on
    unchanged: list[int] = field(default_factory=list)  # the rows whose tokens repeat those before


type Event = Opened | Chunk | Findings | VideoError
type _Queued = tuple[Job, Future[Chunk] | Event | Exception] | None  # None: a decoder has finished


class _Stopped(Exception):
    pass


def _fill_unchanged(chunk: Chunk, tokens: np.ndarray, video: str, latest: dict[str, np.ndarray]) -> None:
    before = latest.pop(video, None)
    for index in chunk.unchanged:
        tokens[index] = tokens[index - 1] if index else before
    if not chunk.ends:
        latest[video] = tokens[-1]


def stream_rows(
    spec: CacheSpec, engine: Engine, jobs: Sequence[Job], encoded: str = TOKENS, most_frames: int = 2**31
) -> Generator[tuple[Job, Event]]:
    """Decode each video once. Videos interleave; each ends with its last chunk or with one error.

    The engine gives the stream `encoded`: the tokens and what moves with them, or the text stream. A
    worker gets `most_frames` at a time, or fewer if those would overfill the engine's batch.
    """
    spec = spec if encoded == TOKENS else spec.for_text
    cores = core_count()
    # A CPU engine needs most cores itself, unless few frames are encoded; a GPU needs them all to decode.
    spare = cores // 4 if engine.device.type == "cpu" and not spec.settings.flow else cores
    decoders = min(len(jobs), worker_count(DECODER_BYTES, max(2, spare)))
    codec_threads = min(_MAX_CODEC_THREADS, max(1, spare // max(1, decoders)))
    most_frames = min(most_frames, engine.batch_crops // spec.settings.views)
    chunk_frames = whole_groups(max(1, most_frames), spec.encoder.frames)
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

    def embed(job: Job, first: int, frames: list[KeptFrame], ends: bool) -> Chunk:
        rows, crops = embed_frames(spec, engine, job, first, frames, encoded)
        unchanged = [index for index, frame in enumerate(frames) if frame.pixels is None]
        return Chunk(rows, np.array([frame.seconds for frame in frames]), first, ends, crops, unchanged)

    def decode(job: Job, pool: ThreadPoolExecutor) -> None:
        source, first, flow_rows, frames = job.source, job.first_frame, 0, list[KeptFrame]()
        decoded = frames_of(spec, source.path, skip=first, threads=codec_threads, span=job.span)
        with closing(decoded):
            with as_video_error(source.path):
                stamp = source.stamp()
                opening = [item] if (item := next(decoded, None)) else []
                emit((job, Opened(stamp, source.digest() if job.span == Job.span else "")))
            for item in chain(opening, decoded):
                if isinstance(item, Findings):
                    emit((job, item))
                    continue
                if isinstance(item, FlowRows):
                    emit((job, Chunk({FLOW: item.rows}, item.seconds, flow_rows, item.ends)))
                    flow_rows += len(item.rows)
                    continue
                if len(frames) == chunk_frames:  # only now is it known that this chunk is not the last
                    emit((job, pool.submit(embed, job, int(first), frames, False)))
                    first, frames = first + chunk_frames, []
                frames.append(item)
        if frames:
            emit((job, pool.submit(embed, job, int(first), frames, True)))
        elif first < math.inf:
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
        latest: dict[str, np.ndarray] = {}  # the last tokens of each unfinished video
        try:
            for _ in threads:
                for job, item in iter(events.get, None):
                    event = item.result() if isinstance(item, Future) else item
                    if isinstance(event, Chunk) and encoded in event.rows:
                        _fill_unchanged(event, event.rows[encoded], job.source.id, latest)
                        if not all(np.isfinite(rows).all() for rows in event.rows.values()):
                            event = VideoError(
                                job.source.path,
                                "the encoder gives it tokens beyond float16; use another encoder",
                            )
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
