"""Long recordings get a third subindex, which finds where a marked moment happens again.

Its vectors are seconds of steps, less their recording's mean. So they match by what happens, and not by the
light or the camera's place, which all moments of one recording share.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tssl._core.progress import SILENT
from tssl.features.fusion import Mix
from tssl.features.spans import Components, joined
from tssl.features.steps import APPEARANCE, StepReader, recording_mean
from tssl.features.windows import HOPS
from tssl.search.builder import SubIndexBuilder
from tssl.search.subindex import SubIndex

_WEIGHTS = {"static": 0.55, "motion": 0.45}


@dataclass
class OccurrenceBuilder(SubIndexBuilder):
    reader: StepReader = field(init=False)

    def _read(self, videos: list[str]) -> Components:
        looks, parts = np.isin(self.reader.components, list(APPEARANCE)), []
        counts = self.counts[self.cache.positions(videos)]
        for (_, steps), count in zip(self.reader.read(self.cache, videos, SILENT), counts, strict=True):
            centred = steps - recording_mean(steps)
            windows = np.sum([centred.take(np.arange(count) + hop, 0, mode="clip") for hop in range(HOPS)], 0)
            parts.append(
                {
                    "static": windows[:, looks].reshape(count, -1),
                    "motion": windows[:, ~looks].reshape(count, -1),
                }
            )
        return joined(parts)

    def _empty(self, sample: Components, mixes: dict[str, Mix]) -> SubIndex:
        unscaled = {
            f"{name} statistics": np.indices((2, sample[name].shape[1]), np.float32)[0] for name in _WEIGHTS
        }
        subindex = super()._empty(sample, {"fused": Mix(_WEIGHTS, fitted=unscaled)})
        subindex.fusion.statistics.update(self.reader.fitted)  # so that they are stored, for new videos
        return subindex

    def build(
        self, subindex: SubIndex | None = None, save: Callable[[SubIndex], object] = lambda _: None
    ) -> SubIndex:
        cache = self.cache
        self.reader = (
            StepReader(subindex.fusion.statistics, None)
            if subindex
            else StepReader.fit(cache, cache.video_ids, None)
        )
        return super().build(subindex, save)
