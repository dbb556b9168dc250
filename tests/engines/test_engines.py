import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import MODELS, Notes, cosines, noise_video, save_encoder, shaken
from PIL import Image

import tssl
from tssl import TsslError
from tssl._core import hardware
from tssl.encoders.image import load_encoder
from tssl.encoders.info import DEFAULT_ENCODER
from tssl.engines import choice, graphs, quantisation
from tssl.engines import openvino as openvino_engine
from tssl.engines.base import TorchEngine

CPU = torch.device("cpu")


def random_crops(count, seed=0):
    return torch.randint(
        256, (count, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )


@pytest.mark.parametrize("kind", MODELS)
def test_every_engine_gives_timm_s_features(tmp_path, kind):
    architecture, arguments, pooling = MODELS[kind]
    encoder = load_encoder(save_encoder(tmp_path, architecture, arguments))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1})
    crops = random_crops(3)
    with torch.no_grad():
        images = torch.stack([transform(Image.fromarray(crop.numpy())) for crop in crops])
        expected = model.forward_features(images)[:, 0] if pooling == "cls" else model(images)
    assert (encoder.info.pooling, encoder.info.dim) == (pooling, expected.shape[1])
    graph = openvino_engine.convert(encoder, 32)
    for engine in (TorchEngine(encoder, "fp32", CPU), openvino_engine.OpenVinoEngine(graph, "fp32")):
        np.testing.assert_allclose(engine.embed_all(crops), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_stays_close(encoder, precision):
    model, crops = load_encoder(encoder), random_crops(4)
    half, full = (TorchEngine(model, p, CPU).embed_all(crops) for p in (precision, "fp32"))
    assert 0.999 < cosines(half, full).min() < 1


def test_weights_that_do_not_fit_are_refused(tmp_path):
    save_encoder(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["blocks.1.mlp.fc1.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(TsslError, match=r"blocks\.1\.mlp\.fc1\.weight"):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize("name", ["vit_smal_patch16_224.dino", "vit_small_patch16_224.dinoo", "./nowhere"])
def test_an_unknown_encoder_gets_a_suggestion(name):
    nearest = "patch14_dinov2" if "nowhere" in name else r"patch16_224\.dino"
    with pytest.raises(TsslError, match=f"unknown encoder .* such as vit_small_{nearest}"):
        load_encoder(name)


def test_fidelity_sees_lost_change_that_the_plain_cosine_misses():
    rng = np.random.default_rng(0)
    scene = 30 * rng.normal(size=(1, 200))
    truth = scene + rng.normal(size=(16, 200))
    cosine, centred = choice.fidelity(scene + rng.normal(size=(16, 200)), truth, [8, 8])
    assert cosine > 0.995
    assert abs(centred) < 0.1
    assert choice.fidelity(truth, truth, [8, 8]) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("bf16", "int8", "crops", "expected"),
    [
        (True, True, 10**6, ["int8", "bf16"]),
        (True, False, 1000, ["bf16"]),
        (True, True, 50, []),
        (False, True, 10**6, ["int8"]),
        (False, True, 150, []),
        (False, False, 10**6, []),
    ],
)
def test_auto_tries_what_the_cpu_has_and_the_job_repays(monkeypatch, bf16, int8, crops, expected):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: bf16)
    monkeypatch.setattr(hardware, "has_fast_int8", lambda: int8)
    assert choice._precisions("auto", CPU, crops) == expected


@pytest.mark.parametrize(("int8_noise", "tried"), [(0.0, ["int8"]), (0.5, ["int8", "bf16"])])
def test_auto_stops_at_the_first_faithful_engine(encoder, monkeypatch, int8_noise, tried):
    model = load_encoder(encoder)

    class Fake(TorchEngine):
        def __init__(self, precision):
            super().__init__(model, "fp32", CPU)
            self.precision, self.noise = precision, int8_noise * (precision == "int8")

        def embed_all(self, crops):
            tokens = super().embed_all(crops)
            return tokens + self.noise * np.random.default_rng(0).normal(size=tokens.shape)

    monkeypatch.setattr(choice, "_precisions", lambda *_: ["int8", "bf16"])
    monkeypatch.setattr(choice, "_engine_maker", lambda *_: Fake)
    engine, trials = choice.choose_engine(
        model, 32, "auto", CPU, 10**6, torch.Tensor, lambda: [random_crops(8)], Notes()
    )
    assert (engine.precision, [trial.precision for trial in trials]) == (tried[-1], tried)


def test_auto_falls_back_to_fp32_when_nothing_is_faithful(encoder, monkeypatch):
    monkeypatch.setattr(choice, "_precisions", lambda *_: ["bf16"])
    monkeypatch.setitem(choice._FAITHFUL, "tokens", (2, 2))
    engine, trials = choice.choose_engine(
        load_encoder(encoder), 32, "auto", CPU, 10**6, None, lambda: [random_crops(8)], Notes()
    )
    assert (engine.precision, len(trials)) == ("fp32", 1)


def test_int8_spares_the_pixels_the_last_layer_and_the_cls_row_whatever_the_batch(encoder):
    graph, crops = openvino_engine.convert(load_encoder(encoder), 32), random_crops(7)
    engine = openvino_engine.OpenVinoEngine(quantisation.quantise(graph, crops), "int8")
    layers = [op for op in engine.graph.get_ordered_ops() if op.get_type_name() in ("Convolution", "MatMul")]
    spared = [op for op in layers if op.input_value(1).get_node().get_type_name() == "Constant"]
    assert len(layers) == 9
    assert [list(op.shape) for op in spared] == [
        [4, 48, 4, 4],
        [4, 17, 144],
        [4, 1, 48],
        [4, 1, 192],
        [4, 1, 48],
    ]
    np.testing.assert_array_equal(engine.embed(crops), [engine.embed(crop[None])[0] for crop in crops])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("dot_products", [False, True])
def test_int8_follows_fp32_on_other_crops_than_it_was_calibrated_on(
    tmp_path, monkeypatch, kind, dot_products
):
    monkeypatch.setattr(quantisation, "has_int8", lambda: dot_products)
    model, crops = (
        shaken(load_encoder(save_encoder(tmp_path, *MODELS[kind][:2], gain=1))),
        random_crops(8, seed=1),
    )
    graph = quantisation.quantise(openvino_engine.convert(model, 32), random_crops(16))
    assert len(graphs.operations(graph, "FakeQuantize")) >= 4
    engine, expected = (
        openvino_engine.OpenVinoEngine(graph, "int8"),
        TorchEngine(model, "fp32", CPU).embed(crops),
    )
    assert min(choice.fidelity(engine.embed(crops), expected, [8])) > 0.95

    def kind_of(op):
        return op.get_rt_info()["layerType"].astype(str)

    # OpenVINO's workers would race to convert weights, which sometimes gives wrong ones.
    converted = (op for op in engine._compiled.get_runtime_model().get_ops() if kind_of(op) == "Convert")
    assert "Const" not in {kind_of(op.input_value(0).get_node()) for op in converted}


def test_int8_gives_queries_and_keys_ranges_of_their_own(encoder, monkeypatch):
    monkeypatch.setattr(quantisation, "has_int8", lambda: True)
    graph = quantisation.quantise(openvino_engine.convert(load_encoder(encoder), 32), random_crops(4))
    attention = next(
        op for op in graph.get_ordered_ops() if op.get_type_name() == "ScaledDotProductAttention"
    )
    queries, keys = (value.get_node() for value in attention.input_values()[:2])
    assert (queries.get_type_name(), keys.get_type_name()) == ("FakeQuantize", "FakeQuantize")
    assert queries.input_value(2).get_node().data != keys.input_value(2).get_node().data


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_int8_without_dot_products_runs_integer_kernels_that_equal_exact_arithmetic(
    tmp_path, monkeypatch, kind
):
    graph = openvino_engine.convert(load_encoder(save_encoder(tmp_path, *MODELS[kind][:2])), 32)
    crops = random_crops(8)

    def integer_layers(engine):
        facts = [op.get_rt_info() for op in engine._compiled.get_runtime_model().get_ops()]
        return [
            f["layerType"].astype(str) for f in facts if f["primitiveType"].astype(str).lower().endswith("i8")
        ]

    monkeypatch.setattr(graphs, "_has_bf16", lambda: False)
    monkeypatch.setattr(quantisation, "has_int8", lambda: True)
    foreign = quantisation.quantise(graph, crops)
    for module in (openvino_engine, quantisation):
        monkeypatch.setattr(module, "has_int8", lambda: False)
    assert not {"Convolution", "FullyConnected"} & {
        *integer_layers(openvino_engine.OpenVinoEngine(foreign, "int8"))
    }
    own = openvino_engine.OpenVinoEngine(quantisation.quantise(graph, crops), "int8")
    assert integer_layers(own).count("Convolution") >= 4
    monkeypatch.setattr(openvino_engine, "has_7_bit_weights", lambda graph: False)
    exact = openvino_engine.OpenVinoEngine(own.graph, "int8")
    assert cosines(own.embed(crops), exact.embed(crops)).min() > 0.9995


def test_converting_disturbs_no_thread_that_uses_or_converts_the_encoder(encoder):
    model, crops = load_encoder(encoder), random_crops(4)
    reference = TorchEngine(model, "fp32", CPU)
    expected = reference.embed(crops)
    with ThreadPoolExecutor(2) as pool:
        converted = [pool.submit(openvino_engine.convert, model, 32) for _ in range(4)]
        while not all(graph.done() for graph in converted):
            np.testing.assert_allclose(reference.embed(crops), expected, atol=1e-4)
    for graph in converted:
        found = openvino_engine.OpenVinoEngine(graph.result(), "fp32").embed(crops)
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_auto_ends_on_openvino_int8_for_the_default_architecture(tmp_path, monkeypatch):
    """The encoder has three of the twelve blocks."""
    architecture = DEFAULT_ENCODER.partition(".")[0]
    encoder = save_encoder(tmp_path / "encoder", architecture, {"depth": 3}, size=224, gain=1)
    monkeypatch.setattr(choice, "MIN_CROPS_TO_CONVERT", 0)
    video, notes = noise_video(tmp_path / "noise.mp4", frames=16), Notes()
    tssl.extract(video, tmp_path / "cache", encoder=encoder, views=1, device="cpu", progress=notes)
    assert "with OpenVINO int8 on CPU" in notes.text


def test_an_encoder_that_does_not_convert_falls_back_aloud_unless_it_is_the_default(encoder, monkeypatch):
    model, notes = load_encoder(encoder), Notes()
    arguments = CPU, 10**6, torch.Tensor, lambda: [random_crops(8)], notes
    monkeypatch.delattr(torch.export, "export")
    engine, _ = choice.choose_engine(model, 32, "auto", *arguments)
    assert (str(engine), notes.text.count("OpenVINO cannot convert")) == ("PyTorch fp32 on CPU", 1)
    with pytest.raises(TsslError, match=r"cannot convert .* choose precision auto or fp32"):
        choice.choose_engine(model, 32, "int8", *arguments)
    model.info = replace(model.info, name=DEFAULT_ENCODER)
    with pytest.raises(TsslError, match=r"fault of tssl.* precision fp32"):
        choice.choose_engine(model, 32, "auto", *arguments)
    engine, _ = choice.choose_engine(model, 32, "fp32", *arguments)
    assert (str(engine), notes.text.count("OpenVINO cannot convert")) == ("PyTorch fp32 on CPU", 2)


def test_int8_travels_with_the_cache_and_the_index(tmp_path, clips):
    encoder = save_encoder(tmp_path / "encoder")
    first = tssl.extract(clips / "videos", tmp_path / "a", encoder=encoder, precision="int8").cache
    assert first.trials[0]["cosine"] > 0.98
    Path(encoder, "model.safetensors").unlink()  # from here on, only the stored model can serve
    video = clips / "videos/rise/rise_01.mp4"
    second = tssl.extract(video, tmp_path / "b", like=tmp_path / "a").cache
    np.testing.assert_array_equal(second.tokens(video.name)[:, 0], first.tokens("rise/rise_01.mp4")[:, 0])
    tssl.build_index(first, tmp_path / "index")
    (tmp_path / "a").rename(tmp_path / "moved")
    best = tssl.retrieve(video, tmp_path / "index")[0]
    assert (best.video, best.score) == ("rise/rise_01.mp4", pytest.approx(1, abs=1e-5))


def test_nothing_touches_the_network_or_writes_telemetry(tmp_path, clips, encoder):
    # The hook refuses each attempt before it is made, in forked children too.
    script = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        open({str(tmp_path / "attempts")!r}, "a").write(f"{{event}} {{arguments}}")
        raise OSError("refused")
sys.addaudithook(refuse)
import tssl
tssl.extract({str(clips / "videos/rise")!r}, "cache", encoder={encoder!r}, precision="int8")
"""
    quiet = ("CI", "OPENVINO_TELEMETRY_OPTOUT", "PYTEST_CURRENT_TEST")
    environment = {k: v for k, v in os.environ.items() if k not in quiet} | {"HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not (tmp_path / "attempts").exists()
    assert not (tmp_path / "intel").exists()
