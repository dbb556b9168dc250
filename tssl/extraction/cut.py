"""`tssl cut` writes a clip file for each interval of a table."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from tssl._core.artefact import (
    PathLike,
    claim_folder,
    fingerprint,
    new_file,
    read_manifest,
    write_file,
)
from tssl._core.errors import TsslError, VideoError
from tssl._core.limits import DECODER_BYTES, worker_count
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Phase, Progress
from tssl.cache.reader import FeatureCache, cache_among
from tssl.datasets.table import Row, has_intervals, match_rows, table_bytes
from tssl.video.isolation import isolated_call
from tssl.video.previews import write_clip
from tssl.video.sources import find_videos

TABLE = "clips.csv"


@dataclass(frozen=True)
class Cuts:
    path: Path
    rows: list[Row]  # one for each clip, which `video` names
    skipped: dict[str, str]  # clip to cause


def _name(row: Row) -> str:
    """Name a clip by its label, its row and its times. Any text makes a safe name, and no two are equal."""
    label, video = (re.sub(r"[^\w+-]+", "_", text)[:50] for text in (row.label, Path(row.video).stem))
    return f"{label}/{video}_{row.start:.2f}-{row.end:.2f}_line{row.line}.mp4".removeprefix("/")


def cut(
    videos: PathLike | FeatureCache, dataset: PathLike, out: PathLike, *, progress: Progress = SILENT
) -> Cuts:
    """Write `out/LABEL/*.mp4` and their table `out/clips.csv`. `videos` may be a cache. A rerun resumes."""
    if (cache := cache_among(videos)) is not None:
        paths = {video: cache.source(video) for video in cache.video_ids}
    else:
        paths = {source.id: source.path for source in find_videos(cast("PathLike", videos))}
    if not has_intervals(rows := match_rows(dataset, list(paths), progress, needs_splits=False)):
        raise TsslError(f"{dataset} has no interval; give it `start` and `end` columns, in seconds")
    return cut_rows(paths, [row for row in rows if row.end is not None], Path(out), dataset, progress)


@sole_writer
def cut_rows(paths: dict[str, Path], rows: list[Row], out: Path, table: PathLike, progress: Progress) -> Cuts:
    """Write a clip for each row. `paths` has their videos, and `table` names where the rows are from."""
    clips = {_name(row): row for row in rows}
    claim_folder(
        out, "clips", key=(key := fingerprint([(name, str(paths[row.video])) for name, row in clips.items()]))
    )
    if read_manifest(out, "clips")["key"] != key:
        raise TsslError(f"{out} holds the clips of another table; choose a new folder")

    def write(name: str) -> str | None:
        (out / name).parent.mkdir(exist_ok=True)
        try:
            if not (out / name).exists():
                with new_file(out / name) as file:
                    isolated_call(write_clip, paths[clips[name].video], clips[name].span, file)
        except VideoError as error:
            return str(error)
        return None

    result = Cuts(out, [], {})
    with (
        ThreadPoolExecutor(cores := worker_count(DECODER_BYTES)) as pool,
        Phase(progress, "Cutting", "clips", len(clips)) as phase,
    ):
        for (name, row), cause in zip(clips.items(), pool.map(write, clips, buffersize=cores), strict=True):
            if cause:
                result.skipped[name] = cause
                progress.note(f"Skipped line {row.line} of {table}: {cause}")
            else:
                result.rows.append(Row(name, row.label, row.split, row.group))
            phase.advance()
    write_file(out / TABLE, table_bytes(result.rows, "video", "label", "group"))
    return result
