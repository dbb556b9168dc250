"""Every model gives its labels in this one form."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tssl.datasets.table import Row

_LEAST_SURE = 5


@dataclass(frozen=True)
class Predictions:
    rows: list[Row]  # a label and its probability, for each video or for each interval
    skipped: dict[str, str]  # video id to cause
    chances: dict[str, dict[str, float]] = field(default_factory=dict)  # of whole videos' labels, best first

    @classmethod
    def of_videos(
        cls, found: dict[str, np.ndarray], labels: list[str], multi_label: bool, skipped: dict[str, str]
    ) -> Self:
        """Take each video's [class] probabilities. Of several labels, the least certain gives the score."""
        chances = {v: {labels[c]: float(row[c]) for c in np.argsort(-row)} for v, row in found.items()}
        rows = []
        for video, ranked in chances.items():
            label, score = next(iter(ranked.items()))
            if multi_label:
                label = "|".join(label for label, chance in ranked.items() if chance > 0.5)
                score = min(max(chance, 1 - chance) for chance in ranked.values())
            rows.append(Row(video, label, score=score))
        return cls(rows, skipped, chances)

    @property
    def least_sure(self) -> list[Row]:
        """Return the rows that are most worth checking."""
        return sorted(self.rows, key=lambda row: row.score or 0)[:_LEAST_SURE]
