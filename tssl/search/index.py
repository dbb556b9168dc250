"""`tssl index` and `tssl retrieve`. An index holds all that a query needs, except the encoder's weights."""

import difflib
import os
import shutil
import uuid
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import faiss
import numpy as np
import safetensors.numpy

from tssl.artefact import PathLike, existing_manifest, fingerprint, new_folder, read_manifest, write_manifest
from tssl.cache import arrays
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import CacheSpec
from tssl.errors import TsslError, check_range
from tssl.models.features import cache_blocks, load_head, token_blocks
from tssl.models.fusion import Fusion, feature_mixes
from tssl.progress import SILENT, Progress
from tssl.search.exact import ExactSearch

if TYPE_CHECKING:
    from tssl.cache.query import QueryEmbedder
    from tssl.models.head import Head

_VECTORS, _STATISTICS, _HEAD = "vectors.faiss", "statistics.safetensors", "head"


@dataclass(frozen=True)
class Hit:
    video: str
    score: float  # the cosine, from -1 to 1


class VideoIndex:
    def __init__(self, path: Path, head: "Head | None", device: str, progress: Progress) -> None:
        self.path, self._head, self._device, self._progress = path, head, device, progress
        self._manifest = read_manifest(path, "index")
        self._data = path / Path(self._manifest["data"]).name
        self.video_ids: list[str] = self._manifest["videos"]
        try:
            # Mapped, so that one query does not first copy the whole index.
            self._search = ExactSearch(faiss.read_index(str(self._data / _VECTORS), faiss.IO_FLAG_MMAP_IFC))
            statistics = safetensors.numpy.load_file(self._data / _STATISTICS)
        except (RuntimeError, OSError, safetensors.SafetensorError):
            raise TsslError(f"{self._data} is missing or damaged; run `tssl index` again") from None
        self._fusion = Fusion(self._manifest["weights"], statistics)

    @classmethod
    def open(
        cls,
        path: "PathLike | VideoIndex",
        *,
        head: "Head | None" = None,
        device: str = "auto",
        progress: Progress = SILENT,
    ) -> "VideoIndex":
        """`head` is needed only for file queries with a head of your own model."""
        return path if isinstance(path, VideoIndex) else cls(Path(path), head, device, progress)

    def __len__(self) -> int:
        return len(self.video_ids)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {video: row for row, video in enumerate(self.video_ids)}

    def vector(self, video_id: str) -> np.ndarray:
        """The stored feature of an indexed video."""
        if video_id not in self._rows:
            close = difflib.get_close_matches(video_id, self.video_ids[:5000], n=1, cutoff=0)[0]
            raise TsslError(f"{video_id} is neither a file nor an id in {self.path}; ids look like {close!r}")
        return self._search.index.reconstruct(self._rows[video_id])

    @cached_property
    def _embedder(self) -> "QueryEmbedder":
        from tssl.cache.query import QueryEmbedder

        spec = CacheSpec.from_json(self._manifest)
        spec = replace(spec, settings=replace(spec.settings, views=1, decoder="pyav"))
        return QueryEmbedder(spec, self._data, self._device, self._progress)

    def embed(self, video: PathLike) -> np.ndarray:
        """The feature of any video file or folder of frames, made as the stored ones were."""
        if self._head is None and self._manifest["head"]:
            self._head = load_head(self._data / _HEAD, self._device)
        return self._fusion(token_blocks([self._embedder.tokens(Path(video))], self._head))[0]

    def retrieve(self, query: PathLike, k: int = 10) -> list[Hit]:
        """The nearest videos, best first. `query` is an indexed id, which is left out, or a video's path."""
        check_range("k", k, 1)
        name = os.fspath(query)
        by_id = name in self._rows or not os.path.exists(name)
        vector = self.vector(name) if by_id else self.embed(name)
        scores, rows = self._search.search(vector[None], k + 1)
        hits = [Hit(self.video_ids[row], float(score)) for score, row in zip(scores[0], rows[0], strict=True)]
        return [hit for hit in hits if not (by_id and hit.video == name)][:k]


def _write_data(
    folder: Path, cache: FeatureCache, head: "Head | None", progress: Progress
) -> dict[str, float]:
    """Returns the blocks' weights."""
    blocks = cache_blocks(cache, cache.video_ids, head, progress)
    fusion = Fusion.fit(blocks, feature_mixes(head)["fused"])
    faiss.serialize_index(ExactSearch.over(fusion(blocks)).index).tofile(folder / _VECTORS)
    (folder / _STATISTICS).write_bytes(safetensors.numpy.save(fusion.statistics))
    if head is not None:
        head.copy_to(folder / _HEAD)
    if cache.spec.settings.precision == "int8":
        arrays.write_model(folder, arrays.read_model(cache.path))
    return fusion.weights


def build_index(
    cache: PathLike | FeatureCache,
    out: PathLike,
    head: "PathLike | Head | None" = None,
    *,
    device: str = "auto",
    progress: Progress = SILENT,
) -> VideoIndex:
    """Index every video of a cache by its fused feature. An index at `out` is brought up to date."""
    cache, out = FeatureCache.open(cache), Path(out)
    if not len(cache):
        raise TsslError(f"{cache.path} holds no videos; run `tssl extract` first")
    stored = existing_manifest(out, "index")
    head = load_head(head, device)
    manifest: dict[str, Any] = {
        "data": f"data-{uuid.uuid4().hex[:8]}",
        "cache": cache.fingerprint(),
        "head": head and fingerprint([head.manifest["weights"], asdict(head.settings)]),
        **asdict(cache.spec),
        "videos": cache.video_ids,
    }
    if stored and all(stored[key] == manifest[key] for key in ("cache", "head", "encoder")):
        try:
            return VideoIndex(out, head, device, progress)
        except TsslError:
            progress.note(f"{out} is damaged, so it is built again.")
    if stored is None:
        with new_folder(out) as folder:
            (folder / manifest["data"]).mkdir()
            manifest["weights"] = _write_data(folder / manifest["data"], cache, head, progress)
            write_manifest(folder, "index", **manifest)
    else:  # the old index answers until the manifest names the new data
        with new_folder(out / manifest["data"]) as folder:
            manifest["weights"] = _write_data(folder, cache, head, progress)
        write_manifest(out, "index", **manifest)
        shutil.rmtree(out / Path(stored["data"]).name, ignore_errors=True)
    return VideoIndex(out, head, device, progress)


def retrieve(
    query: PathLike,
    index: PathLike | VideoIndex,
    k: int = 10,
    *,
    device: str = "auto",
    progress: Progress = SILENT,
) -> list[Hit]:
    """One query. For many, open a `VideoIndex` once, which keeps the encoder loaded."""
    return VideoIndex.open(index, device=device, progress=progress).retrieve(query, k)
