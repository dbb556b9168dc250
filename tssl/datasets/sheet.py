"""Read a CSV as people save it: with any usual separator, a title above the header, and empty rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tssl._core.errors import TsslError
from tssl._core.text import FORMULA_SIGNS, read_text

_HEADER_LINES = 50
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OTHER_NAMES = {
    "video": "filename file_name file path filepath file_path "
    "video_id videoid video_name video_path video_file clip",
    "label": "class class_name classname category action activity behavior behaviour label_name labels",
    "split": "subset set partition",
    "start": "start_time start_s start_sec start_seconds onset",
    "end": "end_time end_s end_sec end_seconds stop stop_time offset",
}


def _known_names(path: Path, header: list[str]) -> list[str]:
    """Return a dataset table's column names. One that is lacking may stand there under a usual other name."""
    names = [cell.strip().lower() for cell in header]
    plain = [re.sub(r"\W+", "_", name).strip("_") for name in names]
    lacking = {name: others.split() for name, others in _OTHER_NAMES.items() if name not in names}
    aliases = {
        name: [n for n, typed in enumerate(plain) if typed in others] for name, others in lacking.items()
    }
    if {"video", "group"}.issubset(names):  # such a table is whole, so a `set` there means something else
        aliases.pop("split", None)
    # In a table of clips, which has splits or groups, such times say where each was cut from its source.
    if (
        aliases.get("split")
        or {"split", "group"}.intersection(names)
        or [] in (aliases.get("start"), aliases.get("end"))
    ):
        aliases |= {"start": [], "end": []}
    for name, found in aliases.items():
        if len(found) > 1:
            first, second = (header[n].strip() for n in found[:2])
            raise TsslError(
                f"{path}: both `{first}` and `{second}` could be the {name}; rename the right one to `{name}`"
            )
        for n in found:
            names[n] = name
    return names


def read_sheet_text(path: Path) -> str:
    if path.suffix.lower() in _SPREADSHEETS:
        raise TsslError(
            f'{path} is a spreadsheet, and tssl reads CSV; save its sheet as "CSV UTF-8", and give that'
        )
    return read_text(path)


def clean_cell(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell.strip())
    return cell[1:] if cell[:1] == "'" and cell[1:2] in FORMULA_SIGNS else cell  # undoes `inert`


class Sheet(NamedTuple):
    """A sheet is a CSV as it was typed."""

    path: Path
    title: list[str]  # the lines above the header
    header: list[str]
    separator: str
    body: list[str]  # its lines
    takes_other_names: bool = False

    @classmethod
    def of(cls, path: Path, text: str, columns: Sequence[str]) -> Sheet:
        """The header is the first line that has `columns[0]`."""
        lines = io.StringIO(text).readlines()
        # A title may hold such a word as "file", so other names count only if no line has the right one.
        heads = list(product(enumerate(lines[:_HEADER_LINES]), ",;\t|"))
        for strict in (True, False) if columns[0] == "video" else (True,):
            for (skipped, line), separator in heads:
                _, header = next(cls(path, [], [], separator, [line]).records(), (0, []))
                found = cls(path, lines[:skipped], header, separator, lines[skipped + 1 :], not strict)
                if (
                    columns[0] in (names := found.names)
                    and sum(map(bool, names)) > 1
                    and (strict or len({*names} & {*columns}) > 1)
                ):
                    return found._replace(takes_other_names=columns[0] == "video")
        first = next((line.strip()[:60] for line in lines if line.strip()), "")
        raise TsslError(
            f"{path} has no header with a `{columns[0]}` column{first and f', and starts with {first!r}'}; "
            f"start it with {','.join(columns[:3])}"
        )

    @property
    def names(self) -> list[str]:
        if self.takes_other_names:
            return _known_names(self.path, self.header)
        return [cell.strip().lower() for cell in self.header]

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record's last line number, and its cells as they stand."""
        reader = csv.reader(self.body, delimiter=self.separator, skipinitialspace=True)
        try:
            yield from ((len(self.title) + 1 + reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            cause = f"is not valid CSV ({error}); look for a quote that is not closed"
            raise TsslError(f"{self.path} {cause}") from None

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number and its known columns."""
        path, header, separator = self.path, self.names, self.separator
        if repeated := [name for name in columns if header.count(name) > 1]:
            raise TsslError(f"{path} has two `{repeated[0]}` columns; keep one")
        indices = {name: header.index(name) for name in columns if name in header}
        for line, raw in self.records():
            cells = list(map(clean_cell, raw))
            if any("\n" in cells[index] for index in indices.values() if index < len(cells)):
                cause = "a value spans lines; look for a quote that is not closed"
                raise TsslError(f"{path}, before line {line + 1}: {cause}")
            if any(cells[len(header) :]):
                cause = f"more cells than the header has; quote values that hold {separator!r}"
                raise TsslError(f"{path}, line {line}: {cause}")
            cells += [""] * (len(header) - len(cells))
            row = {name: cells[index] for name, index in indices.items()}
            if separator != ",":  # such files come from places that write a decimal comma
                row |= {name: row[name].replace(",", ".") for name in row.keys() & {"start", "end"}}
            if any(row.values()) and any(
                row[name].lower() != self.header[n].strip().lower() for name, n in indices.items()
            ):  # no header
                yield line, row


def column_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    return Sheet.of(path, read_sheet_text(path), columns).rows(columns)
