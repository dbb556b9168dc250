"""`tssl import` makes a cache from per-frame features that another tool has made."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tssl._core.artefact import PathLike, differences, existing_manifest
from tssl._core.errors import TsslError, VideoError, check_range, one_line
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS
from tssl.cache.spec import HDF5_SUFFIXES, MAX_VIEWS, CacheSpec, ExtractSettings
from tssl.cache.streams import TOKENS
from tssl.cache.upkeep import mended, stream_readers
from tssl.cache.writer import CacheWriter, add_text_stream, create_cache
from tssl.encoders.info import EncoderInfo
from tssl.extraction.filling import Extraction

MAX_DIM = 16_384
MAX_GAP_SECONDS = 15  # on average; beyond it, times are likely to be in milliseconds
_TIME_NAMES = ("timestamps", "seconds")


@dataclass(frozen=True)
class _Item:
    video: str
    path: Path
    read: Callable[[], tuple[Any, Any]]  # the features, and their times or None
    attributes: Callable[[], Mapping[str, Any]] = dict  # `tssl export` keeps the other streams there


def _from_dataset(dataset: Any) -> tuple[Any, Any]:
    holders = dataset.attrs, dataset.parent
    times = (np.array(holder[name]) for holder in holders for name in _TIME_NAMES if name in holder)
    return dataset[()], next(times, None)


def _datasets(file: h5py.File, key: str | None) -> list[str]:
    names: list[str] = []
    file.visititems(
        lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) and item.ndim > 1 else None
    )
    return [name for name in names if key in (None, name.rpartition("/")[2])]


def _from_file(path: Path, key: str | None) -> tuple[Any, Any]:
    if path.suffix.lower() == ".npy":
        return np.load(path), None
    with h5py.File(path) as file:
        if len(names := _datasets(file, key)) != 1:
            raise VideoError(path, f"it has {len(names)} arrays of features {names[:3]}; name one with --key")
        return _from_dataset(file[names[0]])


def _items(source: Path, key: str | None, files: ExitStack) -> tuple[list[_Item], dict[str, Any]]:
    """Return the videos in `source`, and any settings that `tssl export` has stored with them."""
    if source.is_file() and source.suffix.lower() in HDF5_SUFFIXES:
        try:
            file = files.enter_context(h5py.File(source))
        except OSError as error:
            raise TsslError(
                f"{source} is damaged or is no HDF5 file ({one_line(error)}); copy it again"
            ) from None

        def read(name: str) -> tuple[Any, Any]:
            return _from_dataset(file[name])

        def attributes(name: str) -> Any:
            return file[name].attrs

        names = {name: (key and name.rpartition("/")[0]) or name for name in _datasets(file, key)}
        items = [
            _Item(video, source, partial(read, name), partial(attributes, name))
            for name, video in names.items()
        ]
        return items, json.loads(file.attrs.get("tssl", "{}"))
    root, found = (source, sorted(source.rglob("[!.]*"))) if source.is_dir() else (source.parent, [source])
    paths = [path for path in found if path.suffix.lower() in (".npy", *HDF5_SUFFIXES) and path.is_file()]
    items = [
        _Item(p.relative_to(root).with_suffix("").as_posix(), p, partial(_from_file, p, key)) for p in paths
    ]
    seen: dict[str, Path] = {}
    for item in items:
        if seen.setdefault(item.video, item.path) != item.path:
            raise TsslError(f"{seen[item.video]} and {item.path} would have the same id; keep one")
    return items, {}


def _checked(item: _Item, fps: float) -> tuple[np.ndarray, np.ndarray]:
    try:
        features, times = item.read()
        times = None if times is None else np.asarray(times, float)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise VideoError(
            item.path, f"it is damaged or holds no plain numbers ({one_line(error)}); save it again"
        ) from None
    shape = np.shape(features)
    if len(shape) not in (2, 3) or 0 in shape or features.dtype.kind not in "fiu":
        raise VideoError(
            item.path, f"it is {list(shape)}; save numbers as [frame, dim] or [frame, view, dim]"
        )
    if shape[-1] > MAX_DIM or np.prod(shape[1:-1]) > MAX_VIEWS:
        raise VideoError(item.path, f"it is {list(shape)}, over {MAX_VIEWS} views or {MAX_DIM} wide; pool it")
    with np.errstate(over="ignore"):
        tokens = features.reshape(shape[0], -1, shape[-1]).astype(np.float16)
    if not np.isfinite(tokens).all():
        raise VideoError(item.path, "it holds NaN, or numbers beyond float16's 65,504; mend or scale them")
    seconds = np.arange(len(tokens)) / fps if times is None else times
    if seconds.shape != shape[:1] or not (np.isfinite(seconds).all() and (np.diff(seconds) > 0).all()):
        raise VideoError(
            item.path, "its timestamps are not one rising number for each frame; mend or remove them"
        )
    if times is not None and np.ptp(seconds) > MAX_GAP_SECONDS * (len(seconds) - 1):
        raise VideoError(item.path, f"its timestamps are over {MAX_GAP_SECONDS} apart; give them in seconds")
    return tokens, seconds - seconds[0]


def _other_streams(item: _Item, spec: CacheSpec) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the rows and times of the streams that were exported beside a video's tokens."""
    stored, found = item.attributes(), {}
    for name, stream in list(spec.streams.items())[:-1]:
        rows, seconds = np.asarray(stored.get(name, ())), np.asarray(stored.get(f"{name}_timestamps", ()))
        if not seconds.size or rows.shape != (seconds.size, *stream.shape) or not np.isfinite(rows).all():
            raise VideoError(item.path, f"its stream {name} is missing or damaged; export it again")
        found[name] = rows, seconds
    return found


def _spec(exported: dict[str, Any], name: str, views: int, dim: int) -> CacheSpec:
    """Tokens that tssl exported keep their settings, so that their heads still fit."""
    if exported:
        return replace(CacheSpec.from_json(exported), imported=True)
    info = EncoderInfo(name, name, dim, "imported", 0, 1.0, "", "", [], [])
    return CacheSpec(ExtractSettings(name, views=views, precision="fp16"), info, imported=True)


def import_features(
    source: PathLike,
    out: PathLike,
    *,
    fps: float = 25.0,
    key: str | None = None,
    name: str = "imported",
    progress: Progress = SILENT,
) -> Extraction:
    """Import an HDF5 file with a dataset for each video, or a folder with an HDF5 or .npy file for each.

    Features without timestamps are taken to run at `fps`. A head serves the caches of one `name` and width.
    """
    check_range("fps", fps, 0.001, 1000)
    source, out = Path(source).absolute(), Path(out)
    skipped: dict[str, str] = {}

    def skip(item: _Item, cause: str) -> None:
        skipped[item.video] = cause
        progress.note(f"Skipped {item.video} of {item.path}: {cause}")

    def sound(items: list[_Item]) -> Iterator[tuple[_Item, np.ndarray, np.ndarray]]:
        for item in tracked(items, "Importing", "videos", progress):
            try:
                yield item, *_checked(item, fps)
            except VideoError as error:
                skip(item, error.cause)

    with ExitStack() as files:
        items, exported = _items(source, key, files)
        if (first := next(stream := sound(items), None)) is None:
            raise TsslError(f"{source} holds no usable features; give .npy or HDF5 arrays of [frame, dim]")
        spec = _spec(exported, name, *first[1].shape[1:])
        if not (existing_manifest(out, "cache") and (out / SETTINGS).exists()):
            create_cache(out, spec, [])
            if spec.text:
                add_text_stream(out, spec)
        result = Extraction(cache := mended(out, progress), skipped=skipped)
        if found := differences(cache.info(), {"imported": True, "weights": spec.encoder.weights}):
            raise TsslError(f"{out} was made with {found}; import into a new folder")
        known = {name: reader.catalogue for name, reader in stream_readers(cache).items()}
        with CacheWriter(out, cache.spec) as writer:
            for item, tokens, seconds in chain([first], stream):
                digest = hashlib.sha256(tokens.tobytes() + seconds.tobytes()).hexdigest()[:16]
                stored = cache.catalogue.videos.get(item.video)
                if tokens.shape[1:] != (cache.views, cache.dim):
                    shapes = f"{tokens.shape[1:]}, not {cache.views, cache.dim}"
                    skip(item, f"a frame is {shapes}; use another cache")
                elif all(
                    item.video in k.videos and k.videos[item.video].source.digest == digest
                    for k in known.values()
                ):
                    result.unchanged += 1
                elif stored and stored.source.digest != digest and stored.source.path != str(item.path):
                    skip(item, f"the cache has this id from {stored.source.path}; rename one of them")
                else:
                    try:
                        streams = _other_streams(item, cache.spec) | {TOKENS: (tokens, seconds)}
                    except VideoError as error:
                        skip(item, error.cause)
                        continue
                    for name, (rows, times) in streams.items():
                        revision = known[name].revisions.get(item.video, -1) + 1
                        writer.begin(item.video, revision, 0, str(item.path), "", digest, name)
                        writer.add(item.video, rows, times, True, name)
                    result.extracted.append(item.video)
    result.cache = FeatureCache.open(out)
    return result
