"""A model that is fitted to the marks so far suggests labels for the rest of a collection."""

from itertools import batched
from pathlib import Path

from tssl._core.progress import Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row
from tssl.labelling.fit import fit
from tssl.search.index import VideoIndex


def suggest(
    index: VideoIndex, cache: FeatureCache, table: Path, out: Path, background: bool, progress: Progress
) -> list[Row]:
    """Fit as `tssl fit --folds 0` does, store the model in `out`, and return its labels for every video."""
    model = fit(
        cache,
        table,
        out,
        index.head_folder,
        background=background,
        folds=0,
        overwrite=True,
        progress=progress,
    )
    if model.manifest["timeline"] or not (model.head and model.head.fitted):
        return model.predict(cache, progress).rows
    # Such a head gives each video one vector, so the index already has what reading the cache would give.
    groups = map(list, batched(index.video_ids, 4096, strict=False))
    found = (model.of_components(ids, index.videos.components(index.stored_vectors(ids))) for ids in groups)
    return [row for predictions in found for row in predictions.rows]
