"""The folder that a run trains into: whether it is new, to be resumed, to be replaced or finished.

A manifest has what the user `asked` for, the `data`, and `weights`: a digest, or None until training ends.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from tssl._core import ranks
from tssl._core.artefact import claim_folder, differences, existing_manifest, write_manifest
from tssl._core.errors import TsslError
from tssl.train.loop import CHECKPOINT, METRICS

FIRST_PHASE = "image_stream"  # a folder with the checkpoint and metrics of a run that comes before

_UNRECORDED = {"cross_weight": 1.0}  # what a manifest without this setting was trained with

type Status = Literal["new", "unfinished", "finished", "replaced", "outdated"]


def conflict(stored: Mapping[str, Any], decides: Mapping[str, Any], out: Path, overwrite: bool) -> bool:
    """Whether a stored run had other settings, which is an error without `overwrite`."""
    found = differences({**_UNRECORDED, **stored, **stored["asked"]}, decides)
    if found and not overwrite:
        raise TsslError(
            f"{out} was trained with {found}; choose a new folder, or replace it with --overwrite"
        )
    return bool(found)


def status_of(
    out: Path, kind: str, decides: Mapping[str, Any], data: Any, overwrite: bool, follow_data: bool = False
) -> Status:
    """With `follow_data`, a run that differs only in its data is "outdated" and needs no `overwrite`."""
    stored = existing_manifest(out, kind)
    if stored is None:
        return "new"
    if not stored["weights"] and not any((at / CHECKPOINT).exists() for at in (out, out / FIRST_PHASE)):
        return "replaced"  # there is nothing to lose
    if conflict(stored, decides, out, overwrite):
        return "replaced"
    if stored["data"] == data:
        # An interrupted run resumes even if it was started with `overwrite`.
        return "unfinished" if not stored["weights"] else "replaced" if overwrite else "finished"
    if overwrite or follow_data:
        return "replaced" if overwrite else "outdated"
    raise TsslError(
        f"{out} was trained on other videos or tokens; choose a new folder, or replace it with --overwrite"
    )


def begin(out: Path, kind: str, manifest: Mapping[str, Any], status: Status) -> None:
    def write() -> None:
        claim_folder(out, kind, **manifest)
        if status in ("replaced", "outdated"):
            for name in (CHECKPOINT, METRICS):
                (out / name).unlink(missing_ok=True)
            for name in ("tensorboard", FIRST_PHASE):
                shutil.rmtree(out / name, ignore_errors=True)
            write_manifest(out, kind, **manifest)

    ranks.on_first(write)
