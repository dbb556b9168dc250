"""tssl shares its machine, and meets other systems' ways. Those are imitated here."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_HEAD, noise_video, token_cache, walks

import tssl
from tssl import TsslError
from tssl._core import hardware, limits
from tssl._core.artefact import LOCK, write_file
from tssl._core.locks import locked
from tssl._core.progress import Progress
from tssl.cache.parts import Part
from tssl.engines.base import TorchEngine
from tssl.video import isolation

GB = 10**9


def python(code, *arguments, **variables):
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    return subprocess.check_output([sys.executable, "-c", code, *arguments], env=plain | variables, text=True)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "350000 100000", "memory.max": 2 * GB}),
        (
            "0::/job/step",
            {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": 2 * GB},
        ),
        (
            "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 400000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2 * GB,
            },
        ),
    ],
)
def test_workers_follow_the_cgroup(tmp_path, monkeypatch, membership, files):
    for name, value in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(limits, "_quota", limits._quota.__wrapped__)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 128)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.delitem(sys.modules, "torch")
    limits.share_cores()
    assert (limits.core_count(), os.environ["OMP_NUM_THREADS"]) == (4, "4")
    assert [limits.worker_count(size) for size in (1, limits.DECODER_BYTES, limits.TRAINER_BYTES)] == [
        4,
        2,
        1,
    ]


def test_openmp_spins_briefly_unless_the_user_chooses():
    code = "import os, tssl; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert [python(code), python(code, OMP_WAIT_POLICY="active")] == ["100\n", "None\n"]


def test_decoders_load_no_torch_and_their_pipes_stay_within_the_limit(tmp_path, encoder, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(isolation, "_idle", idle := [])
    monkeypatch.setattr(isolation, "core_count", lambda: 128)
    for number in range(2):
        noise_video(tmp_path / f"v/{number}.mp4", 12, number, (240, 320))
    tssl.extract(tmp_path / "v", tmp_path / "cache", encoder=encoder)
    tssl.pretrain_frames(tmp_path / "v", tmp_path / "encoder", encoder=encoder, steps=1, batch=2)
    assert idle
    for child in idle:
        assert "libtorch" not in Path(f"/proc/{child.pid}/maps").read_text()
        assert (
            128 * sum(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) for pipe in (child.stdin, child.stdout)) <= 2**24
        )
        isolation._stop(child)


def test_a_second_writer_is_refused_and_the_first_is_unharmed(tmp_path):
    cache, out, refusals = token_cache(tmp_path / "cache", walks(12)), tmp_path / "new/index", []

    class Meanwhile(Progress):
        def start(self, *_):
            with ThreadPoolExecutor() as pool:
                refusals.append(str(pool.submit(tssl.build_index, cache, out).exception()))

    assert len(tssl.build_index(cache, out, progress=Meanwhile())) == 12
    assert set(refusals) == {f"another tssl is writing into {out}; wait for it, or choose another folder"}
    assert not (out / LOCK).exists()
    with pytest.raises(TsslError, match="window"):
        tssl.build_index(cache, tmp_path / "never/made", window=-1)
    assert not (tmp_path / "never").exists()


def test_every_output_folder_has_one_writer(tmp_path, finished, clips, encoder):
    cache, videos, table = finished / "cache", clips / "videos", clips / "dataset.csv"
    (intervals := tmp_path / "t.csv").write_text("video,start,end,label\ngrow/grow_01.mp4,0,0.5,a\n")
    (out := tmp_path / "out").mkdir()
    calls = [
        *((call, cache) for call in (tssl.pretrain_temporal, tssl.discover)),
        *(
            (call, videos)
            for call in (tssl.run, tssl.pretrain_frames, tssl.pretrain_joint, tssl.pretrain_masked)
        ),
        *((call, cache, table) for call in (tssl.fit, tssl.ablate, tssl.robustness)),
        (tssl.finetune, videos, table),
        (tssl.cut, cache, intervals),
    ]
    with locked(out / LOCK), ThreadPoolExecutor(1) as pool:
        for call, *inputs in calls:
            assert "another tssl is writing" in str(pool.submit(call, *inputs, out=out).exception()), call
    (out / LOCK).touch()  # as a kill leaves it
    assert tssl.pretrain_temporal(cache, out, steps=1, **SMALL_HEAD).manifest["weights"]


def test_nfs_s_stale_handles_and_repeated_renames(tmp_path, monkeypatch):
    cache = token_cache(tmp_path / "cache", videos := walks(3))
    read, replace, errors = Part.read, Path.replace, [OSError(errno.ESTALE, "Stale file handle")]

    def stale_once(*arguments):
        if errors:
            raise errors.pop()
        return read(*arguments)

    monkeypatch.setattr(Part, "read", stale_once)
    np.testing.assert_allclose(cache.tokens("v001"), videos["v001"], rtol=1e-3, atol=1e-3)
    monkeypatch.setattr(Path, "replace", lambda *paths: replace(*paths) and replace(*paths))
    write_file(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"


def test_on_a_network_a_replaced_part_stays_for_its_readers(tmp_path, monkeypatch):
    for module in ("parts", "writer"):
        monkeypatch.setattr(f"tssl.cache.{module}.is_on_network", lambda path: True)
    tssl.drop(token_cache(tmp_path, walks(3)), ["v000"])
    tssl.drop(tssl.compact(tmp_path), ["v001"])
    assert list(tmp_path.glob("incoming/*.old"))
    monkeypatch.setattr("tssl.cache.writer.KEPT_FOR_READERS", -1)
    tssl.drop(tmp_path, ["v002"])
    assert not list(tmp_path.glob("incoming/*/"))


def test_a_gpu_that_cannot_compute_gives_the_cpu_or_a_clear_error(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(hardware, "_fault", hardware._fault.__wrapped__)
    with pytest.warns(UserWarning, match="no kernel image.*runs on the CPU"):
        assert hardware.pick_device() == torch.device("cpu")
    with pytest.raises(TsslError, match=r"cuda cannot be used .*no kernel image.*or use cpu"):
        hardware.pick_device("cuda")


def test_a_batch_that_overflows_fp16_runs_again_in_fp32():
    class Loud(torch.nn.Linear):
        def forward(self, crops):
            return super().forward(crops.flatten(1).to(self.weight.dtype)) / 1000

    torch.nn.init.constant_((model := Loud(3, 2, bias=False)).weight, 1000)
    crops = torch.tensor([1] * 8 + [200], dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 1, 3)
    assert TorchEngine(model, "fp16", torch.device("cpu")).embed(crops)[:, 0].tolist() == [3] * 8 + [600]
