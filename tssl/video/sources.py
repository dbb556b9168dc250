"""Find the videos in the folder, file or list that the user names, and give each an id."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tssl._core.artefact import PathLike, file_digest
from tssl._core.errors import TsslError
from tssl._core.text import read_text

VIDEO_SUFFIXES = frozenset(
    [".3gp", ".asf", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"]
) | {".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
IMAGE_SUFFIXES = frozenset([".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"])
LIST_SUFFIXES = frozenset([".list", ".lst", ".txt"])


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


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def has_video_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in VIDEO_SUFFIXES


def is_image(path: Path) -> bool:
    return _suffix(path.name) in IMAGE_SUFFIXES and path.is_file()


def is_pictures(path: Path) -> bool:
    """Return whether a video is a folder of frames or a single image, and so needs no video decoder."""
    return path.is_dir() or is_image(path)


def _frame_names(names: Iterable[str]) -> list[str]:
    """Return the numbered images in numerical order: 2 comes before 10, and `cover.jpg` is left out."""
    frames = [n for n in names if _suffix(n) in IMAGE_SUFFIXES and n[0] != "." and re.search("[0-9]", n)]
    return sorted(frames, key=lambda n: re.sub("[0-9]+", lambda m: m[0].zfill(24), n.lower()))


def frame_files(folder: Path) -> list[Path]:
    return [folder / name for name in _frame_names(os.listdir(folder))]


def _walk(
    folder: Path, suffixes: frozenset[str] = VIDEO_SUFFIXES, above: frozenset[str] = frozenset()
) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # a symbolic link back up the tree
        return
    try:
        entries = sorted((e for e in os.scandir(folder) if e.name[0] != "."), key=lambda e: e.name)
    except PermissionError:
        yield folder  # so that it is reported as skipped, like any unreadable video
        return
    folders = [e.name for e in entries if os.path.isdir(e)]
    videos = [e.name for e in entries if _suffix(e.name) in suffixes and not os.path.isdir(e)]
    yield from (folder / name for name in videos)
    if not videos and not folders and len(_frame_names(e.name for e in entries)) > 1:
        yield folder
    for name in folders:
        yield from _walk(folder / name, suffixes, above | {real})


def _listed(list_file: Path) -> Iterator[Path]:
    for line in read_text(list_file).splitlines():
        line = line.strip()
        # If the line is no path as typed, drop UCF101's or MMAction2's labels, quotes and backslashes.
        cleaned = re.sub(r"([\s,;]+-?\d+)+$", "", line).strip("\"'").replace("\\", "/")
        name = line if os.path.exists(list_file.parent / line) else cleaned
        path = Path(os.path.normpath(list_file.parent / os.path.expanduser(name)))
        if not line or (line[0] == "#" and not os.path.exists(path)):  # some of HMDB51's names start with #
            continue
        yield from _walk(path) if path.is_dir() else [path]


def find_videos(videos: PathLike | list[Source]) -> list[Source]:
    """Return the videos under a folder, those in a list file, or the single one named.

    An id is the path relative to the folder (or the list's folder), or absolute if it lies outside.
    """
    if isinstance(videos, list):
        return videos
    path = Path(os.path.abspath(videos))
    if not path.exists():
        raise TsslError(f"{videos} does not exist; give a folder of videos, a video, or a list file")
    if path.is_dir():
        found = list(_walk(path))
        root = path.parent if found == [path] else path
    else:
        root, found = path.parent, list(_listed(path)) if _suffix(path.name) in LIST_SUFFIXES else [path]
    if not found:
        raise TsslError(
            f"{videos} holds no videos; expected files such as .mp4 or .avi, or folders of numbered images"
        )
    prefix = os.path.join(root, "")
    return [Source(str(file).removeprefix(prefix), file) for file in dict.fromkeys(found)]


def find_images(folder: PathLike) -> list[Source]:
    """Return every image under a folder, each as a video of one frame."""
    root = Path(os.path.abspath(folder))
    found = _walk(root, IMAGE_SUFFIXES) if root.is_dir() else ()
    images = [Source(path.relative_to(root).as_posix(), path) for path in found]
    if not images:
        raise TsslError(f"{folder} is no folder of images; expected files such as .jpg or .png in it")
    return images
