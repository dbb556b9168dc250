"""These tests use real processes for kills, a full disk, shards and torchrun."""

import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import pytest
from helpers import command, everything

import tssl

TSSL = Path(sys.executable).with_name("tssl")


def test_kills_at_random_moments_lose_nothing():
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    done = subprocess.run([sys.executable, script, "--kills", "4"], capture_output=True, text=True)
    assert (done.returncode, "equal to a clean run" in done.stdout) == (0, True), done.stderr


def test_a_full_disk_is_one_line_and_the_same_command_carries_on(tmp_path, clips, encoder, finished, capsys):
    arguments = (
        "run",
        clips / "videos",
        "--out",
        tmp_path,
        "--encoder",
        encoder,
        "--precision",
        "fp32",
        "--steps",
        10,
    )
    arguments += ("--dataset", clips / "dataset.csv")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (20_000, 200_000):  # too little for the tokens, then for the head
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            done = command(capsys, *arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert (done.code, "free space" in done.err.splitlines()[-1]) == (1, True)
    assert command(capsys, *arguments).code == 0
    assert (tmp_path / "scores.json").read_text() == (finished / "scores.json").read_text()


def test_three_writers_share_one_calibration_and_give_one_writer_s_tokens(tmp_path, clips, encoder):
    options, many = {"encoder": encoder, "precision": "int8"}, tmp_path / "many"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tssl.extraction.embedder", "tssl.engines.quantisation", "timm"])
    with ProcessPoolExecutor(3, context) as pool:
        writers = [
            pool.submit(tssl.extract, clips / "videos", many, shard=f"{n}/3", **options) for n in range(3)
        ]
        while wait(writers, 0.5).not_done:
            if (many / "settings").exists():
                everything(many)  # a reader, meanwhile
    assert sum(len(writer.result().extracted) for writer in writers) == 18
    tssl.extract(clips / "videos", tmp_path / "one", **options)
    assert everything(many) == everything(tmp_path / "one")


def test_two_nodes_of_which_one_is_killed_and_restarted(tmp_path, clips, encoder, finished):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(rank):
        launch = [
            "--nnodes=2",
            f"--node-rank={rank}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "--no-python",
        ]
        extract = [
            TSSL,
            "extract",
            clips / "videos",
            "--out",
            tmp_path,
            "--encoder",
            encoder,
            "--precision",
            "fp32",
        ]
        return subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *launch, *extract],
            stderr=subprocess.PIPE,
            text=True,
        )

    nodes = [node(0), node(1)]
    try:
        next(line for line in nodes[1].stderr if line.startswith("Extracting"))
        for child in Path(f"/proc/{nodes[1].pid}/task/{nodes[1].pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
        nodes[1].kill()
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("parts/*/")) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert 0 < len(tssl.FeatureCache.open(tmp_path)) < 18  # the other has done its share
    finally:
        for one in nodes:
            one.kill()
            one.communicate()
    assert [one.wait(120) for one in (node(0), node(1))] == [0, 0]
    assert everything(tmp_path) == everything(finished / "cache")


@pytest.mark.parametrize("shard", ["4/4", "1", "-1/2"])
def test_a_wrong_shard_is_wrong_usage(tmp_path, clips, capsys, shard):
    assert command(capsys, "extract", clips / "videos", "--out", tmp_path, "--shard", shard).code == 2
