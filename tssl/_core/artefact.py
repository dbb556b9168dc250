"""Caches, heads and indexes share this code for manifests, safe writes and compatibility checks."""

import hashlib
import json
import os
import re
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tssl._core.errors import TsslError

type PathLike = str | os.PathLike[str]

FORMAT = 2
SAVE_SECONDS = 50.0  # between saves of work in progress, so that a kill loses less than a minute
STALE_SECONDS = 3600  # a temporary file this old was left by a kill
LOCK = ".tssl.lock"
_OWN_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")
# NFS keeps a deleted file under such a name for as long as it is open.
_NO_CONTENT = re.compile(rf"{_OWN_TEMPORARY.pattern}|{re.escape(LOCK)}|\.nfs[0-9a-f]+")
_MAKERS = {
    "cache": "extract",
    "head": "pretrain-temporal",
    "index": "index",
    "ablation": "ablate",
    "encoder": "pretrain-frames",
    "propagation": "propagate",
    "classifier": "finetune",
    "model": "fit",
    "discovery": "discover",
    "clips": "cut",
    "workbench": "serve",
}


def _manifest_path(folder: Path, kind: str) -> Path:
    return folder / ("zarr.json" if kind == "cache" else f"{kind}.json")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise TsslError(f"{path} is damaged ({error}); restore it from a copy, or make it again") from None


def _find_manifest(folder: Path, kind: str) -> dict[str, Any] | None:
    path = _manifest_path(folder, kind)
    if not path.is_file():
        return None
    manifest = read_json(path)
    if kind == "cache" and isinstance(manifest, dict):
        manifest = manifest.get("attributes")
    return manifest if isinstance(manifest, dict) and manifest.get("kind") == f"tssl-{kind}" else None


def is_kind(folder: PathLike, kind: str) -> bool:
    return _find_manifest(Path(folder), kind) is not None


def located(folder: PathLike, kind: str) -> Path:
    """Return a folder or, if it is that of a run, its cache, head or index."""
    return (
        Path(folder, kind)
        if not is_kind(folder, kind) and is_kind(Path(folder, kind), kind)
        else Path(folder)
    )


def head_of_run[T](cache: object, head: T) -> T | Path:
    """Return `head` or, if there is none and the cache was given as a run's folder, the head of that run."""
    if head is None and isinstance(cache, str | os.PathLike) and located(cache, "cache") != Path(cache):
        return Path(cache, "head") if is_kind(Path(cache, "head"), "head") else head
    return head


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    manifest = _find_manifest(folder, kind)
    if manifest is None:
        problem = f"is not a tssl {kind}" if folder.exists() else "does not exist"
        raise TsslError(f"{folder} {problem}; give a folder made by `tssl {_MAKERS[kind]}`")
    if manifest["format"] > FORMAT:
        raise TsslError(
            f"{folder} has format {manifest['format']}, and this tssl reads up to {FORMAT}; upgrade tssl"
        )
    return manifest


def finished_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Return the manifest of a head, an encoder or a classifier whose training has ended."""
    if not (manifest := read_manifest(folder, kind))["weights"]:
        raise TsslError(f"{folder} has not finished training; run the same command again to resume it")
    return manifest


def existing_manifest(folder: Path, kind: str) -> dict[str, Any] | None:
    """Return an output folder's manifest, or None if the folder is free. Refuse any other folder."""
    if not folder.exists() or (folder.is_dir() and all(map(_NO_CONTENT.fullmatch, os.listdir(folder)))):
        return None
    if _find_manifest(folder, kind) is None:
        raise TsslError(f"{folder} exists and is not a tssl {kind}; choose a new or empty folder")
    return read_manifest(folder, kind)


def write_manifest(folder: Path, kind: str, /, **fields: Any) -> None:
    manifest = {"kind": f"tssl-{kind}", "format": FORMAT, **fields}
    write_json(_manifest_path(folder, kind), zarr_group(manifest) if kind == "cache" else manifest)


def zarr_group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_file(path, json.dumps(value, indent=indent).encode())


def _sync(path: Path) -> None:
    """Sync a file, or a folder's entries. Windows and some network file systems cannot do the second."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def publish(source: Path, target: Path) -> None:
    """Sync a file or a folder's tree, then rename it, so that a crash leaves it whole or absent."""
    for path in [*source.rglob("*"), source]:
        _sync(path)
    try:
        source.replace(target)
    except FileNotFoundError:  # NFS repeats a request whose answer was lost, and the repetition fails
        if source.exists() or not target.exists():
            raise
    _sync(target.parent)


@contextmanager
def new_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `target` when the block succeeds."""
    temporary = _temporary(target)
    try:
        yield temporary
        publish(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, data: bytes) -> None:
    with new_file(path) as temporary:
        temporary.write_bytes(data)


def check_replaceable(path: Path, overwrite: bool, data: bytes | None = None) -> None:
    """Refuse to replace a user's file, unless they allow it or it already holds `data`. Make its folder."""
    if path.exists() and not overwrite and (data is None or path.read_bytes() != data):
        raise TsslError(f"{path} exists and holds something else; choose a new name, or add --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, then rename it to `target`, which must be absent or empty."""
    temporary = _temporary(target)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        publish(temporary, target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def discard(*paths: Path) -> None:
    """Delete these files and folders, if they exist. A kill leaves each one whole or absent."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path.rename(_temporary(path)), ignore_errors=True)
        path.unlink(missing_ok=True)


class SaveTimer:
    """Save work in progress every `SAVE_SECONDS`, or less often to keep saving to a tenth of the time."""

    def __init__(self) -> None:
        self._next = time.monotonic() + SAVE_SECONDS

    def save_if_due(self, save: Callable[[], object], force: bool = False) -> None:
        if (started := time.monotonic()) > self._next or force:
            save()
            self._next = time.monotonic() + max(SAVE_SECONDS, 10 * (time.monotonic() - started - 1))


def claim_folder(folder: Path, kind: str, /, **fields: Any) -> None:
    """Make an output folder unless it exists, and delete the stale temporary files in it.

    The manifest is written first, so that the folder is recognised after a kill. An empty folder is filled
    and not replaced, because it may be a mount or someone's working directory.
    """
    if existing_manifest(folder, kind) is None:
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder, kind, **fields)
    for path in folder.glob(".*.tmp"):
        with suppress(OSError):
            if _OWN_TEMPORARY.fullmatch(path.name) and time.time() - path.stat().st_mtime > STALE_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def fingerprint(value: Any) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Describe where `stored` contradicts `wanted`, as in "views 2, not 4". Return "" if they agree."""
    found = []
    for name, value in wanted.items():
        have = stored.get(name)
        if isinstance(value, Mapping) and isinstance(have, Mapping):
            found.append(differences(have, value))
        elif json.loads(json.dumps(value)) != json.loads(json.dumps(have)):  # tuples are stored as lists
            found.append(f"{name.replace('_', '-')} {have}, not {value}")
    return "; ".join(filter(None, found))
