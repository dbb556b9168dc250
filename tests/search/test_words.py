"""The text stream, search by words and labels from names. One file, so `transformers` is imported once."""

import csv
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import timm
import torch
from fastapi.testclient import TestClient
from helpers import TINY_VIT, Notes, StopAt, command, cosines, everything, noise_video, pixels
from PIL import Image
from sklearn.metrics import average_precision_score

import tssl
from tssl import TsslError
from tssl.cache.writer import CacheWriter, add_text_stream
from tssl.datasets.protocol import make_protocol
from tssl.encoders import files
from tssl.encoders.aligned import with_text_tower
from tssl.encoders.image import load_encoder
from tssl.engines import openvino as openvino_engine
from tssl.engines.base import TorchEngine
from tssl.engines.quantisation import quantise
from tssl.evaluation.scores import score_names
from tssl.features.words import refined, smoothed
from tssl.labelling.validation import labelled_rows
from tssl.video.writer import write_video

TEXTS = ["Someone  POURS", "a", "a dog runs home now"]


def save_aligned(*arguments, **options):
    import aligned  # only the worker that runs these tests pays for it

    return aligned.save_aligned(*arguments, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_aligned(folder := tmp_path_factory.mktemp("siglip"))
    return folder


@pytest.fixture(scope="module")
def worded(tmp_path_factory, finished, clips, model):
    """A finished run that has then gained the text stream. Tests must not change it."""
    shutil.copytree(finished, out := tmp_path_factory.mktemp("worded") / "run")
    return tssl.run(clips / "videos", out, dataset=clips / "dataset.csv", steps=10, text_model=model)


@pytest.mark.parametrize(("family", "activation"), [("siglip", None), ("clip", None), ("clip", "gelu")])
def test_image_and_text_vectors_equal_those_of_transformers(tmp_path, family, activation):
    reference, processor, tokenizer = save_aligned(
        folder := tmp_path / "model", family, activation=activation
    )
    tokenizer.enable_padding(length=24)
    ids = torch.tensor([encoded.ids for encoded in tokenizer.encode_batch([text.lower() for text in TEXTS])])
    expected = reference.get_text_features(input_ids=ids).pooler_output
    np.testing.assert_allclose(tssl.embed_text(TEXTS, folder), expected, atol=2e-5)

    video = noise_video(tmp_path / "a.mp4", frames=2)
    images = [Image.fromarray(frame.pixels) for frame in tssl.read_frames(video)]
    expected = reference.get_image_features(**processor(images, return_tensors="pt")).pooler_output
    cache = tssl.extract(video, tmp_path / "cache", encoder=folder, fit="crop", text_model=folder).cache
    for found in (cache.tokens("a.mp4"), cache.reader("text").rows("a.mp4")):
        assert cosines(found[:, 0], expected).min() > 0.9999

    torch.save(
        {key: value.bfloat16() for key, value in reference.state_dict().items()}, folder / "pytorch_model.bin"
    )
    exact = tssl.embed_text(TEXTS, folder)
    (folder / "model.safetensors").unlink()
    assert cosines(tssl.embed_text(TEXTS, folder), exact).min() > 0.999
    assert load_encoder(str(folder), projected=True).info.dim == exact.shape[1]


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_image_tower_runs_on_openvino(tmp_path, family):
    save_aligned(tmp_path, family)
    tower, crops = load_encoder(str(tmp_path), projected=True), pixels(8)
    expected, graph = (
        TorchEngine(tower, "fp32", torch.device("cpu")).embed(crops),
        openvino_engine.convert(tower, 32),
    )
    np.testing.assert_allclose(
        openvino_engine.OpenVinoEngine(graph, "fp32").embed(crops), expected, atol=1e-3
    )
    quantised = openvino_engine.OpenVinoEngine(quantise(graph, crops), "int8")
    assert cosines(quantised.embed(crops), expected).min() > 0.99


def test_a_clip_of_timm_keeps_its_projection_unless_the_cache_was_made_without(tmp_path, monkeypatch):
    arguments = TINY_VIT | {"num_classes": 24}
    clip = timm.create_model("vit_base_patch16_clip_224.openai", act_layer="quick_gelu", **arguments).eval()
    clip.pretrained_cfg |= {"input_size": (3, 32, 32)}
    for block in clip.blocks:
        block.mlp.fc1.weight.data *= 10
    timm.models.save_for_hf(clip, folder := tmp_path / "clip", model_args=arguments, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_args": arguments})
    )  # GELU, as timm has it
    loaded = load_encoder(str(folder), projected=True)
    torch.testing.assert_close(loaded(pixels(2)), clip(loaded.normalised(pixels(2))), atol=1e-5, rtol=0)

    videos = [noise_video(tmp_path / f"{name}.mp4") for name in "ab"]
    with monkeypatch.context() as released:
        released.setattr("tssl.encoders.video.loading.load_encoder", lambda *given: load_encoder(*given[:3]))
        tssl.extract(videos[0], tmp_path / "old", encoder=folder)
    old = tssl.extract(videos[1], tmp_path / "old").cache
    np.testing.assert_array_equal(old.tokens("a.mp4")[:, 0], old.tokens("b.mp4")[:, 0])
    assert (old.dim, tssl.extract(videos[0], tmp_path / "new", encoder=folder).cache.dim) == (48, 24)


def test_a_sentencepiece_model_gives_the_tokens(model, tmp_path):
    """SigLIP 2 has one. Its padding is 0, and 1 ends a text."""
    shutil.copytree(model, folder := tmp_path / "model")
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    options = {"model_prefix": folder / "tokenizer", "model_type": "char", "minloglevel": 2} | ids
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a red cup"]), **options)
    tokens = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("red cup")
    reference, padded = save_aligned(tmp_path / "same")[0], [*tokens, 1, *[0] * (23 - len(tokens))]
    expected = reference.get_text_features(input_ids=torch.tensor([padded])).pooler_output
    np.testing.assert_allclose(tssl.embed_text("Red cup", folder), expected, atol=2e-5)


def test_the_names_of_timm_lead_to_whole_models():
    assert with_text_tower("vit_base_patch16_siglip_224.v2_webli") == "google/siglip2-base-patch16-224"
    assert with_text_tower("vit_base_patch32_clip_quickgelu_224.openai") == "openai/clip-vit-base-patch32"
    assert with_text_tower("vit_large_patch14_clip_336.openai") == "openai/clip-vit-large-patch14-336"
    assert with_text_tower("owner/model") == "owner/model"


def test_the_size_of_a_download_is_said_before_it_starts(model, monkeypatch):
    notes, asked = Notes(), []

    def download(repository, file, dry_run=False):
        asked.append(dry_run or f"{file} of {repository} from huggingface.co (1,500.0 MB)" in notes.text)
        return SimpleNamespace(file_size=1.5e9) if dry_run else model / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert files.find_text_model("nobody/nothing", notes).weights == model / "model.safetensors"
    assert asked == [True] * 8


def test_a_cache_gains_the_stream_and_keeps_the_rest(worded, finished, clips, encoder, model, tmp_path):
    cache, before = worded.extraction.cache, everything(finished / "cache")
    assert {video: rows[:6] for video, rows in everything(cache.path).items()} == before
    assert worded.extraction.crops == 2 * 18  # of the text model alone
    assert (len(worded.extraction.extracted), worded.extraction.unchanged) == (18, 0)
    assert worded.head.manifest["weights"] == tssl.Head.load(finished / "head").manifest["weights"]
    assert "text" in worded.head.fused_weights()

    options = {"encoder": encoder, "precision": "fp32", "text_model": model}
    for shard in ("0/2", "1/2"):
        tssl.extract(clips / "videos", tmp_path / "new", shard=shard, **options)
    assert everything(tmp_path / "new") == everything(cache.path)
    assert tssl.extract(clips / "videos", tmp_path / "new").unchanged == 18
    like = tssl.extract(clips / "videos", tmp_path / "like", like=cache.path, views=1)
    assert (like.crops, like.cache.spec.text) == (0, cache.spec.text)
    assert (
        tssl.extract(clips / "videos", tmp_path / "less", like=cache.path, text=False).cache.spec.text is None
    )

    tssl.import_features(tssl.export(cache, tmp_path / "all.h5"), tmp_path / "imported")
    assert everything(tmp_path / "imported") == everything(cache.path)
    tssl.drop(tmp_path / "new", cache.video_ids[:3])
    assert len(tssl.compact(tmp_path / "new").reader("text")) == 15
    assert tssl.verify(tmp_path / "new").sound


def test_a_stopped_stream_is_named_and_resumed_for_every_video(finished, worded, clips, model, tmp_path):
    shutil.copytree(finished / "cache", out := tmp_path / "cache")
    with pytest.raises(KeyboardInterrupt):
        tssl.extract(clips / "videos", out, text_model=model, progress=StopAt(10))
    with pytest.raises(TsslError, match=r"lack the stream text .* run `tssl extract` again"):
        tssl.build_index(out, tmp_path / "index")
    shutil.copytree(model, moved := tmp_path / "moved")
    resumed = tssl.extract(noise_video(tmp_path / "new.mp4"), out, text_model=moved)
    assert 2 < resumed.crops - 4 * 2 - 2 < 2 * 18  # beside the new video's tokens and text vectors
    assert resumed.cache.spec.text.encoder.name == str(moved)
    assert everything(out).items() > everything(worded.extraction.cache.path).items()


def test_wrong_models_are_refused_before_any_work(worded, finished, clips, encoder, tmp_path):
    for name, message in ((encoder, "has no text tower"), ("siglip", "unknown text model 'siglip'")):
        with pytest.raises(TsslError, match=message):
            tssl.extract(clips / "videos", tmp_path / "cache", text_model=name)
    assert not (tmp_path / "cache").exists()
    save_aligned(other := tmp_path / "other", seed=1)
    with pytest.raises(TsslError, match=r"has the text stream of .*siglip.*, not .*other"):
        tssl.extract(clips / "videos", worded.extraction.cache.path, text_model=other)
    with pytest.raises(TsslError, match=r"reads the stream text.* add it with `extract --text`"):
        tssl.build_index(finished / "cache", tmp_path / "index", worded.head)
    shutil.copytree(finished / "cache", cache := tmp_path / "cache")
    tssl.extract(clips / "videos", cache, text_model=other)
    with pytest.raises(TsslError, match=r"reads the text stream of .*siglip.* has that of .*other"):
        tssl.build_index(cache, tmp_path / "index", worded.head)
    save_aligned(other, seed=2)
    with pytest.raises(TsslError, match=r"weights of .*other have changed"):
        tssl.classify(cache, labels="a,b")


def test_a_file_gets_the_vector_of_its_indexed_copy(worded, clips, tmp_path):
    video, cache = worded.index.video_ids[0], worded.extraction.cache
    headless = tssl.build_index(cache, tmp_path / "index")
    for index in (worded.index, headless):
        assert list(index.videos.weights)[:2] == ["static", "text"]
        looks = 48 + index.videos.fusion.statistics["text"].shape[1]  # neither counts as motion
        assert np.flatnonzero(index.videos.scales(1))[0] == looks
        assert cosines(index.embed(clips / "videos" / video), index.vector(video)) > 0.9999
    assert (
        cosines(tssl.embed(clips / "videos" / video, worded.head.path), worded.index.vector(video)) > 0.9999
    )
    fitted = tssl.fit(cache, clips / "dataset.csv", tmp_path / "model", worded.head, folds=0)
    ours, theirs = (tssl.classify(source, fitted).chances[video] for source in (clips / "videos", cache))
    assert ours == pytest.approx(theirs, abs=1e-3)
    ours, theirs = (
        tssl.classify(source, labels="a,b", head=worded.head) for source in (clips / "videos", cache)
    )
    assert ours.chances[video] == pytest.approx(theirs.chances[video], abs=1e-2)


@pytest.fixture(scope="module")
def planted(tmp_path_factory, model, encoder):
    """The text stream is made of the words' own vectors: each clip shows one, and a recording all in turn."""
    folder, names = tmp_path_factory.mktemp("planted"), ["a red cup", "my old dog", "to go up"]
    (videos := folder / "videos").mkdir()
    for number in range(6):
        noise_video(videos / f"{number}.mp4", seed=number)
    write_video(videos / "long.mp4", (np.full((32, 32, 3), 2 * n, np.uint8) for n in range(90)), 5)
    real = tssl.extract(videos, folder / "real", encoder=encoder, text_model=model).cache
    cache = tssl.extract(videos, folder / "cache", like=real.path, text=False).cache
    vectors = tssl.embed_text(names, model)
    vectors = np.linalg.pinv(
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    ).T  # each meets one name
    add_text_stream(cache.path, real.spec)
    with CacheWriter(cache.path, real.spec) as writer:
        for video in cache.video_ids:
            seconds = real.reader("text").timestamps(video)
            shown = (seconds // 6).astype(int) if video == "long.mp4" else [int(video[0]) % 3] * len(seconds)
            writer.begin(video, 0, 0, str(videos / video), "", cache.digest(video), "text")
            writer.add(video, vectors[shown][:, None], seconds, True, "text")
    index = tssl.build_index(cache.path, folder / "index")
    return SimpleNamespace(names=names, cache=cache.path, index=index, folder=folder)


def test_words_find_the_videos_and_the_moments_that_show_them(planted, capsys):
    index = planted.index
    for number, name in enumerate(planted.names):
        hits = index.retrieve_text(name.upper(), 7)
        assert {hit.video for hit in hits[:3]} == {f"{number}.mp4", f"{number + 3}.mp4", "long.mp4"}
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
        best = index.retrieve_text(name, 1, within="long.mp4")[0]
        assert 6 * number - 1.5 <= best.start < best.end <= 6 * number + 7.5
    arguments = "retrieve", "--text", planted.names[1], "--index", index.path, "--moments", "-k", 3
    found = json.loads(command(capsys, *arguments, "--json", "--out", "hits.csv").out)
    assert found == [vars(hit) for hit in index.retrieve_text(planted.names[1], 3, moments=True)]
    with open("hits.csv", encoding="utf-8-sig") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {planted.names[1]}


def test_feedback_never_raises_the_best_score(planted):
    index, wordings = planted.index, planted.index.matcher.wordings(planted.names[0])
    best = index.matcher.logits(wordings, index.text_moments.store.scores(wordings)).max()
    for moments in (False, True):
        score = index.retrieve_text(planted.names[0], 1, moments=moments)[0].score
        assert 2 * np.log(score / (1 - score)) == pytest.approx(best, abs=1e-3)


def test_examples_move_their_likes_and_are_no_results(planted):
    def rank(**examples):  # by motion, since a file does not get the planted text vectors
        return [hit.video for hit in planted.index.retrieve_text(planted.names[0], 7, motion=1, **examples)]

    for copied, other in (("0.mp4", "3.mp4"), ("3.mp4", "0.mp4")):  # the words match both equally
        liked, disliked = (rank(**{kind: planted.folder / "videos" / copied}) for kind in ("like", "unlike"))
        assert liked.index(copied) < liked.index(other)
        assert disliked.index(copied) > disliked.index(other)
    assert set(rank(like=["0.mp4"], unlike=["1.mp4"])) == set(rank()) - {"0.mp4", "1.mp4"}


def test_nothing_matches_if_every_logit_is_low(planted, capsys, monkeypatch):
    monkeypatch.setattr("tssl.encoders.text._SIGLIP_MATCH", 50)
    result = command(
        capsys, "retrieve", "--text", "a red cup", "--index", planted.index.path, "--all", "--json"
    )
    assert (result.code, json.loads(result.out)) == (0, [])
    assert "Nothing here matches" in result.err


def test_alike_spans_are_drawn_together_and_raised_only_by_a_match():
    fused = np.array([[1, 0], [1, 0], [0, 1.0]])
    np.testing.assert_allclose(refined(np.array([-1, -8, -2.0]), fused), [-4, -5, -2])
    np.testing.assert_allclose(refined(np.array([12, 5, -2.0]), fused), [9 + 6, 8 + 6, -2], atol=1e-6)
    for second, expected in ((3, [12, 5, -2]), (4, [9, 8, -2])):  # the first two windows overlap, or touch
        np.testing.assert_allclose(
            smoothed(np.array([12, 5, -2.0]), fused, np.array([0, second, 9])), expected
        )


def test_a_query_by_words_imports_neither_pytorch_nor_transformers(planted):
    script = "import sys, tssl; tssl.retrieve_text('a', sys.argv[1]); "
    script += "assert not {'torch', 'transformers'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", script, planted.index.path]).returncode == 0


def test_bad_queries_get_a_clear_answer(planted, finished, capsys):
    for text, message in (
        ("", "is empty"),
        (" _\t", "is empty"),
        ("a" * 24, "too long"),
        ("a " * 10**6, "too long"),
    ):
        result = command(capsys, "retrieve", "--text", text, "--index", planted.index.path)
        assert (result.code, message in result.err) == (2, True)
    result = command(capsys, "retrieve", "--text", "a", "--index", finished / "index")
    assert f"--out {finished / 'cache'} --text`, then `tssl index" in result.err.replace("\n", "")
    for labels, message in (
        ("a, a,", "2 to 1,000 names"),
        ("a|b,c", "several labels"),
        ("a,A", "spell them alike"),
    ):
        with pytest.raises(TsslError, match=message):
            tssl.classify(planted.cache, labels=labels)
    with pytest.raises(TsslError, match="add it with `tssl extract --text`"):
        tssl.classify(finished / "cache", labels="a,b")
    assert len(planted.index.matcher.encoder.token_ids("a<eos>")) == 7  # it stays text


def test_names_give_tables_that_fit_and_evaluate_read(planted, capsys, tmp_path):
    names = planted.names
    assert (
        command(capsys, "classify", planted.cache, "--labels", ", ".join(names), "--out", "a.csv").code == 0
    )
    with open("a.csv", encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)][:6] == 2 * names
    assert tssl.fit(planted.cache, "a.csv", tmp_path / "model", folds=0).labels == sorted(names)

    rows = [
        row
        for row in tssl.classify(planted.cache, labels=names, timeline=True).rows
        if row.video == "long.mp4"
    ]
    assert [row.label for row in rows] == names
    assert [row.end for row in rows] == pytest.approx([6, 12, 18], abs=0.8)

    lines = (f"{n}.mp4,{names[(n + (n == 5)) % 3]},{'test' if n else 'train'}" for n in range(6))
    (table := tmp_path / "table.csv").write_text("\n".join(["video,label,split", *lines]))
    scores = tssl.evaluate(planted.cache, table)["names"]
    assert (scores["top1"], scores["top5"], scores["p10"]) == pytest.approx((80, 100, 100 / 3))
    assert 100 * average_precision_score([1, 0, 0, 0, 1], range(5, 0, -1)) / 3 < scores["map"] < 100


def test_timelines_are_scored_from_names_and_learn_from_the_stream(planted, finished, tmp_path):
    marks = (f"long.mp4,{6 * n},{6 * n + 6},{name},test" for n, name in enumerate(planted.names))
    lines = [
        "video,start,end,label,split",
        *marks,
        *(f"{n}.mp4,0,0.2,{planted.names[n]},train" for n in range(3)),
    ]
    (table := tmp_path / "marks.csv").write_text("\n".join(lines))
    cache = tssl.FeatureCache.open(planted.cache)
    scores = score_names(cache, make_protocol(labelled_rows(cache, table, Notes()), table), None, {}, Notes())
    assert (scores["edit"], scores["accuracy"] > 90) == (100, True)
    model = tssl.fit(cache, table, tmp_path / "model", folds=0)
    assert "text axes" in model.weights
    with pytest.raises(TsslError, match="reads the stream text"):
        model.predict(finished / "cache")


def test_the_server_searches_and_labels_by_words(planted):
    client, name = TestClient(tssl.create_app(planted.index), base_url="http://localhost"), planted.names[0]

    def get(route, **parameters):
        return client.get(f"/api/{route}", params=parameters)

    found = get("search", text=name, video="0.mp4", k=3, **{"not": ["1.mp4", "2.mp4"]}).json()
    expected = planted.index.retrieve_text(name, 3, like=["0.mp4"], unlike=["1.mp4", "2.mp4"])
    assert [(hit["video"], hit["score"]) for hit in found] == [(hit.video, hit.score) for hit in expected]
    assert "is empty" in get("search", text="").json()["detail"]
    assert get("search", text=name, **{"not": str(planted.folder / "videos/0.mp4")}).status_code == 404
    for video in ({}, {"video": "long.mp4"}):
        rows = tssl.classify(planted.cache, labels=planted.names, timeline=bool(video)).rows
        found = get("classify", labels=",".join(planted.names), **video).json()
        assert [(row["video"], row["label"], row.get("end")) for row in found] == [
            (row.video, row.label, row.end) for row in rows if row.video == video.get("video", row.video)
        ]
