"""Stream patch tokens, propagate labels and manage the output folder, for both masks and pose."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch
from torch import Tensor

from tssl._core.artefact import (
    FORMAT,
    PathLike,
    claim_folder,
    fingerprint,
    new_file,
    new_folder,
    read_json,
    read_manifest,
    write_json,
)
from tssl._core.errors import TsslError, VideoError
from tssl._core.hardware import pick_device
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Phase, Progress
from tssl._core.settings import Range, Settings
from tssl.encoders.image import load_encoder
from tssl.encoders.info import DINO
from tssl.encoders.patches import PatchEncoder, patch_size
from tssl.engines.base import Engine
from tssl.engines.choice import MIN_CROPS_TO_CONVERT, float_engine
from tssl.propagation.nearest import Propagator
from tssl.video import render
from tssl.video.isolation import isolated, isolated_call
from tssl.video.reader import header, read_frames
from tssl.video.sources import Source
from tssl.video.writer import video_writer

MAX_PATCHES = 50_000  # of one frame; attention's cost is their square

type ShowFrame = Callable[[np.ndarray], None]
type Follow = Callable[[LabelledVideo, Tracker, Path, ShowFrame], dict[str, Any]]


@dataclass(frozen=True)
class PropagationSettings(Settings):
    size: Annotated[int, Range(32, 2160)]  # of the short side for masks, and of both for pose
    encoder: str = DINO
    layer: int | None = None
    radius: Annotated[int, Range(1, 1000)] | None = None  # in patches; None: 12, or more above a size of 480
    refine: bool = False  # masks: a soft first mask, and edges that follow the frame's
    precision: Literal["auto", "fp32"] = "auto"

    @property
    def search_radius(self) -> int:
        return self.radius or max(12, round(self.size / 40))


class PropagationOptions(TypedDict, total=False):
    size: int
    encoder: PathLike
    layer: int | None
    radius: int | None
    refine: bool
    precision: str
    device: str
    progress: Progress


@dataclass(frozen=True)
class LabelledVideo:
    name: str
    video: Path
    annotations: list[Path]  # The first one labels the first frame.


class Tracker:
    def __init__(self, settings: PropagationSettings, device: str, progress: Progress) -> None:
        self.settings, self.device, self.progress = settings, pick_device(device), progress
        self.encoder = load_encoder(settings.encoder, 0, progress)
        self.patch = patch_size(self.encoder)
        self._engines: dict[tuple[int, int], Engine] = {}

    def engine(self, shape: tuple[int, int]) -> Engine:
        if shape not in self._engines:
            precision = "fp16" if self.device.type == "cuda" else "bf16"
            precision = precision if self.settings.precision == "auto" else "fp32"
            patches = PatchEncoder(self.encoder, *shape, self.settings.layer)
            engine = float_engine(patches, shape, precision, self.device, MIN_CROPS_TO_CONVERT, self.progress)
            self._engines = {shape: engine}  # Only the latest engine is kept.
        return self._engines[shape]

    def _tokens(self, video: Path, shape: tuple[int, int]) -> Iterator[tuple[np.ndarray, Tensor]]:
        if shape[0] * shape[1] > MAX_PATCHES * self.patch**2:
            raise VideoError(video, f"its frames would have over {MAX_PATCHES:,} patches; lower the size")
        engine = self.engine(shape)

        def embed(pixels: np.ndarray) -> tuple[np.ndarray, Tensor]:
            tokens = engine.embed(engine.upload([render.resized(pixels, *shape, "bilinear")]))
            return pixels, torch.from_numpy(tokens[0])

        with engine.pool() as pool, closing(isolated(read_frames, video)) as frames:
            yield from pool.map(embed, (frame.pixels for frame in frames), buffersize=engine.workers + 1)

    def follow(
        self, video: Path, shape: tuple[int, int], first: Callable[[int, int], Tensor]
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield each frame and its soft labels. `first(rows, columns)` makes those of the first frame."""
        propagator = None
        for pixels, tokens in self._tokens(video, shape):
            if propagator is None:
                labels = first(*tokens.shape[:2]).to(self.device)
                propagator = Propagator(tokens.to(self.device), labels, self.settings.search_radius)
            else:
                labels = propagator.step(tokens.to(self.device))
            yield pixels, labels


def _outputs(job: LabelledVideo, out: Path) -> tuple[Path, Path, Path]:
    """Return the paths of a job's folder, its overlay video, and the record of both."""
    return out / job.name, out / f"{job.name}.mp4", out / f"{job.name}.result.json"


def _check_outputs(job: LabelledVideo, out: Path) -> None:
    """Refuse a job that would replace its own input, or anything that an earlier job did not write."""
    *replaced, record = (path.resolve() for path in _outputs(job, out))
    for path in replaced:
        if out.resolve() not in path.parents:
            raise TsslError(f"the name of {job.video} cannot name its results; rename it")
        if path.exists() and not record.exists():
            raise TsslError(f"{path} exists and is not a result of tssl; move it, or choose another folder")
        for given in (job.video, *job.annotations):
            if given.resolve().is_relative_to(path):
                raise TsslError(f"{given} would be replaced by the results; copy it elsewhere, and give that")


@sole_writer
def run_jobs(
    task: str, follow: Follow, jobs: Sequence[LabelledVideo], out: Path, options: dict[str, Any]
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Return each job's scores, and the causes of those that failed. A rerun keeps what is finished.

    `follow(job, tracker, folder, show)` fills the folder, shows each overlay frame, and returns the scores.
    """
    settings, progress = PropagationSettings.of(options), options.get("progress", SILENT)
    tracker = Tracker(settings, options.get("device", "auto"), progress)
    results: dict[str, dict[str, Any]] = {}
    skipped: dict[str, str] = {}
    claim_folder(out, "propagation", task=task)
    if (held := read_manifest(out, "propagation")["task"]) != task:
        raise TsslError(f"{out} holds {held}; choose another folder for {task}")
    for job in jobs:
        _check_outputs(job, out)

    def work(job: LabelledVideo) -> dict[str, Any]:
        remaining = len(jobs) - len(results) - len(skipped)
        frames, fps = isolated_call(header, job.video)
        phase.total = phase.done + max(1, round(frames)) * remaining
        stamps = [Source("", path).stamp() for path in (job.video, *job.annotations)]
        key = fingerprint([asdict(settings), tracker.encoder.info.weights, stamps, FORMAT])
        folder, overlay_path, record = _outputs(job, out)
        complete = all(path.exists() for path in (folder, overlay_path, record))
        if complete and (stored := read_json(record))["key"] == key:
            return stored["scores"]
        record.parent.mkdir(exist_ok=True)
        write_json(record, {"key": None})  # from here on, the other two are ours
        with new_folder(folder) as fresh, new_file(overlay_path) as file, video_writer(file, fps) as add:

            def show(pixels: np.ndarray) -> None:
                add(pixels)
                phase.advance()

            scores = follow(job, tracker, fresh, show)
            shutil.rmtree(folder, ignore_errors=True)
        write_json(record, {"key": key, "scores": scores})
        return scores

    with Phase(progress, "Propagating", "frames", 1) as phase:
        for job in jobs:
            try:
                results[job.name] = work(job)
            except VideoError as error:
                if len(jobs) == 1:
                    raise
                skipped[job.name] = error.cause
                progress.note(f"Skipped {error}")
    return results, skipped
