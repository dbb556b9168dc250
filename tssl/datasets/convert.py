"""Convert official annotations to a dataset table, for `tssl dataset`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tssl._core.artefact import PathLike, check_replaceable, write_file
from tssl._core.errors import SettingError, TsslError, check_choice, check_range
from tssl._core.progress import SILENT, Progress
from tssl.datasets import official
from tssl.datasets.events import boris, jigsaws
from tssl.datasets.official import Annotations
from tssl.datasets.table import Row, split_clash, table_bytes

READERS = official.READERS | {"jigsaws": jigsaws, "boris": boris}


@dataclass(frozen=True)
class DatasetTable:
    path: Path
    rows: list[Row]

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def splits(self) -> dict[str, int]:
        return dict(Counter(row.split for row in self.rows))

    @property
    def labels(self) -> list[str]:
        return sorted({label for row in self.rows for label in row.label.split("|")} - {""})


def make_table(
    name: str,
    annotations: PathLike,
    out: PathLike,
    *,
    split: int = 1,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> DatasetTable:
    """Write the table of a data set. A different file at `out` is replaced only with `overwrite`."""
    name, path, out = name.lower().replace("_", "-"), Path(annotations), Path(out)
    check_choice("the data set", name, tuple(READERS))
    check_range("split", split, 1, 3)
    if split != 1 and name not in ("ucf101", "hmdb51", "jhmdb"):
        raise SettingError(f"{name} has one split; leave --split out")
    if not path.exists():
        raise TsslError(f"{path} does not exist; give the folder of the official annotations")
    rows: dict[tuple[str, float | None], Row] = {}
    for row in READERS[name](Annotations(path, split)):
        if (other := rows.setdefault((row.video, row.start), row)) != row:
            clash = split_clash(other, row) or "listed with two labels"
            raise TsslError(f"{path}: {row.video} is {clash}; keep one")
    if not rows:
        raise TsslError(f"{path} names no video of {name}; check the data set's name and the path")
    ordered = sorted(rows.values(), key=lambda row: (row.split != "train", row.split, row.video, row.span))
    table = DatasetTable(out, ordered)
    text = table_bytes([replace(row, group=row.group or row.video * (not row.split)) for row in ordered])
    check_replaceable(out, overwrite, text)
    write_file(out, text)
    if len(table.splits) == 1 and table.rows[0].split:
        progress.note(f"{path} has only {table.rows[0].split} rows; evaluation needs train, and test or val.")
    return table
