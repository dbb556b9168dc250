"""`tssl ablate`: run every variant with every seed.

Caches, heads and scores are stored under a fingerprint of what decides them. That is how runs share work,
within one ablation and across several in one folder, and how an interrupted one resumes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from tssl._core.artefact import (
    PathLike,
    claim_folder,
    fingerprint,
    read_json,
    write_json,
)
from tssl._core.errors import SettingError
from tssl._core.hardware import core_count, pick_device
from tssl._core.launch import check_alone
from tssl._core.progress import SILENT, Progress
from tssl.ablation.plan import Variant, plan_seeds, plan_variants, read_plan, with_baselines
from tssl.ablation.report import Ablation, summarise
from tssl.ablation.studies import STUDIES
from tssl.ablation.tokens import TokenMaker
from tssl.cache.reader import FeatureCache
from tssl.datasets.table import Row, match_rows
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.protocol import Protocol, cross_validation, make_protocol
from tssl.evaluation.scores import held_out_pretext
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components
from tssl.temporal.batches import derive
from tssl.temporal.settings import READOUT_FIELDS, TemporalSettings
from tssl.train.identity import code_name
from tssl.train.temporal import train_head

_SCORES, _HEADS = "scores", "heads"


@dataclass(frozen=True)
class _Fold:
    """What one head is trained on and scored by: a table's split, or one fold of its groups."""

    train: list[Row]
    protocol: Protocol


@dataclass(frozen=True)
class _Experiment:
    variant: Variant
    settings: TemporalSettings
    part: _Fold
    cache: Path
    head: Path | None
    result: Path


def _folds(table: PathLike, cache: FeatureCache, folds: int | None, progress: Progress) -> list[_Fold]:
    rows = match_rows(table, cache.video_ids, progress)
    train = [row for row in rows if row.split in ("train", "")]
    if folds is None:
        return [_Fold(train, make_protocol(rows, table))]
    if type(folds) is not int or folds < 2:
        raise SettingError(f"folds must be a whole number from 2; got {folds!r}")
    whole = cross_validation(
        make_protocol([replace(row, split="") for row in train], table).rows, folds, table
    )
    description = f"{whole.description}, a head for each"
    return [
        _Fold(
            [r for r, kept in zip(whole.rows, fold[0], strict=True) if kept],
            Protocol(whole.rows, [fold], description),
        )
        for fold in whole.folds
    ]


def _plan_run(variant: Variant, seed: int, part: _Fold, cache: FeatureCache, out: Path) -> _Experiment:
    settings, protocol, head = replace(variant.settings, seed=seed), part.protocol, None
    decides: list[Any] = [
        cache.fingerprint(protocol.video_ids),
        [vars(row) for row in protocol.rows],
        [asked.tolist() for _, asked in protocol.folds],
        variant.feature,
    ]
    if variant.needs_head:
        ids = [row.video for row in part.train]
        settings = derive(settings, cache, ids)  # so that `auto` and its value share a head
        training = {key: value for key, value in asdict(settings).items() if key not in READOUT_FIELDS}
        code = [code_name(variant.model), code_name(variant.loss)]
        head = (
            out
            / _HEADS
            / fingerprint([cache.fingerprint(ids), [row.group for row in part.train], training, code])
        )
        decides += [head.name, asdict(settings)]
    return _Experiment(
        variant, settings, part, cache.path, head, out / _SCORES / f"{fingerprint(decides)}.json"
    )


def _carry_out(runs: list[_Experiment], device: str) -> None:
    """Runs that share a head, so that no two processes train the same one."""
    cache = FeatureCache.open(runs[0].cache)
    for run in runs:
        variant, protocol, head = run.variant, run.part.protocol, None
        scores: dict[str, Any] = {"queries": len(protocol.queries)}
        if run.head is not None:
            head = train_head(
                cache,
                run.part.train,
                run.settings,
                run.head,
                model=variant.model,
                loss=variant.loss,
                device=device,
            )
            pretext = held_out_pretext(head, cache, protocol.queries)
            scores |= {
                key: pretext[key]
                for key, on in (("ofl_ap", run.settings.ofl), ("tsp_top1", run.settings.tsp))
                if on
            }
        components = cache_components(cache, protocol.video_ids, head)
        outcome = Outcome.of(
            components, feature_mixes(head, cache)[variant.feature], protocol, pick_device(device)
        )
        write_json(run.result, scores | outcome.scores())


def _carry_out_all(runs: list[_Experiment], jobs: int | None, device: str, progress: Progress) -> None:
    work: dict[Path, dict[Path, _Experiment]] = defaultdict(dict)
    # Heads go first: they take longest, and joblib restarts a worker that outgrows its first task.
    for run in sorted(runs, key=lambda run: run.head is None):
        if not run.result.exists():
            work[run.head or run.result][run.result] = run
    total = len({run.head or run.result for run in runs})
    # A small head is too little work for two threads, so each core trains its own.
    jobs = jobs or (core_count() if pick_device(device).type == "cpu" else 1)
    parallel = Parallel(n_jobs=max(1, min(jobs, len(work))), return_as="generator_unordered", batch_size=1)
    progress.start("Ablating", "runs", total, total - len(work))
    try:
        finished = parallel(delayed(_carry_out)(list(group.values()), device) for group in work.values())
        for done, _ in enumerate(finished, total - len(work) + 1):
            progress.update(done, total)
    finally:
        progress.finish()


def ablate(
    cache: PathLike | FeatureCache,
    dataset: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    study: str | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    config: PathLike | None = None,
    seeds: int | Sequence[int] | None = None,
    folds: int | None = None,
    videos: PathLike | None = None,
    jobs: int | None = None,
    device: str = "auto",
    progress: Progress = SILENT,
    **settings: Any,
) -> Ablation:
    """Compare variants, and write `results.md`, `.csv`, `.json` and `.png` into `out`.

    Rows come from a named `study`, from `variants` ({name: settings}) and from a `grid` ({setting: values});
    `settings` apply to all, and `config` is a TOML file of the same. Several tables are averaged, with a
    head for each. `folds` cross-validates on the train rows alone, which is how to choose a setting.
    """
    check_alone("ablate")
    plan = read_plan(Path(config)) if config is not None else {"set": {}, "grid": {}, "variants": {}}
    study, folds = study or plan.get("study"), plan.get("folds") if folds is None else folds
    asked = plan_variants(
        study,
        plan["variants"] | dict(variants or {}),
        plan["grid"] | dict(grid or {}),
        plan["set"] | settings,
    )
    asked = with_baselines(asked, plan["set"] | settings)
    seed_list = plan_seeds(plan.get("seeds", 3) if seeds is None else seeds)
    base, out = FeatureCache.open(cache), Path(out)
    tables = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
    parts = [_folds(table, base, folds, progress) for table in tables]  # type: ignore[arg-type]
    claim_folder(out, "ablation")
    (out / _SCORES).mkdir(exist_ok=True)

    ids = {video for table in parts for part in table for video in part.protocol.video_ids}
    runs: dict[tuple[str, int, int], list[_Experiment]] = {}
    notes, maker = [], TokenMaker(base, ids, videos, out, device, progress)
    for variant in asked:
        seeded = seed_list if variant.needs_head or variant.pretrain_masked else seed_list[:1]
        for (number, table), seed in product(enumerate(parts), seeded):
            runs[variant.name, seed, number] = [
                _plan_run(variant, seed, part, maker.cache(variant, part.train, seed), out) for part in table
            ]
        skips = runs[variant.name, seed_list[0], 0][0].settings.skips
        if variant.settings.skips not in (None, skips):
            notes.append(
                f"{variant.name}: most videos are too short for its skips, so TSP used {list(skips or ())}."
            )
    _carry_out_all([run for group in runs.values() for run in group], jobs, device, progress)

    if any(not row.split for row in parts[0][0].train) and folds is None:
        notes.append("Each head trained on the query videos too, without labels; --folds keeps them apart.")
    result = summarise(
        STUDIES[study.lower()].title if study else "Ablation",
        [
            " + ".join(dict.fromkeys(table[0].protocol.description for table in parts))
            + (f"; the mean of {len(parts)} tables." if len(parts) > 1 else "."),
            *notes,
        ],
        {
            key: [read_json(run.result) | {"head": run.head and run.head.name} for run in group]
            for key, group in runs.items()
        },
    )
    result.write(out)
    return result
