"""`tssl robustness`: retrieval when every frame of queries and gallery is perturbed (Table 15)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tssl._core.artefact import PathLike, claim_folder, write_json
from tssl._core.progress import SILENT, Progress
from tssl.ablation.plan import plan_variants
from tssl.ablation.tokens import TokenMaker
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import match_rows
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.protocol import make_protocol
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components, load_head
from tssl.temporal.head import Head
from tssl.video.perturb import KINDS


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
    """{"clean" or "jpeg:3": {feature: {"r1", "r5", "drop"}}}. The drop is in percent of the clean R@1.

    The perturbed caches are kept in `out`, so a rerun resumes, and another head needs no new extraction.
    """
    rows: dict[str, dict[str, Any]] = {"clean": {}}
    rows |= {
        name: {"perturbation": name, "views": 1} for k in kinds for s in severities if (name := f"{k}:{s}")
    }
    variants, cache, out = plan_variants(None, rows, None, {}), FeatureCache.open(cache), Path(out)
    protocol = make_protocol(match_rows(dataset, cache.video_ids, progress), dataset)
    loaded = load_head(head, device)
    claim_folder(out, "ablation")
    maker = TokenMaker(cache, set(protocol.video_ids), videos, out, device, progress)
    results: dict[str, dict[str, dict[str, float]]] = {}
    for variant in variants:
        components = cache_components(maker.cache(variant, []), protocol.video_ids, loaded, progress)
        results[variant.name] = {}
        for feature in ("static", "fused"):
            scores = Outcome.of(components, feature_mixes(loaded, cache)[feature], protocol).scores()
            clean = results["clean"].get(feature, scores)["r1"]
            drop = 100 * (1 - scores["r1"] / clean) if clean else 0.0
            results[variant.name][feature] = {"r1": scores["r1"], "r5": scores["r5"], "drop": drop}
    write_json(out / "robustness.json", results)
    return results
