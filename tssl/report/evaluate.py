"""`tssl evaluate` scores a cache's features, and writes the report if one is asked for."""

from typing import Any

from tssl._core.artefact import PathLike, head_of_run
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.evaluation.scores import score_features
from tssl.features.readout import load_head
from tssl.report.html import check_target
from tssl.report.page import write_report
from tssl.temporal.head import Head


def evaluate(
    cache: PathLike | FeatureCache,
    dataset: PathLike,
    head: PathLike | Head | None = None,
    *,
    report: PathLike | None = None,
    background: bool = False,
    device: str = "auto",
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Return scores in percent: {"features": {name: {"r1", "linear_top1", ...}}, "pretext": {...}, ...}.

    Without a head there is no temporal feature and no "pretext", and fused is drift (for a video model,
    static). `report` is an HTML file to write. A table of intervals gives the scores of timelines, for
    which `background` means what it does in `fit`.
    """
    if report is not None:
        check_target(report)
    cache, head = FeatureCache.open(cache), load_head(head_of_run(cache, head), device)
    evaluation = score_features(cache, dataset, head, background, device, progress)
    if report is not None:
        write_report(report, cache, head, evaluation)
    return evaluation.scores
