"""Every trainer begins, resumes and finishes its run through this class.

A manifest has the settings that were `asked` for, a fingerprint of the `data`, the digests of the videos
that the run and its ancestors `trained_on`, and `weights`: a digest, or None until training ends.
"""

import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tssl._core import ranks
from tssl._core.artefact import (
    PathLike,
    claim_folder,
    differences,
    discard,
    existing_manifest,
    write_manifest,
)
from tssl._core.errors import TsslError
from tssl._core.progress import SILENT, Progress
from tssl.temporal.settings import READOUT_FIELDS, TemporalSettings
from tssl.train.loop import CHECKPOINT, METRICS, Objective, Schedule, train

FIRST_PHASE = "image_stream"  # a folder with the checkpoint and metrics of a phase that comes before

# A manifest without one of these settings was trained with this value.
_UNRECORDED = (
    {"cross_weight": 1.0, "anchor_weight": 0.0}
    | {name: getattr(TemporalSettings, name) for name in READOUT_FIELDS}
    | {"motion": False}
)
# These files and folders must not outlive a run that is replaced.
_RECORDS = (CHECKPOINT, METRICS, "tensorboard", FIRST_PHASE)
_RESULTS = {
    "head": (),
    "encoder": ("head.json", "head.safetensors", "video", "codebook.safetensors"),
    "classifier": ("scores.json",),
}


class TrainingRun:
    def __init__(self, out: PathLike, kind: str, options: Mapping[str, Any]) -> None:
        self.folder, self.kind, self.options = Path(out), kind, options
        self.device = ranks.join(options.get("device", "auto"))
        self.progress: Progress = options.get("progress", SILENT)
        self.manifest: dict[str, Any] = {}
        self.resumes = False

    def _checkpoints(self) -> list[Path]:
        return [path for at in ("", FIRST_PHASE) if (path := self.folder / at / CHECKPOINT).exists()]

    def contradicts(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
        """Return whether a stored run had other settings, which is an error without `overwrite`."""
        found = differences({**_UNRECORDED, **stored, **stored["asked"]}, wanted)
        if found and not self.options.get("overwrite"):
            if found.startswith("code-version") and not self.options.get("code_version"):
                found = "your own code, which may have changed since (pass code_version= to reuse such runs)"
            raise TsslError(
                f"{self.folder} was trained with {found}; choose a new folder, or replace it with --overwrite"
            )
        return bool(found)

    def stored_result(
        self,
        asked: Mapping[str, Any],
        identity: Mapping[str, Any],
        data: Any,
        custom_code: bool = False,
        free: Collection[str] = (),
    ) -> dict[str, Any] | None:
        """Return the stored manifest if this very run has finished. Otherwise set `resumes`.

        The stored run must have the same `data`, `identity` and settings, except those that are `free`.
        """
        if custom_code:  # nothing shows that a user's code is unchanged, so without their word it is new
            identity = {**identity, "code_version": self.options.get("code_version") or uuid.uuid4().hex}
        self.manifest = {**identity, "asked": asked, "data": data, "weights": None}
        stored, overwrite = existing_manifest(self.folder, self.kind), self.options.get("overwrite")
        if stored is None or not (stored["weights"] or self._checkpoints()):
            return None  # there is nothing to lose
        if self.contradicts(stored, {k: v for k, v in {**asked, **identity}.items() if k not in free}):
            return None
        if stored["data"] != data:
            if not (overwrite or self.options.get("follow_data")):
                raise TsslError(
                    f"{self.folder} was trained on other videos or tokens; "
                    "choose a new folder, or replace it with --overwrite"
                )
            self.progress.note(f"The training videos have changed, so the {self.kind} is trained again.")
            return None
        self.resumes = not stored["weights"]  # even if it was started with `overwrite`
        if self.resumes or overwrite:
            return None
        self.progress.note(f"{self.folder} is already trained.")
        return stored

    def begin(self, **fields: Any) -> None:
        """Claim the folder, and add `fields` to the manifest."""
        self.manifest |= fields

        def write() -> None:
            claim_folder(self.folder, self.kind, **self.manifest)
            if not self.resumes:
                # In this order, a kill leaves the new run no old checkpoint and the old run all its results.
                discard(*(self.folder / name for name in _RECORDS))
                write_manifest(self.folder, self.kind, **self.manifest)
                discard(*(self.folder / name for name in _RESULTS[self.kind]))

        ranks.on_first(write)

    def train(self, objective: Objective, schedule: Schedule, phase: str = "") -> tuple[dict[str, Any], ...]:
        """Train, and return the first line of the metrics file and the line of the weights that were kept."""
        tensorboard = self.options.get("tensorboard", False)
        return train(objective, schedule, self.folder / phase, self.device, self.progress, tensorboard)

    def finish(self, write_weights: Callable[[], str], **fields: Any) -> dict[str, Any]:
        """Store the weights, whose digest `write_weights` returns, and then the manifest with `fields`."""
        self.manifest |= fields

        def write() -> None:
            self.manifest["weights"] = write_weights()
            write_manifest(self.folder, self.kind, **self.manifest)
            for checkpoint in self._checkpoints():
                checkpoint.unlink()

        ranks.on_first(write)
        return self.manifest
