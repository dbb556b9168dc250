"""Read the lists, tables and settings that users write, and format text for them."""

from pathlib import Path

from tssl._core.errors import TsslError

MAX_TEXT_BYTES = 2**30
FORMULA_SIGNS = tuple("=+-@")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise TsslError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; check the path")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise TsslError(f"{path} is over the limit of 1 GiB for a text file; split it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TsslError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def inert(cell: str) -> str:
    """Escape a CSV cell that starts like a formula, so that a spreadsheet shows it and does not run it."""
    return f"'{cell}" if cell.lstrip()[:1] in FORMULA_SIGNS else cell


def some(names: list[str], most: int = 3) -> str:
    """List the first few names for a message."""
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)
