"""`tssl propagate pose` follows joints from the first frame (Table 13)."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import scipy.io
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from tssl._core.artefact import PathLike, write_json
from tssl._core.errors import TsslError, VideoError
from tssl._core.progress import SILENT, Progress
from tssl._core.settings import named_options
from tssl._core.text import read_text
from tssl.datasets.table import has_intervals, match_rows
from tssl.metrics.propagation import joint_errors, pck
from tssl.propagation.tracker import LabelledVideo, PropagationOptions, ShowFrame, Tracker, run_jobs
from tssl.video.reader import first_frame
from tssl.video.sources import find_videos

SIGMA_CELLS, TOP_CELLS, MAX_JOINTS = 0.5, 3, 1000
_ERRORS = {"errors": False, "errors_with_lost": True}  # by whether the box holds the lost joints too
_JHMDB_TRUNK = ((0, 1), (0, 2), (0, 3), (0, 4), (1, 5), (1, 6))
_JHMDB_BONES = (*_JHMDB_TRUNK, *((joint, joint + 4) for joint in range(3, 11)))


def read_joints(path: Path) -> np.ndarray:
    """Read [frame, joint, 2] x and y from JHMDB's file or one frame's JSON. The first pixel's centre is 0."""
    try:
        if path.suffix.lower() == ".mat":
            return scipy.io.loadmat(path)["pos_img"].T.reshape(-1, 15, 2).astype(float) - 1
        stored = json.loads(read_text(path))
        joints = np.array(list(stored.values()) if isinstance(stored, dict) else stored, float)
        if joints.shape[1:] == (2,) and len(joints) <= MAX_JOINTS and np.isfinite(joints).all():
            return joints[None]
    except ValueError, TypeError, KeyError, OSError, scipy.io.matlab.MatReadError:
        pass
    raise VideoError(path, f"it holds no joints; write up to {MAX_JOINTS} as JSON, such as [[x, y], [x, y]]")


def _cells(rows: int, columns: int) -> Tensor:
    """Return the [row * column, 2] centres of the cells as x and y, in units of cells."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) + 0.5


def heat_maps(joints: np.ndarray, frame: tuple[int, ...], rows: int, columns: int) -> Tensor:
    """Return a [row, column, joint] Gaussian around each joint, cut off at 3 sigma."""
    centres = torch.from_numpy((joints + 0.5) * [columns / frame[1], rows / frame[0]]).float()
    distances = torch.cdist(_cells(rows, columns), centres) / SIGMA_CELLS
    return (torch.exp(-distances.square() / 2) * (distances <= 3)).unflatten(0, (rows, columns))


def positions(maps: Tensor, frame: tuple[int, ...]) -> np.ndarray:
    """Return [joint, 2], the weighted mean of each map's top cells. A joint that is lost gets NaN."""
    rows, columns, _ = maps.shape
    weights, indices = maps.cpu().flatten(0, 1).topk(min(TOP_CELLS, rows * columns), dim=0)
    centres = (weights[..., None] * _cells(rows, columns)[indices]).sum(0) / weights.sum(0)[:, None]
    return centres.numpy() * [frame[1] / columns, frame[0] / rows] - 0.5


def _overlay(pixels: np.ndarray, joints: np.ndarray, bones: tuple[tuple[int, int], ...]) -> np.ndarray:
    image = Image.fromarray(pixels)
    draw, radius, known = ImageDraw.Draw(image), max(2, min(image.size) // 90), np.isfinite(joints[:, 0])
    for bone in bones:
        if known[list(bone)].all():
            draw.line(joints[list(bone)].ravel().tolist(), "white", max(1, radius // 2))
    for joint in np.flatnonzero(known):
        draw.circle(joints[joint].tolist(), radius, f"hsv({360 * joint // len(joints)},100%,100%)")
    return np.asarray(image)


def _follow(job: LabelledVideo, tracker: Tracker, folder: Path, show: ShowFrame) -> dict[str, Any]:
    video, given = job.video, job.annotations[0]
    true, frame = read_joints(given), first_frame(video).shape
    found: list[np.ndarray] = []
    side = max(1, round(tracker.settings.size / tracker.patch)) * tracker.patch
    for pixels, maps in tracker.follow(video, (side, side), partial(heat_maps, true[0], frame)):
        found.append(positions(maps, frame) if found else true[0])
        show(_overlay(pixels, found[-1], _JHMDB_BONES if given.suffix.lower() == ".mat" else ()))
    stored = [[None if np.isnan(x) else [round(x, 2), round(y, 2)] for x, y in row.tolist()] for row in found]
    write_json(folder / "joints.json", stored)
    frames = min(len(true), len(found))  # some of JHMDB's videos go on after their joints
    errors = {
        name: joint_errors(np.array(found)[1:frames], true[1:frames], box_of_all)
        for name, box_of_all in _ERRORS.items()
    }
    return {name: np.where(np.isnan(own), np.array(None), own).tolist() for name, own in errors.items()}


def _jhmdb_jobs(root: Path, dataset: PathLike | None, progress: Progress) -> Iterator[LabelledVideo]:
    joint_files = sorted(root.glob("joint_positions/*/*/joint_positions.mat"))
    files = {"/".join(path.parts[-3:-1]): path for path in joint_files}
    if not files:
        raise TsslError(
            f"{root} has no joint_positions folder; give JHMDB's root, or a video with --first JOINTS"
        )
    names = list(files)
    if dataset is not None:
        if has_intervals(rows := match_rows(dataset, names, progress)):
            raise TsslError(
                f"{dataset} has intervals, and joints are followed through whole videos; remove them"
            )
        names = [row.video for row in rows if row.split in ("test", "val")]
        if not names:
            raise TsslError(f"{dataset} has no test row with joints; check its split column")
    paths = [source.path for source in find_videos(root)]
    videos = {f"{path.parent.name}/{path.name if path.is_dir() else path.stem}": path for path in paths}
    for name in names:
        video = videos.get(name, root / "videos" / f"{name}.avi")  # a missing one is reported as skipped
        yield LabelledVideo(name, video, [files[name]])


@named_options
def propagate_pose(
    root: PathLike,
    out: PathLike,
    *,
    first: PathLike | None = None,
    dataset: PathLike | None = None,
    **options: Unpack[PropagationOptions],
) -> dict[str, Any]:
    """Propagate through JHMDB at `root` (a table's test rows), or through the video `root` from `first`.

    Write `out/NAME/joints.json` and `out/NAME.mp4`. Return "pck" by alpha, which leaves lost joints out as
    the protocol does, and "pck_with_lost", which counts them wrong. Both are None without true joints.
    """
    root, out = Path(os.path.abspath(root)), Path(out)
    if first is None:
        jobs = list(_jhmdb_jobs(root, dataset, options.get("progress", SILENT)))
    else:
        jobs = [LabelledVideo(root.stem, root, [Path(first)])]
    videos, skipped = run_jobs("joints", _follow, jobs, out, {"size": 320, **options})
    errors, with_lost = (
        np.array([frame for video in videos.values() for frame in video[name]], float) for name in _ERRORS
    )
    result = {
        "pck": pck(errors) if errors.size else None,
        "pck_with_lost": pck(with_lost, count_lost=True) if errors.size else None,
        "videos": len(videos),
        "joints": errors.size,
        "lost": int(np.isnan(errors).sum()),
        "skipped": skipped,
    }
    write_json(out / "scores.json", result)
    return result
