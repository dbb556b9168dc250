"""The loader makes batches of crops. Threads decode and augment the next batch while this one trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from tssl._core import ranks
from tssl._core.errors import TsslError, VideoError
from tssl._core.limits import DECODER_BYTES, core_count, worker_count
from tssl.temporal.samplers import epoch_shares
from tssl.train.collection import Collection
from tssl.video import render
from tssl.video.views import Augmentation, plan_view

# A cropper turns a clip's frames and a text to seed it into crops. Both are [frame, height, width, 3] uint8.
type Cropper = Callable[[Tensor, str], Tensor]


@dataclass(frozen=True)
class BatchPlan:
    """A plan says which frames make up a batch. It depends on the seed and the batch's number alone."""

    key: str
    videos: np.ndarray  # [video] indices into the collection
    frames: np.ndarray  # [video, clip, frame]; each clip is augmented on its own
    targets: dict[str, np.ndarray] = field(default_factory=dict)  # each [video, ...]

    def rows(self, kept: np.ndarray) -> BatchPlan:
        targets = {name: values[kept] for name, values in self.targets.items()}
        return BatchPlan(self.key, self.videos[kept], self.frames[kept], targets)


def augmenter(size: int, augmentation: Augmentation, flip: bool = True, colour: bool = True) -> Cropper:
    """Return a cropper that applies Eq. 6 as a cache's views do. Without `colour`, it also erases nothing."""

    def crop(frames: Tensor, key: str) -> Tensor:
        plan = plan_view(augmentation, 0, key, 1, 0, len(frames))
        if not colour:
            same = np.tile(np.eye(4, 3, dtype=np.float32), (len(frames), 1, 1))
            plan = replace(plan, colours=same, erased=0 * plan.erased)
        return render.augmented_view(frames, replace(plan, flips=plan.flips & flip), size)

    return crop


def epoch_order(videos: np.ndarray, lengths: np.ndarray, window: int, batch: int, seed: int) -> Callable:
    """Return a function from a batch's number to its videos.

    No video comes twice in a batch, where it would be its own negative. An epoch is a permutation, unless
    some videos are long enough to count several times. Then videos are sampled in proportion to that count.
    """
    shares, size = epoch_shares(lengths, window), min(batch, len(videos))

    @lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(videos)

    def pick(number: int) -> np.ndarray:
        if shares.max() > 1:
            return np.random.default_rng([seed, number]).choice(videos, size, False, shares / shares.sum())
        epoch, position = divmod(number, len(videos) // size)
        return order(epoch)[position * size : (position + 1) * size]

    return pick


class Loader:
    """Each rank loads its own rows of a batch. Use it in a `with` block."""

    def __init__(self, collection: Collection, crop: Cropper, device: torch.device) -> None:
        self.collection, self.crop, self.device = collection, crop, device
        self.waited = 0.0  # seconds
        # A CPU needs most of its cores to train; a GPU needs them all to decode for it.
        wanted = max(2, core_count() // 4) if device.type == "cpu" else None
        self._pool = ThreadPoolExecutor(worker_count(DECODER_BYTES, wanted))
        self._pending: dict[str, list[Future[Tensor]]] = {}

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _video(self, plan: BatchPlan, row: int) -> Tensor:
        clips = self.collection.frames(plan.videos[row], plan.frames[row])
        return torch.stack([self.crop(clip, f"{plan.key}/{row}/{n}") for n, clip in enumerate(clips)])

    def begin(self, plan: BatchPlan) -> None:
        if plan.key not in self._pending:
            rows = ranks.own_rows(len(plan.videos))
            self._pending[plan.key] = [self._pool.submit(self._video, plan, row) for row in rows]

    def crops(self, plan: BatchPlan, following: BatchPlan | None = None) -> tuple[Tensor, BatchPlan]:
        """Return this rank's [video, clip, frame, size, size, 3] crops, and start loading `following`.

        The plan is returned too, without any videos that have stopped decoding.
        """
        started = perf_counter()
        self.begin(plan)
        done: list[Tensor] = []
        failed: dict[int, str] = {}
        for row, future in zip(ranks.own_rows(len(plan.videos)), self._pending.pop(plan.key), strict=True):
            try:
                done.append(future.result())
            except VideoError as error:
                failed[plan.videos[row]] = error.cause
        if failed := {video: cause for share in ranks.collect(failed) for video, cause in share.items()}:
            for video, cause in failed.items():
                self.collection.skip(self.collection.sources[video], cause)
            plan = plan.rows(~np.isin(plan.videos, list(failed)))
            if len(plan.videos) < 2:
                path = self.collection.sources[min(failed)].path
                raise TsslError(f"{path} and others can no longer be read; restore them, and run it again")
            return self.crops(plan, following)
        if following is not None:
            self.begin(following)
        self.waited += perf_counter() - started
        return torch.stack(done), plan
