"""What one feature gets right for each query, and the scores, intervals and breakdowns that follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tssl.evaluation.gait import gait_scores
from tssl.evaluation.probe import probe_scores
from tssl.evaluation.protocol import Protocol
from tssl.features.fusion import Mix, fuse
from tssl.features.readout import Components
from tssl.metrics import classification as metrics
from tssl.search.store import VectorStore

KS = (1, 5, 10)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Outcome:
    """Each array has a row for each of `protocol.asked`."""

    protocol: Protocol
    hits: dict[str, np.ndarray]  # by metric
    probed: np.ndarray  # [query, class]: the linear probe's scores
    gait: dict[str, dict[str, float]] | None

    @classmethod
    def of(cls, components: Components, mix: Mix, protocol: Protocol, device: torch.device = _CPU) -> Outcome:
        """Each fold fits everything on its own gallery."""
        _, truth, multi_label = protocol.labels
        rows, groups = np.array(protocol.rows), np.array([row.group for row in protocol.rows])
        folds, gait = [], None
        for gallery, asked in protocol.folds:
            vectors = fuse(components, mix, gallery)
            known, queries, labels, right = vectors[gallery], vectors[asked], truth[gallery], truth[asked]
            cosines, near = VectorStore.over(known).search(queries, metrics.KNN_K)
            found = metrics.retrieval_hits(near, labels, right)
            probed = probe_scores(known, labels, groups[gallery].tolist(), queries, multi_label, device)
            fold = {f"r{k}": found[:, :k][:, -1] for k in KS}
            fold |= {f"linear_top{k}": metrics.top_hits(probed, right, k) for k in (1, 5)}
            fold["knn_top1"] = metrics.top_hits(metrics.knn_votes(cosines, near, labels), right, 1)
            folds.append(fold | {"probed": probed})
            if len(protocol.folds) == 1 and all(row.gait for row in protocol.rows):
                gait = gait_scores(known, rows[gallery].tolist(), queries, rows[asked].tolist())
        hits = {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}
        return cls(protocol, hits, hits.pop("probed"), gait)

    @cached_property
    def _truth(self) -> np.ndarray:
        return self.protocol.labels[1][self.protocol.asked]

    @cached_property
    def _precision(self) -> metrics.AveragePrecision:
        return metrics.AveragePrecision(self.probed, self._truth)

    @cached_property
    def _categories(self) -> np.ndarray:
        """[class]: what stands before the colon, if every label has one, as HVU's do."""
        labels = self.protocol.labels[0]
        categorised = all(":" in label for label in labels)
        return np.array([label.partition(":")[0] * categorised for label in labels])

    def _by_category(self, weights: np.ndarray | None = None) -> dict[str, float]:
        precisions, categories = self._precision(weights), self._categories
        scored = np.unique(categories[~np.isnan(precisions)]).tolist()
        return {category: metrics.mean_of_known(precisions[categories == category]) for category in scored}

    def _map(self, weights: np.ndarray | None = None) -> float:
        return metrics.mean_of_known(np.array(list(self._by_category(weights).values())))

    def scores(self) -> dict[str, float]:
        scores = {name: 100 * float(hits.mean()) for name, hits in self.hits.items()}
        if self.protocol.labels[2]:
            scores["map"] = self._map()
            scores |= {f"map_{name}": score for name, score in self._by_category().items() if name}
        if self.gait:
            scores |= {f"gait_{name}": score for name, score in self.gait["other_views"].items()}
            scores |= {f"gait_{name}_all_views": score for name, score in self.gait["all_views"].items()}
        return scores

    def intervals(self) -> dict[str, list[float]]:
        groups = np.array([self.protocol.rows[row].group for row in self.protocol.asked])
        hits = 100.0 * np.stack(list(self.hits.values()))
        found = metrics.interval(lambda weights: hits @ weights / weights.sum(), groups, len(groups))
        intervals = dict(zip(self.hits, found.tolist(), strict=True))
        if self.protocol.labels[2]:
            cells = self.probed.size + 1000 * self.probed.shape[1]
            intervals["map"] = metrics.interval(self._map, groups, cells).tolist()
        return intervals

    def by_class(self) -> dict[str, dict[str, Any]]:
        """For the classes that have a query."""
        labels, _, multi_label = self.protocol.labels
        precisions = self._precision() if multi_label else None
        found = {}
        for column in np.flatnonzero(self._truth.any(axis=0)):
            own = self._truth[:, column]
            scores = {name: 100 * float(self.hits[name][own].mean()) for name in ("r1", "linear_top1")}
            found[labels[column]] = {"queries": int(own.sum())} | (
                scores if precisions is None else {"ap": float(precisions[column])}
            )
        return found

    def confusion(self) -> list[list[int]]:
        """[true class][the probe's class], in the order of the sorted labels."""
        matrix = np.zeros((self._truth.shape[1],) * 2, int)
        np.add.at(matrix, (self._truth.argmax(axis=1), self.probed.argmax(axis=1)), 1)
        return matrix.tolist()
