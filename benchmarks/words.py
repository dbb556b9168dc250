"""Search by words, and labels from names. A rerun resumes.

python benchmarks/words.py DATA --out FOLDER

DATA is as for quality.py, and FOLDER may be the same. "SigLIP alone" is the cosine of the words as they are
typed with the mean of a clip's text vectors. The other wordings were written by a language model.
"""

import shutil
from argparse import Namespace
from functools import cache
from itertools import product
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import torch
from extraction import LONG_JOB, engine_rate
from harness import cost, parser, report, run_parts, seconds
from quality import selection_table, show, splits
from search import filled, like_real, served

import tssl
from tssl._core.artefact import read_manifest, write_manifest
from tssl._core.progress import SILENT
from tssl.datasets.table import Row, read_table
from tssl.encoders.aligned import DEFAULT_TEXT_MODEL
from tssl.extraction.embedder import stored_engine
from tssl.features.spans import unit
from tssl.features.windows import HOPS
from tssl.metrics.classification import mean_average_precision, precision_at, top_hits
from tssl.search.store import VectorStore
from tssl.search.words import MATCH, WordSearch
from tssl.video.render import resized
from tssl.video.sources import Source
from tssl.video.writer import video_writer

# These follow JHMDB's classes in alphabetical order.
SENTENCES = """someone brushes their hair; a person catches a ball; someone claps their hands;
    a person going up the stairs; a man playing golf; someone is jumping; a person kicks a football;
    someone picks something up; someone pours a drink; a man doing pull-ups; a person pushing something;
    someone running; a person throws a basketball at the hoop; an archer with a bow; a man firing a gun;
    someone sits down; someone stands up; a batter swings at a baseball; a person throws something;
    someone walking; a person waving a hand"""
GERMAN = """Haare bürsten; fangen; klatschen; Treppen steigen; Golf spielen; springen; einen Ball kicken;
    aufheben; eingießen; Klimmzüge; schieben; rennen; Korbwurf; Bogenschießen; mit einer Waffe schießen;
    sich hinsetzen; aufstehen; Baseball schlagen; werfen; gehen; winken"""
ABSENT = """an elephant; a sailing boat; snowboarding; playing the violin; a volcano erupts; a train arrives;
    knitting; a cat sleeping; surgery; fireworks; someone types on a laptop; scuba diving; a helicopter;
    chopping onions; a traffic jam; ironing a shirt; juggling; a robot arm; painting a wall; playing chess;
    a horse race"""
JOINED_FPS, JOINED_SECONDS = 30, 600


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(";")]


def cache_of(arguments: Namespace, name: str) -> tssl.FeatureCache:
    videos = arguments.data / (name if name == "weizmann" else f"{name}/videos")
    return tssl.extract(videos, arguments.out / name / "cache", text=True).cache


def head_of(arguments: Namespace) -> tssl.Head:
    out = arguments.out / "jhmdb/head"
    return tssl.pretrain_temporal(cache_of(arguments, "jhmdb"), out, dataset=splits(arguments)[0])


def index_of(arguments: Namespace) -> tssl.VideoIndex:
    return tssl.build_index(cache_of(arguments, "jhmdb"), arguments.out / "jhmdb/index", head_of(arguments))


def clips(arguments: Namespace) -> tuple[list[Row], list[str], np.ndarray]:
    """Return JHMDB's clips in the order of a cache, the class names, and the [clip, class] truth."""
    rows = sorted(read_table(splits(arguments)[0]), key=lambda row: row.video)
    labels = sorted({row.label for row in rows})
    return (
        rows,
        [label.replace("_", " ") for label in labels],
        np.equal.outer([r.label for r in rows], labels),
    )


def selected(arguments: Namespace, scratch: Path) -> np.ndarray:
    chosen = {row.video for row in read_table(selection_table(arguments, scratch))}
    return np.array([row.video in chosen for row in clips(arguments)[0]])


@cache
def text_vectors(*texts: str) -> np.ndarray:
    return unit(tssl.embed_text(texts))


def alone(cache: tssl.FeatureCache, videos: list[str], texts: list[str]) -> np.ndarray:
    means = [cache.reader("text").rows(video)[:, 0].mean(0, np.float32) for video in videos]
    return unit(np.stack(means)) @ text_vectors(*texts).T


def figures(ranking: np.ndarray, labelling: np.ndarray, truth: np.ndarray) -> str:
    found = mean_average_precision(ranking, truth), precision_at(ranking, truth, 10)
    return "{:.1f} / {:.1f} / {:.1f}".format(*found, 100 * top_hits(labelling, truth, 1).mean())


def ranking(arguments: Namespace, scratch: Path) -> None:
    """mAP / P@10 of a search, / top-1 of labels: on all of JHMDB, then without the selection clips"""
    (rows, names, truth), others = clips(arguments), ~selected(arguments, scratch)
    cache, head, index = cache_of(arguments, "jhmdb"), head_of(arguments), index_of(arguments)
    videos = [row.video for row in rows]
    for kind, texts in {"names": names, "sentences": listed(SENTENCES), "German": listed(GERMAN)}.items():
        hits = [{hit.video: hit.score for hit in index.retrieve_text(text, len(rows))} for text in texts]
        chances = tssl.classify(cache, labels=texts, head=head).chances
        ours = (
            [[found[v] for found in hits] for v in videos],
            [[chances[v][t] for t in texts] for v in videos],
        )
        for name, scores in {"SigLIP alone": 2 * [alone(cache, videos, texts)], "tssl": ours}.items():
            both = (figures(*np.array(scores)[:, some], truth[some]) for some in (slice(None), others))
            report(f"{kind}, {name}", "; ".join(both))
    for kind, texts in {"names": names, "sentences": listed(SENTENCES), "absent": listed(ABSENT)}.items():
        matches = sum(index.retrieve_text(text, 1)[0].score >= MATCH for text in texts)
        report(f"{kind} for which something matches", f"{matches} of {len(texts)}")


def weight(arguments: Namespace, scratch: Path) -> None:
    """the text stream's weight in the fused feature, on the selection clips"""
    table, grid = selection_table(arguments, scratch), {"text_weight": [0, 0.75, 1.5, 3]}
    show(arguments, cache_of(arguments, "jhmdb"), table, grid=grid, seeds=1)


def fused(arguments: Namespace, scratch: Path) -> None:
    """the fused feature with the text stream, on JHMDB's three splits and on Weizmann"""
    show(arguments, cache_of(arguments, "jhmdb"), splits(arguments))
    show(arguments, cache_of(arguments, "weizmann"), arguments.data / "weizmann.csv")


def hidden(arguments: Namespace, scratch: Path) -> None:
    """recall at 5 of each clip in 10 minutes of joined ones, with the others of its class hidden"""
    (rows, names, truth), source = clips(arguments), cache_of(arguments, "jhmdb")
    order = np.random.default_rng(0).permutation(np.flatnonzero(~selected(arguments, scratch)))
    video, ends = arguments.out / "joined.mp4", [0.0]
    with video_writer(video, JOINED_FPS) as write:
        for clip in order:
            frames = [resized(f.pixels, 240, 320) for f in tssl.read_frames(source.source(rows[clip].video))]
            for pixels in frames:
                write(pixels)
            ends.append(ends[-1] + len(frames) / JOINED_FPS)
            if ends[-1] >= JOINED_SECONDS:
                break
    joined = tssl.extract(video, arguments.out / "joined/cache", like=source.path, views=1).cache
    index = tssl.build_index(joined, arguments.out / "joined/index", head_of(arguments))
    spans, classes = np.column_stack([ends[:-1], ends[1:]]), truth[order[: len(ends) - 1]].argmax(1)
    track, words = joined.reader("text").track(video.name), index.text_moments
    shown = np.searchsorted(ends, track.seconds + 1e-4) - 1
    starts = np.arange(len(words.store))[:, None] * words.window / HOPS
    meets = (starts < spans[:, 1]) & (spans[:, 0] < starts + words.window)  # [window, clip]
    for kind, texts in {"names": names, "sentences": listed(SENTENCES)}.items():
        single, found = unit(track.rows[:][:, 0].astype(np.float32)) @ text_vectors(*texts).T, []
        for clip, ((start, end), label) in enumerate(zip(spans, classes, strict=True)):
            rivals = (classes == label) & (np.arange(len(classes)) != clip)
            frames = np.argsort(np.where(rivals[shown], 1, -single[:, label]))[:5]
            wordings = index.matcher.wordings(texts[label])
            cosines = np.where(meets[:, rivals].any(1), -1, words.store.scores(wordings))
            search = WordSearch(words, index.moments, index.matcher.logits(wordings, cosines), [], [], None)
            hits = search.best(5, True, None)
            ours = any(min(end, hit.end) - max(start, hit.start) >= (end - start) / 2 for hit in hits)
            found.append((clip in shown[frames], ours, np.mean([hit.end - hit.start for hit in hits])))
        frame, ours, length = np.mean(found, 0)
        report(
            kind, f"{100 * ours:.1f} in moments of {length:.1f} s; the best single frames {100 * frame:.1f}"
        )


def tower(arguments: Namespace, scratch: Path) -> None:
    """crops a second of the image tower against `transformers` in fp32; then what int8 costs SigLIP alone"""
    import transformers

    cache, model = cache_of(arguments, "jhmdb"), transformers.AutoModel.from_pretrained(DEFAULT_TEXT_MODEL)
    engine = stored_engine(
        cache.spec.for_text, cache.path / "settings/text", LONG_JOB, torch.device("cpu"), SILENT
    )
    usual = torch.inference_mode(lambda: model.get_image_features(pixel_values=torch.randn(8, 3, 224, 224)))
    rates = np.array([(engine_rate(engine, count=48), 8 / seconds(usual, 2, warm=True)) for _ in range(3)]).T
    report(str(engine), "{:.1f} against {:.1f}: {:.1f}x".format(*np.median([*rates, np.divide(*rates)], 1)))
    (rows, names, truth), chosen = clips(arguments), selected(arguments, scratch)
    videos = [rows[clip].video for clip in np.flatnonzero(chosen)]
    cheap = {"image_size": 28, "views": 1, "flow": False, "fps": 1, "precision": "fp32", "text": True}
    exact = tssl.extract([Source(v, cache.source(v)) for v in videos], arguments.out / "fp32", **cheap).cache
    for texts, (name, own) in product((names, listed(SENTENCES)), {"fp32": exact, "int8": cache}.items()):
        report(f"{name}, {texts[0]} and so on", figures(*2 * [alone(own, videos, texts)], truth[chosen]))


def latency(arguments: Namespace, scratch: Path) -> None:
    """new queries among 100,000 windows, which are mixtures of real ones, over HTTP and as a command"""
    index, ids, names = index_of(arguments), [f"v{number}" for number in range(100)], clips(arguments)[1]
    moments, words = filled(index, 100_000), index.text_moments
    words.store = VectorStore.over(np.concatenate(list(like_real(words, 100_000, 0))))
    shutil.copytree(index.path, large := scratch / "index")
    manifest = read_manifest(large, "index")
    for kind, subindex in {"moments": moments, "text-moments": words}.items():
        subindex.window, subindex.videos, subindex.digests = index.window, ids, ids
        subindex.durations = [index.window * (1 + 999 / HOPS)] * len(ids)
        subindex.write(large / manifest["layers"][kind])
    videos = index.videos
    videos.videos, videos.durations = ids, moments.durations
    videos.write(large / manifest["layers"]["videos"])
    write_manifest(large, "index", **manifest)
    with served(large) as client:
        report("the first query, which loads the model", f"{client(['text=a'])[0]:.0f} ms")
        sentences = [f"{text} {where}" for text in listed(SENTENCES) for where in ("outside", "at home")]
        for kind, texts in {"sentences": sentences, "one or two words": names, "asked before": names}.items():
            times = client([urlencode({"text": text, "moments": True}) for text in texts])
            report(kind, "median {:.0f} ms, p95 {:.0f}".format(*np.percentile(times, [50, 95])))
    for name, path in {"JHMDB": index.path, "100,000 windows": large}.items():
        took, peak = np.median([cost("retrieve", "--text", "pour", "--index", path) for _ in range(5)], 0)
        report(f"`tssl retrieve --text`, {name}", f"{took:.2f} s, {peak:.0f} MB")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--out", type=Path, required=True, help="caches, heads and indexes are kept here")
    run_parts(options.parse_args(), ranking, weight, fused, hidden, tower, latency)
