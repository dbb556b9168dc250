"""Read a CSV as people save it: with any usual separator, a title above the header, and empty rows."""

import csv
import io
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tssl._core.errors import TsslError
from tssl._core.text import FORMULA_SIGNS, read_text

_HEADER_LINES = 50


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

    @classmethod
    def of(cls, path: Path, text: str, columns: Sequence[str]) -> Sheet:
        """The header is the first line that has `columns[0]`."""
        lines = io.StringIO(text).readlines()
        for (skipped, line), separator in product(enumerate(lines[:_HEADER_LINES]), ",;\t|"):
            _, header = next(cls(path, [], [], separator, [line]).records(), (0, []))
            found = cls(path, lines[:skipped], header, separator, lines[skipped + 1 :])
            if columns[0] in found.names and sum(map(bool, found.names)) > 1:
                return found
        raise TsslError(
            f"{path} has no header with a `{columns[0]}` column; start it with {','.join(columns[:3])}"
        )

    @property
    def names(self) -> list[str]:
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
            if any(row.values()) and any(value.lower() != name for name, value in row.items()):  # no header
                yield line, row


def column_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    return Sheet.of(path, read_text(path), columns).rows(columns)
