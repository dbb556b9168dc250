"""`tssl robustness` scores retrieval when every frame of queries and gallery is perturbed (Table 15)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tssl._core.artefact import PathLike, claim_folder, head_of_run, write_json
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Progress
from tssl.cache.reader import FeatureCache
from tssl.datasets.labels import label_matrix
from tssl.datasets.protocol import make_protocol
from tssl.datasets.table import match_rows
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.scores import count_leaks
from tssl.extraction.variants import CacheVariants
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components, load_head
from tssl.temporal.head import Head
from tssl.video.perturb import KINDS


@sole_writer
def robustness(
    cache: PathLike | FeatureCache,
    dataset: PathLike,
    out: PathLike,
    head: PathLike | Head | None = None,
    *,
    kinds: Sequence[str] = KINDS,
    severities: Sequence[int] = (3,),
    videos: PathLike | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
) -> dict[str, dict[str, dict[str, float]]]:
    """Return {"clean" or a perturbation such as "jpeg:3": {feature: {"r1", "r5", "drop"}}}.

    The drop is in percent of the clean R@1. The perturbed caches are kept in `out`, so a rerun resumes, and
    another head needs no new extraction.
    """
    cache, out, head = FeatureCache.open(cache), Path(out), load_head(head_of_run(cache, head), device)
    variants = {"clean": cache.spec.settings}
    for name in (f"{kind}:{severity}" for kind in kinds for severity in severities):
        variants[name] = replace(cache.spec.settings, perturbation=name, views=1)
    protocol = make_protocol(match_rows(dataset, cache.video_ids, progress), dataset)
    label_matrix(protocol.rows, dataset)  # refuses intervals
    count_leaks(cache, protocol, head, progress)
    claim_folder(out, "ablation")
    caches = CacheVariants(cache, set(protocol.video_ids), videos, out, device, progress)
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in variants}
    for name, settings in variants.items():
        tokens = caches.with_settings(name, settings)
        components = cache_components(tokens, protocol.video_ids, head, progress)
        for feature in ("static", "fused"):
            scores = Outcome.of(components, feature_mixes(head, cache)[feature], protocol).scores()
            clean = results["clean"].get(feature, scores)["r1"]
            drop = 100 * (1 - scores["r1"] / clean) if clean else 0.0
            results[name][feature] = {"r1": scores["r1"], "r5": scores["r5"], "drop": drop}
    write_json(out / "robustness.json", results)
    return results
