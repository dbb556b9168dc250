"""`tssl export` writes frame tokens to HDF5, and video vectors to HDF5, NumPy or Parquet."""

from __future__ import annotations  # signatures name `Head`, which is too slow to import here

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tssl._core.artefact import PathLike, check_replaceable, head_of_run, new_file, write_file
from tssl._core.errors import SettingError, TsslError, check_choice
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.spec import HDF5_SUFFIXES
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.readout import cache_components, load_head
from tssl.features.windows import HOPS, MOMENT_SECONDS, window_counts

if TYPE_CHECKING:
    from tssl.temporal.head import Head


def _text(video: str) -> str:
    return video.encode(errors="backslashreplace").decode()  # these formats hold only valid UTF-8


def _write_hdf5(
    file: BinaryIO, cache: FeatureCache, arrays: Iterable[tuple[str, np.ndarray]], about: dict[str, Any]
) -> None:
    import h5py

    with h5py.File(file, "w", libver=("v108", "latest")) as stored:  # older ones limit an attribute to 64 KB
        stored.attrs["tssl"] = json.dumps(about)
        for video, array in arrays:
            dataset = stored.create_dataset(_text(video), data=array)
            dataset.attrs["timestamps"] = cache.timestamps(video)
            for name in list(cache.spec.streams)[:-1] if about["feature"] == "tokens" else ():
                rows, seconds = cache.reader(name).track(video)  # as attributes, so each dataset is a video
                dataset.attrs.update({name: rows[:], f"{name}_timestamps": seconds})


def _write_parquet(
    file: BinaryIO, columns: dict[str, Any], vectors: np.ndarray, about: dict[str, Any]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table(columns | {"vector": column}, metadata={"tssl": json.dumps(about)}), file)


def export(
    cache: PathLike | FeatureCache,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    feature: str | None = None,
    moments: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Path:
    """Export a cache in the format of `out`'s suffix. HDF5 gets tokens unless a head or feature is given.

    With `moments`, there is a vector for each window of 2 seconds, with its `start` and `end`.
    """
    out, usual_head = Path(out), head_of_run(cache, head)
    cache = FeatureCache.open(cache).check_filled()
    suffix, ids = out.suffix.lower(), out.with_suffix(".ids.json")
    check_choice(
        "the file's suffix", suffix, (".parquet", ".npz", *(() if moments else (".npy", *HDF5_SUFFIXES)))
    )
    feature = feature or ("tokens" if suffix in HDF5_SUFFIXES and head is None else "fused")
    if feature == "tokens" and suffix not in HDF5_SUFFIXES:
        raise SettingError(
            f"tokens differ in length from video to video; export them to {out.with_suffix('.h5')}"
        )
    check_replaceable(out, overwrite)
    folders = {parent.as_posix() for video in cache.video_ids for parent in Path(video).parents}
    if suffix in HDF5_SUFFIXES and (both := folders.intersection(cache.video_ids)):
        raise TsslError(
            f"{min(both)} is a video and a folder of others, which HDF5 cannot hold; drop or rename it"
        )
    about, videos = asdict(cache.spec) | {"feature": feature}, cache.video_ids
    if feature == "tokens":
        exported = tracked(videos, "Exporting", "videos", progress)
        rows: Any = ((video, cache.tokens(video)) for video in exported)
    else:
        from tssl.search.reuse import video_components

        mixes = feature_mixes(head := load_head(usual_head, device), cache)
        check_choice("feature", feature, ("tokens", *mixes))
        if moments:
            components = cache_components(cache, videos, head, progress, MOMENT_SECONDS)
        else:
            components = video_components(cache, videos, head, progress)
        vectors = fuse(components, replace(mixes[feature], fitted=head.fitted if head else {}))
        rows = zip(videos, vectors, strict=True)
    times = {}
    if moments:
        counts = window_counts(cache.durations, MOMENT_SECONDS)
        starts = np.concatenate(list(map(np.arange, counts))) * MOMENT_SECONDS / HOPS
        times = {"start": starts, "end": np.minimum(starts + MOMENT_SECONDS, cache.durations.repeat(counts))}
        videos = np.repeat(np.array(videos, object), counts).tolist()
    with new_file(out) as path, path.open("w+b") as file:
        if suffix in HDF5_SUFFIXES:
            _write_hdf5(file, cache, rows, about)
        elif suffix == ".parquet":
            _write_parquet(file, {"video": list(map(_text, videos))} | times, vectors, about)
        elif suffix == ".npz":
            np.savez(
                file, videos=videos, vectors=vectors, settings=json.dumps(about), allow_pickle=False, **times
            )
        else:
            np.save(file, vectors)
            check_replaceable(ids, overwrite, listed := json.dumps(videos).encode())
            write_file(ids, listed)
    return out
