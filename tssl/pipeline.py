"""`tssl run` and `tssl demo`: the stages in a chain."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tssl._core.artefact import PathLike, existing_manifest, write_json
from tssl._core.errors import SettingError, TsslError
from tssl._core.launch import check_alone
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import ExtractSettings
from tssl.datasets.table import match_rows
from tssl.encoders.files import video_model
from tssl.extraction.extract import Extraction, extract
from tssl.search.build import build_index
from tssl.search.index import VideoIndex
from tssl.temporal.settings import temporal_settings
from tssl.video.sources import find_videos

if TYPE_CHECKING:
    from tssl.temporal.head import Head
    from tssl.train.frames import TrainedEncoder

# `seed` is the head's. The views keep theirs, so that another seed needs no new cache.
_EXTRACT_FIELDS = {field.name for field in fields(ExtractSettings)} - {"seed"}


@dataclass(frozen=True)
class Run:
    extraction: Extraction
    head: Head
    index: VideoIndex
    scores: dict[str, Any] | None  # as from `evaluate`, if there was a table
    encoder: TrainedEncoder | None  # if stage one ran


def run(
    videos: PathLike,
    out: PathLike,
    *,
    dataset: PathLike | None = None,
    pretrain_frames: bool = False,
    encoder_steps: int | None = None,
    preset: str = "default",
    overwrite: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
    **settings: Any,
) -> Run:
    """Make `out/cache`, `head`, `index` and `report.html`, and with a table `scores.json`. A rerun resumes.

    `settings` are those of `extract` and of `pretrain_temporal`. The head is trained again when its videos
    have changed; a head with other settings is replaced only with `overwrite`. With `pretrain_frames`, stage
    one first trains `out/encoder`, which is then kept for good, since the cache depends on it.
    """
    from tssl.evaluation.protocol import make_protocol
    from tssl.evaluation.scores import evaluate
    from tssl.report.page import check_target, write_report
    from tssl.train.temporal import train_head, training_rows

    # Whatever can be refused is refused before the hours of extraction.
    check_alone("run")
    if encoder_steps is not None and not pretrain_frames:
        raise SettingError("encoder-steps is for stage one; add --pretrain-frames")
    if video_model(name := os.fspath(settings.get("encoder") or "")):
        raise SettingError(
            f"{name} is a video model, which needs no head; use extract, then evaluate or index"
        )
    out, sources = Path(out), find_videos(videos)
    asked = temporal_settings(preset, **{k: v for k, v in settings.items() if k not in _EXTRACT_FIELDS})
    if dataset is not None:
        make_protocol(match_rows(dataset, [source.id for source in sources], SILENT), dataset)
    if (earlier := out / "scores.json").exists() and not (out / "cache").exists():
        raise TsslError(f"{earlier} exists and is not from a run; move it, or choose another folder")
    check_target(report := out / "report.html")
    for kind in ("head", "index"):
        existing_manifest(out / kind, kind)

    options = {key: value for key, value in settings.items() if key in _EXTRACT_FIELDS}
    encoder = None
    if pretrain_frames:
        from tssl.train.frames import train_encoder
        from tssl.train.settings import FrameSettings
        from tssl.train.start import pretraining_videos

        if existing_manifest(out / "cache", "cache") and not existing_manifest(out / "encoder", "encoder"):
            raise TsslError(f"{out} was made without --pretrain-frames; choose a new folder")
        encoder = train_encoder(
            FrameSettings,
            *pretraining_videos(sources, dataset, SILENT),
            out / "encoder",
            keep_finished=True,
            preset=preset,
            steps=encoder_steps,
            tensorboard=tensorboard,
            device=device,
            progress=progress,
            **{key: options[key] for key in ("encoder", "image_size", "frame_step", "fps") if key in options},
        )
        options["encoder"] = encoder.path
    extraction = extract(sources, out / "cache", device=device, progress=progress, **options)
    cache = extraction.cache
    rows = training_rows(cache, dataset, SILENT)
    head = train_head(
        cache,
        rows,
        asked,
        out / "head",
        overwrite=overwrite,
        follow_data=True,
        tensorboard=tensorboard,
        device=device,
        progress=progress,
    )
    index = build_index(cache, out / "index", head, device=device, progress=progress)
    scores = None
    if dataset is not None:
        scores = evaluate(cache, dataset, head, report=report, device=device, progress=progress)
        write_json(out / "scores.json", scores)
    else:
        write_report(report, cache, head)
    return Run(extraction, head, index, scores, encoder)


def demo(out: PathLike = "tssl-demo", *, progress: Progress = SILENT, **options: Any) -> Run:
    """`run` on generated clips, small enough for a few minutes on two cores. `options` are `run`'s."""
    from tssl.video.synthetic import synthetic_clips

    clips = synthetic_clips(Path(out, "synthetic"))
    progress.note("The clips are synthetic: their six classes look alike and differ only in motion.")
    options = {"image_size": 96} | options
    return run(clips / "videos", out, dataset=clips / "dataset.csv", progress=progress, **options)
