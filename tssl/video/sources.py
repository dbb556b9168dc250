"""Find the videos in the folder, file or list that the user names, and give each an id."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tssl._core.artefact import PathLike, file_digest
from tssl._core.errors import TsslError, VideoError
from tssl._core.progress import SILENT, Progress
from tssl._core.text import read_text, some

_CONTAINERS = "3g2 3gp asf avi dav divx dv f4v flv gif ivf m2t m2ts m4v mkv mov mp4 "
_CONTAINERS += "mpeg mpg mts mxf nut ogm ogv qt rm rmvb ts vob webm wmv y4m"
_RAW_STREAMS = "264 265 h264 h265 hevc m2v mjpeg mjpg"
VIDEO_SUFFIXES = frozenset(f".{name}" for name in f"{_CONTAINERS} {_RAW_STREAMS}".split())
IMAGE_SUFFIXES = frozenset([".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"])
LIST_SUFFIXES = frozenset([".list", ".lst", ".txt"])
_STRAY_IMAGES = 4  # no more than these, beside folders of frames, are figures and no video


@dataclass(frozen=True)
class Source:
    """A source is a video file or a folder of frames."""

    id: str
    path: Path

    def _files(self) -> list[Path]:
        return frame_files(self.path) if self.path.is_dir() else [self.path]

    def stamp(self) -> str:
        """Return the size and modification time, which are cheap to read and change when the video does."""
        stats = [file.stat() for file in self._files()]
        return f"{sum(s.st_size for s in stats)}:{sum(s.st_mtime_ns for s in stats)}"

    def digest(self) -> str:
        """Return a digest of the content, which is the same for a copy."""
        return hashlib.sha256("".join(map(file_digest, self._files())).encode()).hexdigest()[:16]


@contextmanager
def as_video_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VideoError(path, f"it cannot be read ({error.strerror}); check the path and rights") from None


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def has_video_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in VIDEO_SUFFIXES


def is_stack(path: Path) -> bool:
    """Return whether a file is a TIFF whose pages are frames. A smaller second page is a thumbnail."""
    if not _suffix(path.name).startswith(".tif"):
        return False
    from PIL import Image

    try:
        with Image.open(path) as image:
            size = image.size
            image.seek(1)
            return image.size == size
    except Exception:  # Pillow fails in many ways on a damaged file, which decoding will report
        return False


def is_image(path: Path) -> bool:
    return _suffix(path.name) in IMAGE_SUFFIXES and path.is_file() and not is_stack(path)


def is_pictures(path: Path) -> bool:
    """Return whether a video is a folder of frames, a stack or an image, and so needs no video decoder."""
    return path.is_dir() or (_suffix(path.name) in IMAGE_SUFFIXES and path.is_file())


def _frame_names(names: Iterable[str]) -> list[str]:
    """Return the numbered images in numerical order: 2 comes before 10, and `cover.jpg` is left out."""
    frames = [n for n in names if _suffix(n) in IMAGE_SUFFIXES and n[0] != "." and re.search("[0-9]", n)]
    return sorted(frames, key=lambda n: re.sub("[0-9]+", lambda m: m[0].zfill(24), n.lower()))


def frame_files(folder: Path) -> list[Path]:
    return [folder / name for name in _frame_names(os.listdir(folder))]


def _stacks(folder: Path, names: list[str]) -> list[str]:
    """Return the multi-page TIFFs among these files. A sample spares a folder of frames from being opened."""
    tiffs = [name for name in names if _suffix(name).startswith(".tif")]
    if not any(is_stack(folder / name) for name in tiffs[:: 1 + len(tiffs) // 16]):
        return []
    return [name for name in tiffs if is_stack(folder / name)]


def _walk(
    folder: Path,
    others: list[str],
    suffixes: frozenset[str] = VIDEO_SUFFIXES,
    above: frozenset[str] = frozenset(),
) -> list[Path]:
    """Return the videos in a folder, and add the paths of the files that are part of none to `others`."""
    real = os.path.realpath(folder)
    if real in above:  # a symbolic link back up the tree
        return []
    try:
        entries = sorted((e for e in os.scandir(folder) if e.name[0] != "."), key=lambda e: e.name)
    except PermissionError:
        return [folder]  # so that it is reported as skipped, like any unreadable video
    folders = dict.fromkeys(e.name for e in entries if os.path.isdir(e))
    files = [e.name for e in entries if e.name not in folders]
    taken = {name for name in files if _suffix(name) in suffixes} | set(_stacks(folder, files))
    found = [folder / name for name in files if name in taken]
    found += [path for name in folders for path in _walk(folder / name, others, suffixes, above | {real})]
    # Numbered images beside or above video files are their thumbnails.
    if len(frames := _frame_names(files)) > (_STRAY_IMAGES if found else 1) and all(map(Path.is_dir, found)):
        found, taken = [folder, *found], set(frames)
    others += (os.path.join(folder, name) for name in files if name not in taken)
    return found


def _listed(list_file: Path, others: list[str]) -> Iterator[Path]:
    for line in read_text(list_file).splitlines():
        line = line.strip()
        # If the line is no path as typed, drop UCF101's or MMAction2's labels, quotes and backslashes.
        cleaned = re.sub(r"([\s,;]+-?\d+)+$", "", line).strip("\"'").replace("\\", "/")
        name = line if os.path.exists(list_file.parent / line) else cleaned
        path = Path(os.path.normpath(list_file.parent / os.path.expanduser(name)))
        if not line or (line[0] == "#" and not os.path.exists(path)):  # some of HMDB51's names start with #
            continue
        yield from _walk(path, others) if path.is_dir() else [path]


def _summed_up(files: list[str]) -> str:
    kinds = Counter(_suffix(file) or "without extension" for file in files).most_common()
    return some([f"{count:,} {kind}" for kind, count in kinds], 8)


def find_videos(videos: PathLike | list[Source], progress: Progress = SILENT) -> list[Source]:
    """Return the videos under a folder, those in a list file, or the single one named. Note any other files.

    An id is the path relative to the folder (or the list's folder), or absolute if it lies outside.
    """
    if isinstance(videos, list):
        return videos
    path, others = Path(os.path.abspath(videos)), list[str]()
    if not path.exists():
        raise TsslError(f"{videos} does not exist; give a folder of videos, a video, or a list file")
    if path.is_dir():
        root, found = path, _walk(path, others)
    else:
        root, found = (
            path.parent,
            list(_listed(path, others)) if _suffix(path.name) in LIST_SUFFIXES else [path],
        )
    if not found:
        only = f", only other files ({_summed_up(others)})" if others else ""
        raise TsslError(
            f"{videos} holds no videos{only}; "
            "expected files such as .mp4 or .avi, or folders of numbered images"
        )
    if others:
        progress.note(
            f"Not taken for videos: {_summed_up(others)}, such as {others[0]}. "
            "A list file can name a video of any extension."
        )
    prefix = os.path.join(root, "")
    return [
        Source(file.name if file == path else str(file).removeprefix(prefix).replace(os.sep, "/"), file)
        for file in dict.fromkeys(found)
    ]


def find_images(folder: PathLike) -> list[Source]:
    """Return every image under a folder, each as a video of one frame."""
    root = Path(os.path.abspath(folder))
    found = _walk(root, [], IMAGE_SUFFIXES) if root.is_dir() else ()
    images = [Source(path.relative_to(root).as_posix(), path) for path in found]
    if not images:
        raise TsslError(f"{folder} is no folder of images; expected files such as .jpg or .png in it")
    return images
