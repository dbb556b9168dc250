"""These functions print results for people to read."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from tssl.datasets.folds import VALIDATION
from tssl.metrics.names import HEADINGS, heading, names_sentence, pretext_text

from .console import out, plain, say

if TYPE_CHECKING:
    from tssl.ablation.report import Ablation
    from tssl.bevt.pretrain import MaskedEncoder
    from tssl.extraction.filling import Extraction
    from tssl.search.duplicates import Duplicate
    from tssl.search.subindex import Hit
    from tssl.temporal.head import Head
    from tssl.train.frames import TrainedEncoder

_SHOWN_PARTS = 10


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column names each row, and whose other columns hold figures."""
    columns = (
        Column(Text(h), justify="right" if i else "left", no_wrap=i > 0, overflow="fold")
        for i, h in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    out.print(table)


def show_extraction(result: Extraction, verb: str = "extracted") -> None:
    done = f"{len(result.extracted):,} {verb}"
    if result.crops:
        done += f" in {result.seconds:,.0f} s ({result.crops / result.seconds:,.1f} crops/s)"
    done += f", {result.unchanged:,} unchanged, {len(result.skipped):,} skipped"
    say(f"{result.cache.path}: {done}{f'; {len(result.damaged):,} are damaged' * bool(result.damaged)}.")


def show_head(head: Head) -> None:
    say(f"{head.path}: the weights of step {head.manifest['step']:,}.")
    for split, scores in head.pretext.items():
        say(f"  {scores['videos']:,} {split} videos: {pretext_text(scores)}")
    if VALIDATION not in head.pretext:
        say("  No video was held out, so these scores may come from memorising.")


def show_encoder(result: TrainedEncoder) -> None:
    split = VALIDATION if VALIDATION in result.kept else "train"
    first, kept = result.first[split], result.kept[split]
    say(f"{result.path}: the weights of step {result.kept['step']:,}. On {split} videos:")
    for name, key in (("loss", "loss"), ("the contrastive loss of the tokens themselves", "token_loss")):
        say(f"  {name}: {first[key]:.2f} at the start, {kept[key]:.2f} now")
    say(f"  cosine to the starting encoder's tokens: {kept['cosine']:.3f}")


def show_masked(result: MaskedEncoder) -> None:
    split = VALIDATION if VALIDATION in result.kept else "train"
    step, figures = result.kept["step"], result.kept[split]
    say(f"{result.path} is the image stream, and {result.video} the video model; each serves as --encoder.")
    say(f"Masked tokens of {split} videos that are guessed right at step {step:,}, in percent:")
    names = "accuracy", "commonest", "nearest"
    rows = ([stream, *(f"{figures[f'{stream}_{n}']:.1f}" for n in names)] for stream in ("image", "video"))
    show_table(("stream", "the model", "the commonest token", "the nearest visible one"), rows)


def show_finetuned(scores: dict[str, Any]) -> None:
    found = ", ".join(f"{heading(key)} {scores[key]:.1f}" for key in ("top1", "top5", "map") if key in scores)
    tested = "{videos:,} {split} videos, {clips} clips x {crops} crops each".format(**scores)
    say(f"{tested}: {found}" if found else "Trained. The table has no test or val row to score.")


def show_scores(scores: dict[str, Any]) -> None:
    say(f"{scores['protocol']}, in percent:")
    features, intervals = scores["features"], scores["intervals"]["fused"]
    headings = {key: heading(key) for key in features["fused"]}
    if headings.keys() <= HEADINGS.keys():
        rows = ([name, *(f"{v:.1f}" for v in row.values())] for name, row in features.items())
        show_table(("feature", *headings.values()), rows)
    else:  # too many scores for a line
        rows = ([text, *(f"{row[key]:.1f}" for row in features.values())] for key, text in headings.items())
        show_table(("score", *features), rows)
    shown = (
        ("r1", "map" if "map" in intervals else "linear_top1") if "r1" in intervals else ("accuracy", "edit")
    )
    ranges = ", ".join("{} {:.1f} to {:.1f}".format(HEADINGS[key], *intervals[key]) for key in shown)
    say(f"95% intervals of fused: {ranges}")
    if "names" in scores:
        say(names_sentence(scores["names"]))
    if scores.get("pretext", {}).get("videos"):
        say(f"On {scores['pretext']['videos']:,} unseen query videos: {pretext_text(scores['pretext'])}")


def show_classes(scores: dict[str, Any]) -> None:
    static, fused = (scores["per_class"][name] for name in ("static", "fused"))
    keys = [key for key in next(iter(fused.values())) if key != "queries"]
    header = ["class", "queries", *(f"{name} {heading(k)}" for k in keys for name in ("static", "fused"))]
    rows = {
        c: [str(row["queries"]), *(f"{r[k]:.1f}" for k in keys for r in (static[c], row))]
        for c, row in fused.items()
    }
    if "confusion" in scores:
        header.append("most often taken for")
        for label, counts in zip(scores["classes"], scores["confusion"]["fused"], strict=True):
            mistakes = ((n, c) for n, c in zip(counts, scores["classes"], strict=True) if c != label)
            count, other = max(mistakes, default=(0, ""))
            rows.get(label, []).append(f"{other} ({count})" if count else "")
    show_table(header, ([label, *row] for label, row in rows.items()))


def show_robustness(scores: dict[str, dict[str, dict[str, float]]]) -> None:
    rows = (
        [name, *(f"{r[key]:.1f}" for r in row.values() for key in ("r1", "drop"))]
        for name, row in scores.items()
    )
    show_table(("frames", "static R@1", "drop (%)", "fused R@1", "drop (%)"), rows)


def show_hits(hits: list[Hit]) -> None:
    for rank, hit in enumerate(hits, 1):
        time = "" if hit.start is None else f"  {hit.start:.1f} to {hit.end:.1f} s"
        say(f"{rank:>3}  {hit.score:6.3f}  {hit.video}{time}")


def show_info(info: dict[str, Any]) -> None:
    lengths = "{min:,} to {max:,} a video, median {median:,}".format(**info["frames_per_video"])
    lines = {
        "videos": f"{info['videos']:,}",
        "unfinished": f"{info['unfinished_videos']:,}" if info["unfinished_videos"] else "",
        "frames": f"{info['frames']:,} ({lengths})",
        "sampling": f"{info['fps']:g} frames a second" if info["fps"] else f"frame step {info['frame_step']}",
        "views": f"{info['views']} (fit {info['fit']}, seed {info['seed']})",
        "encoder": f"{info['encoder']} at {info['image_size']} px, {info['pooling']} token of {info['dim']}",
        "precision": info["precision"],
        "text": "{model} in {precision}".format(**info["text"]) if info["text"] else "",
        "size": f"{info['bytes'] / 1e6:,.1f} MB in {info['parts']:,} parts",
        "streams": ", ".join(f"{name} ({size / 1e6:,.1f} MB)" for name, size in info["streams"].items()),
    }
    if info["adaptive"]:
        lines["sampling"] += ", more in very short clips; unchanged frames are not encoded"
    if info["augmented_share"] < 1:
        lines["views"] += f"; {100 * info['augmented_share']:.2g}% of the frames are augmented"
    if info["imported"]:
        lines["encoder"] = f"{info['encoder']}: imported tokens of {info['dim']}"
        lines |= {"views": str(info["views"]), "sampling": "", "precision": ""}
    for trial in info["trials"]:
        lines[f"tried {trial['precision']}"] = (
            "cosine to fp32 {cosine:.4f}, {centred_cosine:.3f} without the mean".format(**trial)
        )
    for name, text in lines.items():
        if text:
            say(f"{name:<12}{text}")
    for video, loss in info["damaged_videos"].items():
        say(f"{'damaged':<12}{video}: {loss}")


def show_masks(result: dict[str, Any], folder: Path) -> None:
    if result["jf"] is not None:
        rows = {f"{name} {n}": one for name, found in result["sequences"].items() for n, one in found.items()}
        cells = ((name, f"{r['j']:.1f}", f"{r['f']:.1f}") for name, r in (rows | {"mean": result}).items())
        show_table(("object", "J", "F"), cells)
        say(f"J&F {result['jf']:.1f}")
    say(f"Masks and overlay videos are in {folder}.")


def show_pose(result: dict[str, Any], folder: Path) -> None:
    if result["pck"]:
        rows = (("left out", result["pck"]), ("counted wrong", result["pck_with_lost"]))
        header = "lost joints", *(f"PCK@{alpha}" for alpha in result["pck"])
        show_table(header, ((name, *(f"{v:.1f}" for v in row.values())) for name, row in rows))
        say("{lost:,} of {joints:,} joints were lost, in {videos:,} videos.".format(**result))
    say(f"Joints and overlay videos are in {folder}.")


def show_ablation(result: Ablation, folder: Path) -> None:
    header, *rows = result.cells()
    say(result.title, "bold")
    show_table(header, rows)
    for note in result.notes:
        say(note)
    say(f"Written to {folder / 'results'}.md, .csv, .json and .png.")


def _duplicate_line(pair: Duplicate) -> str:
    there = f"{pair.other} from {pair.start + pair.offset:.1f} s"
    text = {
        "copy": f"{pair.video}  =  {pair.other}",
        "excerpt": f"{pair.video}  lies in  {there}",
        "part": f"{pair.video} from {pair.start:.1f} to {pair.end:.1f} s  is also in  {there}",
    }[pair.kind]
    return f"  {pair.score:.2f}  {text}{pair.leak and f'  LEAK {pair.leak}'}"


def show_duplicates(pairs: list[Duplicate], all_parts: bool, has_table: bool) -> None:
    """Show the groups of copies, the excerpts, and the first pairs that share a part."""
    copies = sorted((pair for pair in pairs if pair.group), key=lambda pair: pair.group or 0)
    sections = {
        f"Copies of one video (group {n}):": list(own) for n, own in groupby(copies, lambda p: p.group)
    }
    groups, (excerpts, parts) = (
        len(sections),
        ([p for p in pairs if p.kind == k] for k in ("excerpt", "part")),
    )
    sections["Excerpts:"] = excerpts
    sections["These share only a part, so keep both:"] = parts[: None if all_parts else _SHOWN_PARTS]
    for title, own in sections.items():
        for line in [title] * bool(own) + list(map(_duplicate_line, own)):
            say(line)
    if len(parts) > _SHOWN_PARTS and not all_parts:
        say("  --parts lists the rest.")
    leaks = f"; {sum(bool(pair.leak) for pair in pairs):,} pairs leak across splits" * has_table
    say(f"{groups:,} groups of copies, {len(excerpts):,} excerpts and {len(parts):,} shared parts{leaks}.")
