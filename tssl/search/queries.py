"""These types say what a search is asked."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from tssl._core.artefact import PathLike
from tssl._core.errors import SettingError


@dataclass(frozen=True)
class Query:
    """A query is an indexed id or the path of a video or an image. A video may have a range in seconds."""

    source: PathLike
    start: float | None = None
    end: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.span[0] < self.span[1]:
            raise SettingError(f"a time range needs 0 <= start < end; got {self.start} to {self.end}")

    @classmethod
    def of(cls, query: PathLike | Query) -> Query:
        return query if isinstance(query, Query) else cls(query)

    @classmethod
    def listed(cls, queries: Examples) -> list[Query]:
        return list(map(cls.of, [queries] if isinstance(queries, str | os.PathLike | Query) else queries))

    @property
    def span(self) -> tuple[float, float]:
        return self.start or 0.0, math.inf if self.end is None else self.end

    @property
    def ranged(self) -> bool:
        return (self.start, self.end) != (None, None)


type Examples = PathLike | Query | Sequence[PathLike | Query]


class SearchOptions(TypedDict, total=False):
    """`VideoIndex.retrieve_many` says what these mean."""

    like: Examples
    unlike: Examples
    within: str | None
    moments: bool | None
    motion: float | None
