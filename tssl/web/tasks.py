"""These are the page's slow jobs. Each calls the library as a command does, and stores what it finds."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import claim_folder, new_file, write_json
from tssl._core.errors import TsslError
from tssl._core.progress import Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.search.index import VideoIndex


@dataclass(frozen=True)
class Places:
    index: Path
    cache: Path | None
    table: Path
    folder: Path  # for all that can be made again
    key: str  # a fingerprint of the index's contents

    def result(self, name: str, suffix: str = ".json") -> Path:
        return self.folder / f"{name}-{self.key}{suffix}"

    def open_cache(self) -> FeatureCache:
        if self.cache is None:
            raise TsslError(f"this needs the cache of {self.index}; start `tssl serve` with --cache")
        return FeatureCache.open(self.cache)

    def claim(self, name: str) -> None:
        """Make the folder, and delete the results of this name that are of an older index."""
        claim_folder(self.folder, "workbench")
        for path in self.folder.glob(f"{name}-{'[0-9a-f]' * 16}.*"):
            if self.key not in path.name:
                path.unlink(missing_ok=True)


@cache
def _index(path: Path) -> VideoIndex:
    return VideoIndex.open(path)


def _plain(rows: list[Row]) -> list[list[Any]]:
    return [[row.video, row.label, row.start, row.end, row.score] for row in rows]


def rows_of(stored: list[list[Any]]) -> list[Row]:
    return [
        Row(video, label, start=start, end=end, score=score) for video, label, start, end, score in stored
    ]


def prepare(progress: Progress) -> None:
    """Import what `fit` needs while the user is still marking."""
    import tssl.labelling.suggest  # noqa: F401


def fit(places: Places, background: bool, progress: Progress) -> None:
    from tssl.labelling.suggest import suggest

    cache, model = places.open_cache(), places.folder / "model"
    places.claim("fit")
    rows = suggest(_index(places.index), cache, places.table, model, background, progress)
    write_json(places.result("fit"), _plain(sorted(rows, key=lambda row: row.score or 0)), indent=None)


def discover(places: Places, progress: Progress) -> None:
    from tssl.report.discover import discover

    cache, head = places.open_cache(), _index(places.index).head_folder
    places.claim("discover")
    found = discover(cache, places.folder / "discovery", head, progress=progress)
    write_json(places.result("discover"), _plain(found.phases), indent=None)


def duplicates(places: Places, progress: Progress) -> None:
    from tssl.search.duplicates import find_duplicates

    cache = places.open_cache()
    places.claim("duplicates")
    write_json(
        places.result("duplicates"), list(map(vars, find_duplicates(cache, parts=True, progress=progress)))
    )


def atlas(places: Places, progress: Progress) -> None:
    """Store float32 rows of x, y, cluster and oddness, which the page reads as they are."""
    from tssl.labelling.atlas import make_atlas

    places.claim("map")
    made = make_atlas(_index(places.index), progress)
    with new_file(places.result("map", ".bin")) as file:
        np.column_stack(made).astype("<f4").tofile(file)


def clips(places: Places, paths: dict[str, Path], rows: list[Row], name: str, progress: Progress) -> Any:
    from tssl.extraction.cut import cut_rows

    places.claim("clips")
    made = cut_rows(paths, rows, places.folder / name, "the list", progress)
    return {"folder": str(made.path), "clips": len(made.rows), "skipped": len(made.skipped)}
