"""Read the annotation files of public data sets as rows of a table."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tssl._core.errors import TsslError
from tssl._core.text import read_text
from tssl.datasets.sheet import column_rows
from tssl.datasets.table import Row
from tssl.video.sources import find_videos, has_video_suffix

NTU_TRAIN_PEOPLE = frozenset([1, 2, 4, 5, 8, 9, *range(13, 20), 25, 27, 28, 31, 34, 35, 38])
_SPLIT_WORD = re.compile("(?<![a-z])(train|val|test)")
_SPLIT_FOLDER = re.compile("(train|val|test)(ing|id|idation)?")


@dataclass(frozen=True)
class Annotations:
    """The annotations are one file, or a folder that holds the files at any depth."""

    path: Path
    split: int

    def files(self, pattern: str, example: str) -> list[Path]:
        everything = sorted(self.path.rglob("*.*")) if self.path.is_dir() else [self.path]
        found = [p for p in everything if re.fullmatch(pattern, p.name, re.IGNORECASE) and p.name[0] != "."]
        if not found:
            raise TsslError(
                f"{self.path} has no file such as {example}; give the official annotations' folder"
            )
        return found

    def names(self) -> list[str]:
        """Return the ids of a folder's videos or, if there are none, the names that its text files list."""
        lists = [self.path] if self.path.is_file() else sorted(self.path.glob("*.txt"))
        listed = [line for path in lists for _, line in _lines(path)]
        try:
            return listed if self.path.is_file() else [source.id for source in find_videos(self.path)]
        except TsslError:
            if not listed:
                raise
            return listed


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return ((number, line) for number, line in lines if line)


def matching_lines(path: Path, pattern: str, example: str) -> Iterator[re.Match[str]]:
    for number, line in _lines(path):
        found = re.fullmatch(pattern, line.replace("\\", "/"))
        if line.startswith("# ") or (line[0] == "#" and not found):  # some of HMDB51's names start with #
            continue
        if not found:
            raise TsslError(f"{path}, line {number}: expected a line such as {example!r}; correct it")
        yield found


def _split_of(path: Path) -> str:
    """Return the last of train, val and test in a file's name, or train if there is none."""
    return ["train", *_SPLIT_WORD.findall(path.stem.lower())][-1]


def _records(path: Path, *columns: str) -> Iterator[list[str]]:
    """Yield these columns of each row of a CSV, or these keys of each entry of a JSON list."""
    if path.suffix.lower() == ".csv":
        for line, cells in column_rows(path, columns):
            if missing := [name for name in columns if name not in cells]:
                raise TsslError(
                    f"{path}, line {line}: there is no `{missing[0]}` column; use the official file"
                )
            if empty := [name for name in columns if not cells[name] and name != "actions"]:
                raise TsslError(f"{path}, line {line}: `{empty[0]}` is empty; fill it in or delete the row")
            yield [cells[name] for name in columns]
        return
    try:
        entries: Any = json.loads(read_text(path))
        yield from [[str(entry[name]) for name in columns] for entry in entries]
    except ValueError, KeyError, TypeError:
        keys = " and ".join(columns)
        raise TsslError(f"{path} is not a JSON list with {keys}; download it again") from None


def _clip_name(path: Path, video: str, start: str, end: str) -> str:
    """Name a clip as the official download scripts of Kinetics and HVU do."""
    try:
        return f"{video}_{int(float(start)):06}_{int(float(end)):06}.mp4"
    except ValueError, OverflowError:
        raise TsslError(f"{path}: the times of {video} are not numbers; use the official file") from None


def ucf101(source: Annotations) -> Iterator[Row]:
    pattern = r"(([^/]+)/\S+_g\d+)_c\d+\.\w+(?=\s|$)(\s+\d+)?"
    for path in source.files(rf"(train|test)list0?{source.split}\.txt", f"trainlist{source.split:02}.txt"):
        for found in matching_lines(path, pattern, "Archery/v_Archery_g08_c01.avi 3"):
            yield Row(found[0].split()[0], found[2], _split_of(path), found[1])


def hmdb51(source: Annotations) -> Iterator[Row]:
    """Read HMDB51 or JHMDB. A clip's name is made of its source video's name, its class and five tags."""
    for path in source.files(rf".+_test_split{source.split}\.txt", f"run_test_split{source.split}.txt"):
        label = path.name.lower().rpartition("_test_split")[0]
        for video, code in (
            found.groups() for found in matching_lines(path, r"(.+?)\s+([012])", "clip.avi 1")
        ):
            if code != "0":
                origin = re.sub(rf"_{re.escape(label)}(_[^_]+){{6}}$", "", video)
                yield Row(f"{label}/{video}", label, "train" if code == "1" else "test", f"{label}/{origin}")


def kinetics400(source: Annotations) -> Iterator[Row]:
    """Read the train and validation files. Results are reported on validation, so the test file is unused."""
    for path in source.files(r"(.*[^a-z])?(train|val).*\.csv", "train.csv"):
        for label, video, start, end in _records(path, "label", "youtube_id", "time_start", "time_end"):
            yield Row(_clip_name(path, video, start, end), label, _split_of(path), video)


def ssv2(source: Annotations) -> Iterator[Row]:
    for path in source.files(r"(.*[^a-z])?(train|val).*\.json", "train.json"):
        for video, template in _records(path, "id", "template"):
            yield Row(f"{video}.webm", re.sub(r"[\[\]]", "", template), _split_of(path))


def diving48(source: Annotations) -> Iterator[Row]:
    files = source.files(r".*(train|test)\.json", "Diving48_V2_train.json")
    for path in [path for path in files if "v2" in path.name.lower()] or files:  # V2 corrects V1's labels
        for video, label in _records(path, "vid_name", "label"):
            yield Row(f"{video}.mp4", label, _split_of(path), video.rpartition("_")[0])


def charades(source: Annotations) -> Iterator[Row]:
    for path in source.files(r".*(train|test)\.csv", "Charades_v1_train.csv"):
        for video, subject, actions in _records(path, "id", "subject", "actions"):
            labels = sorted(set(re.findall(r"c\d{3}", actions)))
            yield Row(f"{video}.mp4", "|".join(labels), _split_of(path), subject)


def hvu(source: Annotations) -> Iterator[Row]:
    folder = Annotations(source.path if source.path.is_dir() else source.path.parent, source.split)
    kinds = folder.files(r".*categories.*\.csv", "HVU_Tags_Categories_V1.0.csv")[0]
    categories: dict[str, list[str]] = {}
    for tag, category in _records(kinds, "tag", "category"):
        categories.setdefault(tag, []).append(category)
    for path in source.files(r"(.*[^a-z])?(train|val).*\.csv", "HVU_Train_V1.0.csv"):
        for tags, video, start, end in _records(path, "tags", "youtube_id", "time_start", "time_end"):
            if unknown := [tag for tag in tags.split("|") if tag not in categories]:
                raise TsslError(f"{path}: the tag {unknown[0]!r} is not in {kinds}; use files of one version")
            labels = sorted({f"{category}:{tag}" for tag in tags.split("|") for category in categories[tag]})
            yield Row(_clip_name(path, video, start, end), "|".join(labels), _split_of(path), video)


def ntu60(source: Annotations) -> Iterator[Row]:
    """Read the cross-subject split, and pass over the actions that NTU120 added."""
    for name in source.names():
        if (found := re.search(r"S\d{3}C\d{3}P(\d{3})R\d{3}(A(\d{3}))", name)) and int(found[3]) <= 60:
            video = name if "_rgb" in name or has_video_suffix(name) else f"{found[0]}_rgb.avi"
            split = "train" if int(found[1]) in NTU_TRAIN_PEOPLE else "test"
            yield Row(video, found[2], split, f"P{found[1]}")


def casia_b(source: Annotations) -> Iterator[Row]:
    """Read the 50 test people. Their gallery walks become train rows, and their query walks test rows."""
    for name in source.names():
        if (found := re.search(r"(\d{3})[-/](nm|bg|cl)[-/](\d\d)[-/](\d{3})", name)) and int(found[1]) >= 75:
            person, condition, walk, view = found.groups()
            split = "train" if condition == "nm" and int(walk) <= 4 else "test"
            yield Row(name, person, split, f"{person}-{condition}-{walk}", f"{condition}/{view}")


def folders(source: Annotations) -> Iterator[Row]:
    """Read labels from paths of the form CLASS/video or SPLIT/CLASS/video."""
    videos = [video.id for video in find_videos(source.path)]
    levels = {video.partition("/")[0] for video in videos}
    splits = {level: found[1] for level in levels if (found := _SPLIT_FOLDER.fullmatch(level.lower()))}
    if splits and (others := levels - splits.keys()):
        raise TsslError(
            f"{source.path} has {min(others)} beside its split folders; move it into one, or away"
        )
    for video in videos:
        parts = video.split("/")[bool(splits) :]
        if len(parts) < 2:
            raise TsslError(f"{source.path / video} is in no class's folder; move it into one")
        yield Row(video, parts[0], splits.get(video.partition("/")[0], ""))


def listed(source: Annotations) -> Iterator[Row]:
    """Read MMAction2's or VideoMAE's lists. A line has a path, a frame count for a folder, and labels."""
    pattern = r".*" if source.path.is_file() else r"(.*[^a-z])?(train|val|test).*\.(txt|csv)"
    for path in source.files(pattern, "train.txt"):
        labels: dict[str, list[str]] = {}
        several = False
        for found in matching_lines(path, r"(.+?)((?:[\s,;]+\d+)+)", "clip.mp4 3"):
            video, numbers = found[1].strip('"'), re.findall(r"\d+", found[2])
            is_frames = not has_video_suffix(video) and len(numbers) > 1
            several |= len(numbers[is_frames:]) > 1
            labels.setdefault(video, []).extend(numbers[is_frames:])
        for video, own in labels.items():
            own = list(dict.fromkeys(own))
            yield from (Row(video, label, _split_of(path)) for label in (["|".join(own)] if several else own))


READERS: dict[str, Callable[[Annotations], Iterator[Row]]] = {
    "ucf101": ucf101,
    "hmdb51": hmdb51,
    "jhmdb": hmdb51,
    "kinetics400": kinetics400,
    "ssv2": ssv2,
    "ntu60": ntu60,
    "charades": charades,
    "hvu": hvu,
    "casia-b": casia_b,
    "diving48": diving48,
    "folders": folders,
    "list": listed,
}
