"""An outcome records which queries a feature gets right. Scores and intervals follow from that."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tssl.datasets.protocol import Protocol
from tssl.evaluation.gait import gait_scores
from tssl.features.fusion import Mix, fuse
from tssl.features.spans import Components
from tssl.labelling.probe import VideoProbe
from tssl.metrics import classification as metrics
from tssl.search.store import VectorStore

KS = (1, 5, 10)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Outcome:
    """Each array has a row for each of `protocol.query_indices`."""

    protocol: Protocol
    hits: dict[str, np.ndarray]  # by metric
    class_scores: np.ndarray  # [query, class]: the linear probe's scores
    gait: dict[str, dict[str, float]] | None

    @classmethod
    def of(cls, components: Components, mix: Mix, protocol: Protocol, device: torch.device = _CPU) -> Outcome:
        """Score one feature. Each fold fits its scaling and its probe on its own gallery."""
        truth = protocol.labels[1]
        rows, folds, gait = np.array(protocol.rows), [], None
        for gallery, is_query in protocol.folds:
            vectors = fuse(components, mix, gallery)
            known, queries = vectors[gallery], vectors[is_query]
            labels, right = truth[gallery], truth[is_query]
            cosines, near = VectorStore.over(known, str(device)).search(queries, metrics.KNN_K)
            found = metrics.retrieval_hits(near, labels, right)
            probe = VideoProbe.train(components, mix, protocol, gallery, device)
            class_scores = probe({name: each[is_query] for name, each in components.items()})
            fold = {f"r{k}": found[:, :k][:, -1] for k in KS}
            fold |= {f"linear_top{k}": metrics.top_hits(class_scores, right, k) for k in (1, 5)}
            fold["knn_top1"] = metrics.top_hits(metrics.knn_votes(cosines, near, labels), right, 1)
            folds.append(fold | {"class_scores": class_scores})
            if len(protocol.folds) == 1 and all(row.gait for row in protocol.rows):
                gait = gait_scores(known, rows[gallery].tolist(), queries, rows[is_query].tolist())
        hits = {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}
        return cls(protocol, hits, hits.pop("class_scores"), gait)

    @cached_property
    def _truth(self) -> np.ndarray:
        return self.protocol.labels[1][self.protocol.query_indices]

    @cached_property
    def _precision(self) -> metrics.AveragePrecision:
        return metrics.AveragePrecision(self.class_scores, self._truth)

    @cached_property
    def _categories(self) -> np.ndarray:
        """Return what precedes the colon in each label. It is empty unless all have one, as in HVU."""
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

    @cached_property
    def groups(self) -> np.ndarray:
        return np.array([self.protocol.rows[row].group for row in self.protocol.query_indices])

    def mean(self, metric: str, times: np.ndarray) -> float:
        """Return a score in which each query counts so many `times`."""
        return 100 * self.hits[metric] @ times / times.sum()

    def intervals(self) -> dict[str, list[float]]:
        groups, hits = self.groups, 100.0 * np.stack(list(self.hits.values()))
        found = metrics.interval(lambda weights: hits @ weights / weights.sum(), groups, len(groups))
        intervals = dict(zip(self.hits, found.tolist(), strict=True))
        if self.protocol.labels[2]:
            cells = self.class_scores.size + 1000 * self.class_scores.shape[1]
            intervals["map"] = metrics.interval(self._map, groups, cells).tolist()
        return intervals

    def by_class(self) -> dict[str, dict[str, Any]]:
        """Return the scores of each class that has a query."""
        labels, _, multi_label = self.protocol.labels
        precisions = self._precision() if multi_label else None
        found = {}
        for column in np.flatnonzero(self._truth.any(axis=0)):
            own = self._truth[:, column]
            scores = {name: 100 * float(self.hits[name][own].mean()) for name in ("r1", "linear_top1")}
            scores = scores if precisions is None else {"ap": float(precisions[column])}
            found[labels[column]] = {"queries": int(own.sum())} | scores
        return found

    def confusion(self) -> list[list[int]]:
        """Return the counts as [true class][the probe's class], in the order of the sorted labels."""
        matrix = np.zeros((self._truth.shape[1],) * 2, int)
        np.add.at(matrix, (self._truth.argmax(axis=1), self.class_scores.argmax(axis=1)), 1)
        return matrix.tolist()
