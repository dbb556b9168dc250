"""A cache is read through memory maps, without zarr or PyTorch."""

import difflib
import gc
import resource
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import PathLike, fingerprint, read_json, read_manifest
from tssl._core.errors import TsslError
from tssl.cache.parts import Part, read_parts, token_checks
from tssl.cache.records import SETTINGS, Catalogue, catalogue
from tssl.cache.spec import CacheSpec
from tssl.video.clock import Clock, in_step, median_fps

_MAX_OPEN_PARTS = 10_000  # Linux allows a process 65,530 maps


def read_spec(path: Path) -> tuple[CacheSpec, list[dict[str, Any]]]:
    """Return a cache's settings, and the trials by which its precision was chosen."""
    read_manifest(path, "cache")
    if not (path / SETTINGS).exists():
        raise TsslError(f"{path} was stopped before its first video; run `tssl extract` again")
    stored = read_json(path / SETTINGS / "zarr.json")["attributes"]
    return CacheSpec.from_json(stored), stored["trials"]


def _open_parts_allowed(parts: int) -> int:
    """Return how many parts may be mapped at once.

    Each holds two file descriptors, so the usual limit of 1,024 is raised for a large cache.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * min(parts, _MAX_OPEN_PARTS)
    if 0 < soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted if hard < 0 else min(wanted, hard), hard))
    return min(_MAX_OPEN_PARTS, soft // 4) if soft > 0 else _MAX_OPEN_PARTS


class FeatureCache:
    """A reader sees the videos that were complete when it opened the cache, in order of their ids."""

    def __init__(self, path: Path, only: Iterable[str] | None = None) -> None:
        self.path = path
        self.spec, self.trials = read_spec(path)
        self.views, self.dim = self.spec.settings.views, self.spec.encoder.dim
        self._lock = threading.RLock()
        self._clocks: dict[float | None, Clock] = {}
        self._left: set[str] = set()  # videos whose tokens a compaction has freed since
        self.catalogue = self._read()
        for video in () if only is None else self.catalogue.videos.keys() - only:
            del self.catalogue.videos[video]
        self.video_ids: list[str] = list(self.catalogue.videos)
        self.frame_counts = np.array([v.frames for v in self.catalogue.videos.values()], dtype=np.int64)

    @classmethod
    def open(cls, path: PathLike | FeatureCache) -> FeatureCache:
        return path if isinstance(path, FeatureCache) else cls(Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files for itself, and must find the same videos at the same indices."""
        return _reopened, (self.path.absolute(), self.video_ids, self.fingerprint())

    def check_filled(self) -> FeatureCache:
        if not len(self):
            raise TsslError(f"{self.path} holds no videos; run `tssl extract` first")
        return self

    def __len__(self) -> int:
        return len(self.video_ids)

    def __repr__(self) -> str:
        return f"FeatureCache({str(self.path)!r}, {len(self)} videos, {self.views} views of {self.dim})"

    def _read(self) -> Catalogue:
        collecting = gc.isenabled()
        gc.disable()  # the collector would spend half of the time rescanning the new records
        try:
            parts, broken = read_parts(self.path, self.views, self.dim)
            if broken:
                raise broken[0].damage()
            self.parts = {part.name: part for part in parts}
            self._maps: dict[str, tuple[np.ndarray, np.ndarray]] = {}
            self._max_maps = _open_parts_allowed(len(parts))
            return catalogue(record for part in parts for record in part.records)
        finally:
            if collecting:
                gc.enable()

    def _retry_if_moved[T](self, read: Callable[[], T]) -> T:
        """Call `read`, and call it again if a compaction has moved the tokens since the cache was opened."""
        with self._lock:
            while True:
                try:
                    return read()
                except FileNotFoundError:
                    now, videos = self._read().videos, self.catalogue.videos
                for video, stored in videos.items():
                    if video in now and now[video].source.digest == stored.source.digest:
                        videos[video] = now[video]
                    elif any(record.part not in self.parts for record in stored.records):
                        self._left.add(video)
                self.__dict__.pop("_layout", None)

    def _check_there(self, videos: Iterable[str]) -> None:
        for video in self._left.intersection(videos if self._left else ()):
            raise TsslError(f"{video} has left {self.path} meanwhile; run the command again")

    def _mapped(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return a part's [row * view, dim] tokens and their checksums, as memory maps."""
        if part.name not in self._maps:
            if len(self._maps) >= self._max_maps:
                self._maps.popitem()  # drop the newest, because batches sweep the parts in order
            self._maps[part.name] = part.mapped("tokens"), part.mapped("checks")
        return self._maps[part.name]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {video: position for position, video in enumerate(self.video_ids)}

    def positions(self, video_ids: Iterable[str]) -> np.ndarray:
        """Return the position of each of these videos in `self.video_ids`."""
        try:
            return np.array([self._positions[video] for video in video_ids], dtype=np.int64)
        except KeyError as error:
            close = difflib.get_close_matches(str(error.args[0]), self.video_ids[:5000], n=1, cutoff=0)
            like = f"ids look like {close[0]!r}" if close else "it is empty"
            raise TsslError(f"{self.path} has no video {error.args[0]!r}; {like}") from None

    def _joined(self, video_id: str, array: str, column: str) -> np.ndarray:
        """Read a video's rows of an array, and check each run against its checksum in `column`."""

        def read() -> np.ndarray:
            self._check_there([video_id])
            runs, frames = [], 0
            for record in self.catalogue.videos[video_id].records:
                rows = self.parts[record.part].read(array, record.row, record.frames)
                if zlib.crc32(rows.data) != getattr(record, column):
                    raise self.parts[record.part].damage()
                runs.append(rows[frames - record.first :])
                frames = record.first + record.frames
            return np.concatenate(runs)

        self.positions([video_id])
        return self._retry_if_moved(read)

    def tokens(self, video_id: str) -> np.ndarray:
        """Return a video's tokens as [frame, view, dim] float16. View 0 is not augmented."""
        return self._joined(video_id, "tokens", "crc32")

    def timestamps(self, video_id: str) -> np.ndarray:
        """Return the time of each frame, in seconds since the video's first frame."""
        return self._joined(video_id, "seconds", "seconds_crc32")

    @cached_property
    def _last_seconds(self) -> np.ndarray:
        return np.array([video.records[-1].last for video in self.catalogue.videos.values()])

    @cached_property
    def durations(self) -> np.ndarray:
        """Return each video's length in seconds, up to the end of its last frame."""
        return self._last_seconds * self.frame_counts / np.maximum(1, self.frame_counts - 1)

    def median_fps(self, video_ids: Iterable[str]) -> float:
        """Return the median, over these videos, of the frames that were kept per second."""
        videos = self.positions(video_ids)
        return median_fps(self.frame_counts[videos], self._last_seconds[videos])

    def clock(self, fps: float | None) -> Clock:
        if fps not in self._clocks:
            uneven = (
                (index, self.timestamps(video))
                for index, (video, revision) in enumerate(self.catalogue.videos.items())
                if not all(in_step(r.shortest, r.longest, fps) for r in revision.records if r.longest)
            )
            self._clocks[fps] = Clock(self.frame_counts, uneven, fps)
        return self._clocks[fps]

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[Part]]:
        """Number the frames of all videos in one sequence, and return what is needed to locate one.

        These are each video's first number, each run's first number, the shift from a run's numbers to its
        rows, each run's part as an index, and the parts.
        """
        numbers = {name: number for number, name in enumerate(self.parts)}
        runs = [
            (position, record.first, record.row, numbers.get(record.part, -1))
            for position, video in enumerate(self.catalogue.videos.values())
            for record in video.records
        ]
        videos, firsts, rows, parts = np.array(runs).T
        video_starts = np.cumsum(self.frame_counts) - self.frame_counts
        run_starts = video_starts[videos] + firsts
        return video_starts, run_starts, rows - run_starts, parts, list(self.parts.values())

    def _gather(self, videos: np.ndarray, frames: np.ndarray, views: np.ndarray) -> np.ndarray:
        self._check_there(self.video_ids[video] for video in videos)
        video_starts, run_starts, row_shifts, run_parts, parts = self._layout
        numbers = video_starts[videos] + frames
        runs = np.searchsorted(run_starts, numbers, side="right") - 1
        order = np.argsort(run_parts[runs], kind="stable")  # so that each part is visited once
        rows, owners = ((numbers + row_shifts[runs]) * self.views + views)[order], run_parts[runs[order]]
        tokens, checks = np.empty((len(rows), self.dim), "<f2"), np.empty(len(rows), "<u4")
        for start, stop in pairwise(np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()):
            for mapped, target in zip(self._mapped(parts[owners[start]]), (tokens, checks), strict=True):
                target[order[start:stop]] = mapped.take(rows[start:stop], axis=0)
        for index in np.flatnonzero(token_checks(tokens) != checks):
            raise parts[run_parts[runs[index]]].damage()
        return tokens

    def gather(self, videos: np.ndarray, frames: np.ndarray, views: np.ndarray | int = 0) -> np.ndarray:
        """Return [..., dim] float16 tokens. Positions in `video_ids`, frames and views broadcast together."""
        videos, frames, views = np.broadcast_arrays(videos, frames, views)
        if ((frames < 0) | (frames >= self.frame_counts[videos]) | (views < 0) | (views >= self.views)).any():
            raise IndexError("a frame or view lies outside its video")
        flat = [np.ravel(numbers) for numbers in (videos, frames, views)]
        return self._retry_if_moved(lambda: self._gather(*flat)).reshape(*frames.shape, self.dim)

    def augmented_views(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw random views other than view 0, unless that is the only one."""
        return rng.integers(min(1, self.views - 1), self.views, count)

    def source(self, video_id: str) -> Path:
        """Return the path at which the video was last seen."""
        return Path(self.catalogue.videos[video_id].source.path)

    def digest(self, video_id: str) -> str:
        """Return the digest of the source video's content."""
        return self.catalogue.videos[video_id].source.digest

    def among(self, video_ids: Iterable[str], digests: Iterable[str]) -> np.ndarray:
        """Return a mask that is True for each video whose content has one of the digests."""
        digests = set(digests)
        return np.array([self.digest(video) in digests for video in video_ids], bool)

    def fingerprint(self, video_ids: Iterable[str] | None = None) -> str:
        """Return a digest that changes with the settings, the set of videos, or any video's content."""
        ids = self.video_ids if video_ids is None else video_ids
        settings = asdict(self.spec.settings) | {"encoder": None, "decoder": None}  # known by their results
        digests = [(video, self.digest(video)) for video in ids]
        return fingerprint([settings, self.spec.token_space(), digests])

    def info(self) -> dict[str, Any]:
        """Return the facts that `tssl info` shows."""
        counts, settings = self.frame_counts, self.spec.settings
        lengths = np.percentile(counts, [0, 50, 100]).tolist() if len(self) else [0, 0, 0]
        return {
            "path": str(self.path),
            "videos": len(self),
            "frames": int(counts.sum()),
            "frames_per_video": dict(zip(("min", "median", "max"), map(round, lengths), strict=True)),
            "unfinished_videos": len(self.catalogue.unfinished),
            **vars(settings),
            "augmentation": vars(settings.augmentation),
            "dim": self.dim,
            "pooling": self.spec.encoder.pooling,
            "weights": self.spec.encoder.weights,
            "imported": self.spec.imported,
            "parts": len(self.parts),
            "bytes": sum(part.size for part in self.parts.values()),
            "trials": self.trials,
        }


def _reopened(path: Path, video_ids: list[str], expected: str) -> FeatureCache:
    if (cache := FeatureCache(path, video_ids)).fingerprint() != expected:
        raise TsslError(f"videos of {path} have changed or left since it was pickled; open it again")
    return cache
