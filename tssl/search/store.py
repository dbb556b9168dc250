"""FAISS holds vectors in numbered rows. It searches exactly, or by an inverted file tuned to a recall."""

import math
import subprocess
import sys
import threading
from ctypes.util import find_library
from functools import cache
from typing import Any

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist_sizes

MAX_EXACT = 20_000  # vectors; an exact search of this many takes about 10 ms
TRAINING_ROWS = 40_000
_MAX_GPU_K = 2048
_MIN_GPU_PAIRS = 100_000_000  # less than this is done on a CPU before CUDA has started
_TUNING_K, _BLOCK = 10, 16_384


_TRIAL = """
import faiss, numpy
index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), {}, faiss.IndexFlatIP(8))
index.add(vectors := numpy.eye(8, dtype="f4"))
assert index.search(vectors, 1)[1].ravel().tolist() == list(range(8))
"""


@cache
def _gpu_of(device: str) -> int | None:
    """Return the number of the device's GPU, if FAISS can use it.

    Another process tries it first, because FAISS aborts on a driver or an architecture that it lacks.
    """
    kind, _, number = device.partition(":")
    if kind not in ("auto", "cuda") or not (hasattr(faiss, "StandardGpuResources") and find_library("cuda")):
        return None
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _TRIAL.format(gpu := int(number or 0))], capture_output=True
    )
    return None if trial.returncode else gpu


class VectorStore:
    """A store searches by inner product. It moves to the GPU of `device` once there is enough work."""

    def __init__(self, index: Any, device: str = "cpu") -> None:
        self.index, self.device = index, device
        self._on_gpu: Any = None
        self._pairs = 0
        self._gpu_lock = threading.Lock()  # a GPU index serves one thread at a time
        if self.lists:
            index.parallel_mode = 2  # the cores share the lists, so that a single query uses them all

    @classmethod
    def over(cls, vectors: np.ndarray, device: str = "cpu") -> VectorStore:
        store = cls(faiss.IndexFlatIP(vectors.shape[1]), device)
        store.add(vectors)
        return store

    @classmethod
    def trained(cls, sample: np.ndarray, expected: int) -> VectorStore:
        """Return an empty 8-bit inverted file for about `expected` vectors like those of `sample`."""
        lists = max(1, min(round(math.sqrt(expected)), len(sample) // 39))  # FAISS wants 39 rows a list
        index: Any = faiss.index_factory(sample.shape[1], f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.train(sample)
        index.make_direct_map()
        return cls(index)

    def __len__(self) -> int:
        return self.index.ntotal

    @property
    def lists(self) -> int:
        """Return the number of inverted lists, which is 0 for an exact store."""
        return getattr(self.index, "nlist", 0)

    def add(self, vectors: np.ndarray) -> None:
        self.index.add(np.ascontiguousarray(vectors, np.float32))

    def keep(self, kept: np.ndarray) -> None:
        """Remove the rows where `kept` is False, and renumber the others without gaps."""
        if self.lists:
            self.index.make_direct_map(False)
        self.index.remove_ids(np.flatnonzero(~kept))
        if self.lists:
            rows, inverted = np.cumsum(kept) - 1, self.index.invlists
            for number, size in enumerate(get_invlist_sizes(inverted).tolist()):
                if size:
                    ids = faiss.rev_swig_ptr(inverted.get_ids(number), size)
                    ids[:] = rows[ids]
            self.index.make_direct_map()

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        return self.index.reconstruct_batch(np.ravel(rows)).reshape(*np.shape(rows), self.index.d)

    def _search_on(self, gpu: int, queries: np.ndarray, k: int, nprobe: int) -> tuple[np.ndarray, np.ndarray]:
        with self._gpu_lock:
            if self._on_gpu is None:
                self._on_gpu = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), gpu, self.index)
            if nprobe:
                faiss.GpuParameterSpace().set_index_parameter(self._on_gpu, "nprobe", nprobe)
            return self._on_gpu.search(queries, k)

    def search(self, queries: np.ndarray, k: int, nprobe: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return scores and rows, each [query, min(k, size)], best first. A row that is not found is -1."""
        queries, k = np.ascontiguousarray(queries, np.float32), min(k, len(self))
        nprobe = min(self.lists, max(nprobe, math.ceil(4 * k * self.lists / len(self))))
        self._pairs += len(queries) * len(self)
        pays = self._pairs >= _MIN_GPU_PAIRS and max(k, nprobe) <= _MAX_GPU_K
        if pays and (gpu := _gpu_of(self.device)) is not None:
            try:
                return self._search_on(gpu, queries, k, nprobe)
            except RuntimeError:  # its memory is full
                self.device, self._on_gpu = "cpu", None
        options = faiss.SearchParametersIVF()
        options.nprobe = nprobe
        return self.index.search(queries, k, params=options if nprobe else None)

    def scores(self, queries: np.ndarray) -> np.ndarray:
        """Return the [query, row] scores of all rows of an exact store."""
        found = self.index.range_search(np.ascontiguousarray(queries, np.float32), -math.inf)
        return found[1].reshape(len(queries), len(self))

    def tuned_nprobes(self, queries: np.ndarray, own: np.ndarray, recall: float) -> list[int]:
        """Return how many lists to search for each set of [set, query, dim]. `own` are the queries' rows.

        A true neighbour is found once its list is among those searched. That may cost a quarter of the
        neighbours that `recall` allows to be lost. The rest is left for quantisation and for other queries.
        """
        flat = queries.reshape(-1, self.index.d)
        best = faiss.ResultHeap(len(flat), _TUNING_K + 1, keep_max=True)
        for start in range(0, len(self), _BLOCK):
            block = self.vectors(np.arange(start, min(len(self), start + _BLOCK)))
            scores, rows = faiss.knn(flat, block, _TUNING_K + 1, faiss.METRIC_INNER_PRODUCT)
            best.add_result(scores, rows + start)
        best.finalize()
        rows = best.I.clip(0, len(self) - 1)
        homes = faiss.vector_to_array(self.index.direct_map.array)[rows] >> 32
        order = self.index.quantizer.search(flat, self.lists)[1].argsort(axis=1)
        needed = np.take_along_axis(order, homes, axis=1).reshape(len(queries), len(own), -1) + 1
        others = rows.reshape(needed.shape) != own[:, None]
        return [math.ceil(np.quantile(n[o], (3 + recall) / 4)) for n, o in zip(needed, others, strict=True)]
