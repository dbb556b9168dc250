"""`tssl index` makes an index, or brings one up to date with its cache.

The manifest names the folders in use. New ones are filled beside them, so the old index answers meanwhile.
"""

from __future__ import annotations  # signatures name `Head`, which is too slow to import here

import re
import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tssl._core.artefact import (
    PathLike,
    claim_folder,
    fingerprint,
    head_of_run,
    new_folder,
    read_manifest,
    write_json,
    write_manifest,
)
from tssl._core.errors import TsslError, check_range
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Progress
from tssl._core.settings import given
from tssl.cache import arrays
from tssl.cache.reader import FeatureCache
from tssl.cache.records import SETTINGS
from tssl.cache.streams import TEXT
from tssl.encoders.files import local_files
from tssl.encoders.info import EncoderInfo
from tssl.features.readout import load_head
from tssl.features.windows import MOMENT_SECONDS
from tssl.search.builder import SubIndexBuilder, too_sparse
from tssl.search.index import ENCODER, HEAD, LONG_SECONDS, SOURCES, VideoIndex
from tssl.search.subindex import SubIndex
from tssl.search.words import TextBuilder

if TYPE_CHECKING:
    from tssl.temporal.head import Head

DEFAULTS = {"window": MOMENT_SECONDS, "recall": 0.95, "exact": False}
_OWN_FOLDER = re.compile(r"((text-)?(videos|moments)|occurrences|model)-[0-9a-f]{16}")


def _copy_local(encoder: EncoderInfo, folder: Path, progress: Progress) -> None:
    """Copy a model that the hub does not have."""
    if Path(encoder.name).is_absolute():
        if (files := local_files(encoder.name)) and files.digest() == encoder.weights:
            files.copy_to(folder / ENCODER)
        else:
            progress.note(f"The model {encoder.name} is gone or has changed, so only ids can be queried.")


def _write_model(out: Path, cache: FeatureCache, head: Head | None, rebuild: bool, progress: Progress) -> str:
    """Store what a query needs: the head, and the models unless the hub has them. Return the folder."""
    spec = cache.spec
    text = [spec.text.encoder.weights] if spec.text else []
    name = f"model-{fingerprint([cache.fingerprint([]), cache.trials, head and head.key, *text])}"
    if (out / name).exists() and not rebuild:
        return name
    with new_folder(out / name) as folder:
        if head is not None:
            head.copy_to(folder / HEAD)
        if spec.has_int8_model:
            arrays.write_model(folder, arrays.read_model(cache.path / SETTINGS))
        elif not spec.imported:
            _copy_local(spec.encoder, folder, progress)
        if spec.text:
            (folder / TEXT).mkdir()
            _copy_local(spec.text.encoder, folder / TEXT, progress)
            if spec.for_text.has_int8_model:
                arrays.write_model(folder / TEXT, arrays.read_model(cache.path / SETTINGS / TEXT))
        shutil.rmtree(out / name, ignore_errors=True)
    return name


@sole_writer
def build_index(
    cache: PathLike | FeatureCache,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    window: float | None = None,
    recall: float | None = None,
    exact: bool | None = None,
    rebuild: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> VideoIndex:
    """Index a cache's videos, and their windows of `window` seconds (0 for none).

    An index at `out` gains and loses videos as the cache has, and keeps the settings that are left out,
    and its head unless it is rebuilt.
    """
    cache, out, head = (
        FeatureCache.open(cache).check_filled(),
        Path(out),
        load_head(head_of_run(cache, head), device),
    )
    check_range("window", window or 1, 0.2, 3600)
    check_range("recall", 1 if recall is None else recall, 0.5, 1)
    claim_folder(out, "index", options=DEFAULTS, layers={}, building={})
    stored = read_manifest(out, "index")
    options = stored["options"] | given({"window": window, "recall": recall, "exact": exact})
    if window is None and too_sparse(cache, options["window"]):
        progress.note("The frames lie too far apart for moments, so only whole videos are indexed.")
        options["window"] = 0.0
    if head is None and not rebuild and (kept := out / stored.get("model", "") / HEAD).exists():
        head = load_head(kept, device)
    if head is not None:
        head.check_fits(cache.spec, cache.path)

    def commit(**changes: Any) -> None:
        stored.update(changes)
        write_manifest(out, "index", **stored)
        used = {stored.get("model"), *stored["layers"].values(), *stored["building"].values()}
        for path in out.iterdir():
            if _OWN_FOLDER.fullmatch(path.name) and path.name not in used:
                shutil.rmtree(path, ignore_errors=True)

    def save(kind: str, subindex: SubIndex) -> str:
        with new_folder(out / (name := f"{kind}-{uuid.uuid4().hex[:16]}")) as folder:
            subindex.write(folder)
        commit(building=stored["building"] | {kind: name})
        return name

    def update(kind: str, builder: SubIndexBuilder) -> str:
        subindex, name = None, ""
        finished = None if rebuild else stored["layers"].get(kind)
        for name in filter(None, [stored["building"].get(kind), finished]):
            with suppress(TsslError):
                if builder.serves(found := SubIndex.read(out / name, to_change=True)):
                    subindex = found
                    break
        unchanged = subindex is not None and builder.current(subindex) and list(subindex.tuned)
        subindex = builder.build(subindex, partial(save, kind))
        subindex.tune(options["recall"])
        return name if unchanged == subindex.tuned else save(kind, subindex)

    windows = {"videos": 0.0} | ({"moments": float(options["window"])} if options["window"] else {})
    folders = {
        kind: update(kind, SubIndexBuilder(cache, head, size, options["exact"], progress))
        for kind, size in windows.items()
    }
    for kind, size in windows.items() if cache.spec.text else ():
        folders[f"text-{kind}"] = update(f"text-{kind}", TextBuilder(cache, None, size, True, progress))
    if options["window"] and cache.spec.settings.flow and cache.durations.max() >= LONG_SECONDS:
        from tssl.search.occurrences import OccurrenceBuilder

        folders["occurrences"] = update(
            "occurrences", OccurrenceBuilder(cache, None, 1.0, options["exact"], progress)
        )
    sources = {video: revision.source.path for video, revision in cache.catalogue.videos.items()}
    write_json(out / SOURCES, sources, indent=None)
    model = _write_model(out, cache, head, rebuild, progress)
    origin = cache.path.resolve()
    where = {"cache": str(origin), "beside_cache": origin == out.resolve().with_name("cache")}
    commit(options=options, layers=folders, building={}, model=model, **where, **asdict(cache.spec))
    return VideoIndex(out, head, device, progress)
