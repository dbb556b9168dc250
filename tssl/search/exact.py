"""Exact cosine search through FAISS."""

from typing import Any

import faiss
import numpy as np

_MAX_GPU_K = 2048
_MIN_GPU_PAIRS = 5_000_000  # less than this is done on a CPU before CUDA has started


class ExactSearch:
    """Inner products of unit vectors. The index moves to the GPUs once there is work enough for them."""

    def __init__(self, index: Any) -> None:
        self.index = index
        self._on_gpu: Any = None
        self._pairs = 0

    @classmethod
    def over(cls, vectors: np.ndarray) -> "ExactSearch":
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(np.ascontiguousarray(vectors, np.float32))
        return cls(index)

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """(scores, rows), each [query, min(k, size)], best first."""
        k = min(k, self.index.ntotal)  # FAISS would pad with -1
        self._pairs += len(queries) * self.index.ntotal
        index = self.index
        if self._pairs >= _MIN_GPU_PAIRS and k <= _MAX_GPU_K and faiss.get_num_gpus():
            if self._on_gpu is None:
                self._on_gpu = faiss.index_cpu_to_all_gpus(index)
            index = self._on_gpu
        return index.search(np.ascontiguousarray(queries, np.float32), k)
