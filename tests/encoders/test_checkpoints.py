import argparse
import json
import re

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import cosines

import tssl
from tssl import TsslError
from tssl.encoders.image import load_encoder
from tssl.train.trainable import write_encoder

VIT = "vit_tiny_patch16_224", {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2}
SWIN = "swin_tiny_patch4_window7_224", {"embed_dim": 16, "depths": (2, 1), "num_heads": (1, 2)}
JUNK = torch.zeros(3)


def made(kind, seed=0):
    torch.manual_seed(seed)
    model = timm.create_model(kind[0], num_classes=0, **kind[1]).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def assert_same(encoder, model):
    crops = torch.randint(256, (2, encoder.info.image_size, encoder.info.image_size, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(v) for v in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    expected = model(((crops / 255 - mean) / std).permute(0, 3, 1, 2))
    torch.testing.assert_close(encoder(crops), expected, atol=1e-4, rtol=1e-4)


def prefixed(model, prefix, *extras):
    return {prefix + key: value for key, value in model.state_dict().items()} | dict.fromkeys(extras, JUNK)


LAYOUTS = {
    "dino": lambda teacher, student: {
        "student": prefixed(student, "module.backbone.", "module.head.last_layer.weight_g"),
        "teacher": prefixed(teacher, "backbone.", "head.mlp.0.weight"),
        "args": argparse.Namespace(arch="vit_small", lr=np.float64(1e-3)),
        "optimizer": {"param_groups": [{"lr": np.float64(1e-3)}]},
    },
    "ibot": lambda teacher, student: {
        "state_dict": prefixed(teacher, "", "head.last_layer2.weight_v"),
        "student": prefixed(student, "module.backbone.", "module.backbone.masked_embed"),
    },
    "mugs": lambda teacher, student: {
        "teacher": prefixed(teacher, "backbone.", "backbone.relation_blocks.0.norm1.weight", "group_head.w"),
        "student": prefixed(
            student, "module.backbone.", "module.instance_head.w", "module.local_group_head.w"
        ),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_training_checkpoint_gives_its_teacher_or_its_student(tmp_path, layout):
    teacher, student = made(VIT), made(VIT, 1)
    torch.save(LAYOUTS[layout](teacher, student), tmp_path / "checkpoint.pth")
    first, second = (load_encoder(f"{tmp_path}/checkpoint.pth{part}") for part in ("", "#student"))
    assert_same(first, teacher)
    assert_same(second, student)
    assert first.info.weights != second.info.weights


def test_an_esvit_swin_loads_and_is_stored_for_plain_timm(tmp_path):
    model = made(SWIN)
    extras = "head_dense.mlp.0.weight", "layers.0.blocks.1.attn_mask"
    state = {
        k.replace("layers.1.downsample", "layers.0.downsample"): v
        for k, v in prefixed(model, "", *extras).items()
    }
    torch.save({"teacher": state}, tmp_path / "esvit.pth")
    encoder = load_encoder(str(tmp_path / "esvit.pth"))
    assert_same(encoder, model)
    write_encoder(tmp_path, encoder)
    assert_same(encoder, timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.1.attn.proj.bias"), "lacks blocks.1.attn.proj.bias"),
        (lambda state: state.update({"blocks.0.gate": JUNK}), "no place for blocks.0.gate"),
        (lambda state: state.update({"norm.bias": JUNK}), "other shapes in norm.bias"),
        (lambda state: state.pop("patch_embed.proj.weight"), "no ViT or Swin"),
        (lambda state: state.update(epoch=3), "no state_dict"),
        (lambda state: state.update(hook=print), "pickled code (print)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, message):
    change(state := made(VIT).state_dict())
    torch.save(state, tmp_path / "bad.pth")
    with pytest.raises(TsslError, match=rf"bad\.pth.*{re.escape(message)}"):
        load_encoder(str(tmp_path / "bad.pth"))


def test_a_cut_file_a_missing_part_and_a_mistyped_path_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    torch.save({"teacher": made(VIT).state_dict()}, "a.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:5000])
    for name, message in {
        "cut.pth": "damaged",
        "a.pth#student": "no 'student', only teacher",
        "models/typo": "unknown encoder",
        "typo/a.pth": "unknown encoder",
    }.items():
        with pytest.raises(TsslError, match=message):
            load_encoder(name)


def test_a_cache_follows_a_checkpoint_that_has_moved(tmp_path, clips):
    safetensors.torch.save_file(made(VIT).state_dict(), first := tmp_path / "a.safetensors")
    tssl.extract(clips / "videos/rise", tmp_path / "cache", encoder=first, precision="fp32")
    moved = first.rename(tmp_path / "b.safetensors")
    assert tssl.extract(clips / "videos/rise", tmp_path / "cache", encoder=moved).unchanged == 3
    safetensors.torch.save_file(made(VIT, 1).state_dict(), first)
    with pytest.raises(TsslError, match="weights"):
        tssl.extract(clips / "videos/rise", tmp_path / "cache", encoder=first)


def test_a_transformers_model_of_another_kind_is_refused(tmp_path):
    safetensors.torch.save_file({"weight": JUNK}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_act": "gelu"}))
    with pytest.raises(TsslError, match="'bert' model"):
        load_encoder(str(tmp_path))


def test_dinov2_by_its_hugging_face_id_is_timm_s(data):
    try:
        ours, timms = load_encoder("facebook/dinov2-small"), load_encoder("vit_small_patch14_dinov2.lvd142m")
    except TsslError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    crops = torch.from_numpy(
        next(tssl.read_frames(data / "formats/ucf101.avi")).pixels[None, :224, :224].copy()
    )
    assert cosines(ours(crops), timms(crops)) > 0.99999
