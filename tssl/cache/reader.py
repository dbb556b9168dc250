"""Reading a cache through memory maps, without zarr or PyTorch."""

import difflib
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from tssl.artefact import PathLike, fingerprint, read_json, read_manifest
from tssl.cache import arrays
from tssl.cache.records import COLUMNS, PARTS, Record, catalogue
from tssl.cache.spec import CacheSpec
from tssl.errors import TsslError

_MAX_OPEN_PARTS = 100  # each map holds a file descriptor, and macOS allows a process 256


class FeatureCache:
    """The videos that were complete when the cache was opened, in order of their ids."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = read_manifest(path, "cache")
        self.spec = CacheSpec.from_json(manifest)
        self.trials: list[dict[str, Any]] = manifest["trials"]
        self.views, self.dim = self.spec.settings.views, self.spec.encoder.dim
        self._rows: dict[str, int] = {}
        self._maps: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        self.catalogue = catalogue(self._read_parts())
        self.video_ids: list[str] = list(self.catalogue.videos)
        self.frame_counts = np.array([v.frames for v in self.catalogue.videos.values()], dtype=np.int64)

    @classmethod
    def open(cls, path: "PathLike | FeatureCache") -> "FeatureCache":
        return path if isinstance(path, FeatureCache) else cls(Path(path))

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return FeatureCache, (self.path,)  # another process maps the files for itself

    def __len__(self) -> int:
        return len(self.video_ids)

    def __repr__(self) -> str:
        return f"FeatureCache({str(self.path)!r}, {len(self)} videos, {self.views} views of {self.dim})"

    def _chunks(self, part: str) -> tuple[Path, Path]:
        folder = self.path / PARTS / part
        return arrays.chunk_path(folder / "tokens", 3), arrays.chunk_path(folder / "seconds", 1)

    def _read_parts(self) -> Iterator[Record]:
        for entry in sorted(os.scandir(self.path / PARTS), key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name.startswith("."):
                continue
            table = read_json(Path(entry, "zarr.json"))["attributes"]
            rows = self._rows[entry.name] = sum(table["frames"])
            for chunk, row_bytes in zip(
                self._chunks(entry.name), (2 * self.views * self.dim, 8), strict=True
            ):
                if (chunk.stat().st_size if chunk.exists() else 0) != rows * row_bytes:
                    videos = sorted(set(table["video"]))
                    raise TsslError(
                        f"{chunk} is missing or has the wrong size, which affects {len(videos)} videos "
                        f"({', '.join(videos[:3])}{', ...' * (len(videos) > 3)}); "
                        f"delete {entry.path} and run `tssl extract` again"
                    )
            yield from map(Record, *(table[name] for name in COLUMNS), repeat(entry.name))

    def _part_tokens(self, part: str) -> np.ndarray:
        """[row * view, dim], mapped."""
        with self._lock:
            if part not in self._maps:
                if len(self._maps) >= _MAX_OPEN_PARTS:
                    self._maps.popitem()  # the newest: batches sweep the parts in order
                shape = (self._rows[part] * self.views, self.dim)
                self._maps[part] = arrays.map_array(self._chunks(part)[0], shape, "<f2")
            return self._maps[part]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {video: position for position, video in enumerate(self.video_ids)}

    def positions(self, video_ids: Iterable[str]) -> np.ndarray:
        """Where these videos stand in `video_ids`."""
        try:
            return np.array([self._positions[video] for video in video_ids], dtype=np.int64)
        except KeyError as error:
            close = difflib.get_close_matches(str(error.args[0]), self.video_ids[:5000], n=1, cutoff=0)
            like = f"ids look like {close[0]!r}" if close else "it is empty"
            raise TsslError(f"{self.path} has no video {error.args[0]!r}; {like}") from None

    def _records(self, video_id: str) -> list[Record]:
        self.positions([video_id])
        return [record for record in self.catalogue.videos[video_id].records if record.frames]

    def tokens(self, video_id: str) -> np.ndarray:
        """[frame, view, dim] float16. View 0 is the plain one."""
        return np.concatenate(
            [
                self._part_tokens(r.part).reshape(-1, self.views, self.dim)[r.row : r.row + r.frames]
                for r in self._records(video_id)
            ]
        )

    def timestamps(self, video_id: str) -> np.ndarray:
        """[frame] seconds since the video's first frame."""
        return np.concatenate(
            [
                np.fromfile(self._chunks(r.part)[1], "<f8", count=r.frames, offset=8 * r.row)
                for r in self._records(video_id)
            ]
        )

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[str]]:
        """With all frames numbered in one sequence: where videos and runs start, and each run's place."""
        numbers = {part: number for number, part in enumerate(self._rows)}
        runs = [r for video in self.catalogue.videos.values() for r in video.records if r.frames]
        frames, rows, parts = np.array([(r.frames, r.row, numbers[r.part]) for r in runs]).T
        run_starts = np.cumsum(frames) - frames
        video_starts = np.cumsum(self.frame_counts) - self.frame_counts
        return video_starts, run_starts, rows - run_starts, parts, list(numbers)

    def gather(self, videos: np.ndarray, frames: np.ndarray, views: np.ndarray | int = 0) -> np.ndarray:
        """Tokens at (position in `video_ids`, frame, view), which broadcast together: [..., dim] float16."""
        videos, frames, views = np.broadcast_arrays(videos, frames, views)
        if ((frames < 0) | (frames >= self.frame_counts[videos]) | (views < 0) | (views >= self.views)).any():
            raise IndexError("a frame or view lies outside its video")
        video_starts, run_starts, row_shifts, run_parts, names = self._layout
        numbers = (video_starts[videos] + frames).ravel()
        runs = np.searchsorted(run_starts, numbers, side="right") - 1
        order = np.argsort(run_parts[runs], kind="stable")  # so that each part is visited once
        rows = ((numbers + row_shifts[runs]) * self.views + views.ravel())[order]
        parts = run_parts[runs[order]]
        tokens = np.empty((len(rows), self.dim), np.float16)
        edges = np.flatnonzero(np.diff(parts, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(edges):
            tokens[order[start:stop]] = self._part_tokens(names[parts[start]]).take(rows[start:stop], axis=0)
        return tokens.reshape(*frames.shape, self.dim)

    def augmented_views(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random views other than view 0, unless that is the only one."""
        return rng.integers(min(1, self.views - 1), self.views, count)

    def source(self, video_id: str) -> Path:
        """Where the video was when it was extracted."""
        return Path(self.catalogue.videos[video_id].records[-1].path)

    def digest(self, video_id: str) -> str:
        """A digest of the source video's content."""
        return self.catalogue.videos[video_id].records[0].digest

    def fingerprint(self, video_ids: Iterable[str] | None = None) -> str:
        """Changes when the settings, the set of videos or any of their content does."""
        ids = self.video_ids if video_ids is None else video_ids
        settings = asdict(self.spec.settings) | {"encoder": None, "decoder": None}  # known by their results
        return fingerprint(
            [settings, self.spec.token_space(), [(video, self.digest(video)) for video in ids]]
        )

    def info(self) -> dict[str, Any]:
        """What `tssl info` shows."""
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
            "parts": len(self._rows),
            "bytes": sum(self._rows.values()) * (2 * self.views * self.dim + 8),
            "trials": self.trials,
        }
