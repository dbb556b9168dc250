"""`tssl ablate` runs every variant with every seed.

Caches, heads and scores are stored under a fingerprint of their inputs. That is how runs share work,
within one ablation and across several in one folder, and how an interrupted one resumes.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress, product
from pathlib import Path
from typing import Any, Unpack

from joblib import Parallel, delayed

from tssl._core.artefact import PathLike, claim_folder, fingerprint, read_json, write_json
from tssl._core.errors import SettingError
from tssl._core.hardware import pick_device
from tssl._core.launch import check_alone
from tssl._core.limits import TRAINER_BYTES, worker_count
from tssl._core.locks import sole_writer
from tssl._core.progress import SILENT, Phase, Progress
from tssl._core.settings import named_options
from tssl.ablation.plan import AblationOptions, Variant, plan_seeds, plan_variants, read_plan, with_baselines
from tssl.ablation.report import Ablation, summarise
from tssl.ablation.studies import STUDIES
from tssl.ablation.tokens import variant_cache
from tssl.cache.reader import FeatureCache
from tssl.datasets.protocol import Protocol, cross_validation, make_protocol
from tssl.datasets.table import Row, has_intervals, per_video, shared_groups
from tssl.evaluation.outcome import Outcome
from tssl.evaluation.scores import count_leaks, held_out_pretext
from tssl.extraction.variants import CacheVariants
from tssl.features.fusion import feature_mixes
from tssl.features.readout import cache_components
from tssl.labelling.validation import Recordings, TimelineOutcome, labelled_rows
from tssl.metrics.names import leak_sentences, score_keys
from tssl.temporal.batches import derive
from tssl.temporal.custom import NO_CODE
from tssl.temporal.settings import READOUT_FIELDS, TemporalSettings
from tssl.train.temporal import train_head

_SCORES, _HEADS = "scores", "heads"


@dataclass(frozen=True)
class _Fold:
    """One head trains on `train` and is scored by `protocol`: a table's split, or a fold of its groups."""

    train: list[Row]
    protocol: Protocol


@dataclass(frozen=True)
class _Experiment:
    variant: Variant
    settings: TemporalSettings
    fold: _Fold
    cache: Path
    head: Path | None
    result: Path

    @property
    def trains(self) -> bool:
        return self.head is not None or has_intervals(self.fold.protocol.rows)


def _folds(table: PathLike, cache: FeatureCache, folds: int | None, progress: Progress) -> list[_Fold]:
    rows = labelled_rows(cache, table, progress)
    train = [row for row in rows if row.split in ("train", "")]
    if folds is None:
        return [_Fold(per_video(train), make_protocol(rows, table))]
    if type(folds) is not int or folds < 2:
        raise SettingError(f"folds must be a whole number from 2; got {folds!r}")
    withheld = frozenset(row.video for row in rows) - {row.video for row in train}
    whole = cross_validation(
        make_protocol([replace(row, split="") for row in train], table).rows, folds, table
    )
    whole = replace(whole, description=f"{whole.description}, a head for each", withheld=withheld)
    return [
        _Fold(per_video(compress(whole.rows, fold[0])), replace(whole, folds=[fold])) for fold in whole.folds
    ]


def _experiment(variant: Variant, seed: int, fold: _Fold, cache: FeatureCache, out: Path) -> _Experiment:
    settings, protocol, head = (
        replace(variant.settings(cache.spec.settings.flow), seed=seed),
        fold.protocol,
        None,
    )
    rows, queries = list(map(repr, protocol.rows)), [mask.tolist() for _, mask in protocol.folds]
    inputs: list[Any] = [cache.fingerprint(protocol.video_ids), rows, queries, variant.feature]
    inputs += [cache.spec.text.encoder.weights] if cache.spec.text else []
    if has_intervals(protocol.rows):  # a timeline model has a seed, and learns from other videos too
        inputs += [cache.fingerprint(), seed]
    if variant.needs_head:
        ids, groups = [row.video for row in fold.train], [row.group for row in fold.train]
        settings = derive(settings, cache, ids)  # so that `auto` and its value share a head
        training = {key: value for key, value in asdict(settings).items() if key not in READOUT_FIELDS}
        # Variants may differ in nothing but their code, which only their names tell apart.
        names = [variant.name, variant.code_version, variant.code.names()]
        code = [None, None] if variant.code == NO_CODE else names
        head = out / _HEADS / fingerprint([cache.fingerprint(ids), groups, training, code])
        inputs += [head.name, asdict(settings)]
    result = out / _SCORES / f"{fingerprint(inputs)}.json"
    return _Experiment(variant, settings, fold, cache.path, head, result)


def _carry_out(runs: list[_Experiment], device: str) -> None:
    """Carry out runs that share a head, one by one, so that no two processes train the same head."""
    cache, before = FeatureCache.open(runs[0].cache), None
    for run in runs:
        variant, protocol, head = run.variant, run.fold.protocol, None
        scores: dict[str, Any] = {"queries": len(protocol.queries)}
        if run.head is not None:
            options = vars(run.settings) | {"code_version": variant.code_version, "device": device}
            # A loss or task with parameters is copied, so that each run starts from the same ones.
            head = train_head(cache, run.head, run.fold.train, copy.deepcopy(variant.code), options)
            if before and before.manifest.get("readout") == head.manifest.get("readout"):
                head.remembered.update(before.remembered)
            before = head
            pretext = held_out_pretext(head, cache, protocol.queries)
            trained = tuple(f"{task.name}_" for task in head.model.tasks if task.weight)
            scores["pretext"] = [key for key in score_keys(pretext) if key.startswith(trained)]
            scores |= {key: pretext[key] for key in scores["pretext"]}
        if has_intervals(protocol.rows):
            recordings = Recordings.read(cache, protocol.rows, head, protocol.withheld, SILENT)
            scores |= TimelineOutcome.of(
                recordings.of_feature(variant.feature), protocol, run.settings.seed, jobs=1
            ).scores()
        else:
            components, mixes = cache_components(cache, protocol.video_ids, head), feature_mixes(head, cache)
            scores |= Outcome.of(components, mixes[variant.feature], protocol, pick_device(device)).scores()
        write_json(run.result, scores)


def _carry_out_all(runs: list[_Experiment], jobs: int | None, device: str, progress: Progress) -> None:
    work: dict[Path, dict[Path, _Experiment]] = defaultdict(dict)
    # Heads go first: they take longest, and joblib restarts a worker that outgrows its first task.
    for run in sorted(runs, key=lambda run: run.head is None):
        if not run.result.exists():
            work[run.head or run.result][run.result] = run
    total = len({run.head or run.result for run in runs})
    if not jobs:
        # A small head is too little work for two threads, so each core trains its own. Starting a process
        # takes longer than a run that trains nothing.
        training = sum(any(run.trains for run in group.values()) for group in work.values())
        jobs = min(training, worker_count(TRAINER_BYTES) if pick_device(device).type == "cpu" else 1)
    parallel = Parallel(n_jobs=max(1, jobs), return_as="generator_unordered", batch_size=1)
    with Phase(progress, "Ablating", "runs", total, total - len(work)) as phase:
        for _ in parallel(delayed(_carry_out)(list(group.values()), device) for group in work.values()):
            phase.advance()


@named_options
@sole_writer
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
    **settings: Unpack[AblationOptions],
) -> Ablation:
    """Compare variants, and write `results.md`, `.csv`, `.json` and `.png` into `out`.

    Rows come from a named `study`, from `variants` ({name: settings}) and from a `grid` ({setting: values});
    `settings` apply to all, and `config` is a TOML file of the same. Several tables are averaged, with a
    head for each. `folds` cross-validates on the train rows alone, which is how to choose a setting.
    """
    check_alone("ablate")
    device, progress = settings.pop("device", "auto"), settings.pop("progress", SILENT)
    plan = read_plan(Path(config)) if config is not None else {"set": {}, "grid": {}, "variants": {}}
    study, folds = study or plan.get("study"), plan.get("folds") if folds is None else folds
    common, rows = {**plan["set"], **settings}, {**plan["variants"], **(variants or {})}
    asked = with_baselines(plan_variants(study, rows, {**plan["grid"], **(grid or {})}, common), common)
    seed_list = plan_seeds(plan.get("seeds", 3) if seeds is None else seeds)
    base, out = FeatureCache.open(cache), Path(out)
    paths = [dataset] if isinstance(dataset, str | os.PathLike) else dataset
    tables = [_folds(path, base, folds, progress) for path in paths]
    claim_folder(out, "ablation")
    (out / _SCORES).mkdir(exist_ok=True)

    timelines = {has_intervals(table[0].protocol.rows) for table in tables}
    if len(timelines) > 1:
        raise SettingError("tables of intervals and of whole videos have other scores; ablate them apart")
    ids = {video for table in tables for fold in table for video in fold.protocol.video_ids}
    ids.update(base.video_ids * any(timelines))
    caches, runs = CacheVariants(base, ids, videos, out, device, progress), defaultdict(list)
    notes = [" + ".join(dict.fromkeys(table[0].protocol.description for table in tables))]
    notes[0] += f"; the mean of {len(tables)} tables." if len(tables) > 1 else "."
    for variant in asked:
        seeded = variant.needs_head or variant.trains_encoder or any(timelines)
        shared = None if variant.trains_encoder else variant_cache(caches, variant, [], 0)
        for (number, table), seed in product(enumerate(tables), seed_list[: None if seeded else 1]):
            for fold in table:
                tokens = shared or variant_cache(caches, variant, fold.train, seed)
                runs[variant.name, seed, number].append(run := _experiment(variant, seed, fold, tokens, out))
                notes += leak_sentences(count_leaks(tokens, fold.protocol, None, SILENT))
        if variant.settings(False).skips not in (None, skips := run.settings.skips):
            used = list(skips or ())
            notes.append(f"{variant.name}: most videos are too short for its skips, so TSP used {used}.")
    for table in tables:
        shared_groups(table[0].protocol.rows, progress)
    _carry_out_all([run for group in runs.values() for run in group], jobs, device, progress)

    if any(not row.split for row in tables[0][0].train) and folds is None:
        notes.append("Each head trained on the query videos too, without labels; --folds keeps them apart.")
    scores = {
        key: [read_json(run.result) | {"head": run.head and run.head.name} for run in group]
        for key, group in runs.items()
    }
    title = STUDIES[study.lower()].title if study else "Ablation"
    result = summarise(title, list(dict.fromkeys(notes)), scores)
    result.write(out)
    return result
