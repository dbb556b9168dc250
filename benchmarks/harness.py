"""What the benchmarks share: arguments, the hardware's name, and timing."""

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import torch

from tssl._core import hardware
from tssl._core.limits import core_count

ENCODER = "vit_small_patch16_224.dino"
TSSL = Path(sys.executable).with_name("tssl")


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--only", nargs="+", metavar="PART", help="run these parts alone")
    return made


def machine() -> str:
    cpu, device = torch.device("cpu"), hardware.pick_device()
    return (
        f"{torch.cpu.get_capabilities()['cpu_name']}, {core_count()} cores, "
        f"{torch.backends.cpu.get_cpu_capability()}, bf16 {hardware.has_bf16(cpu)}, "
        f"int8 {hardware.has_int8()}"
        f"{', ' + torch.cuda.get_device_name() if device.type == 'cuda' else ''}; torch {torch.__version__}"
    )


def run_parts(arguments: argparse.Namespace, *parts: Callable[[argparse.Namespace, Path], None]) -> None:
    """Each part gets the arguments and a scratch folder."""
    print(machine(), flush=True)
    for part in parts:
        if not arguments.only or part.__name__ in arguments.only:
            print(f"\n{part.__name__}: {part.__doc__}", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                part(arguments, Path(scratch))


def seconds(work: Callable[[], object], repeats: int = 1, warm: bool = False) -> float:
    """The median time of a call."""
    if warm:
        work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def cost(*arguments: Any, program: Path = TSSL, limit: float = math.inf) -> tuple[float, float]:
    """The seconds and the peak MB of a tssl command. It is stopped after `limit` seconds."""
    started, peak = time.perf_counter(), 0.0
    child = subprocess.Popen([program, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while child.poll() is None:  # the child's own peak: rusage would count this process's too
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = int(found[1]) / 1024 if found else peak
        time.sleep(0.02)
        if time.perf_counter() - started > limit:
            child.kill()
            return limit, peak
    assert child.returncode == 0, arguments
    return time.perf_counter() - started, peak


def repeat_video(path: Path, seconds: float, turns: int, out: Path) -> None:
    """Write the same packets again and again, which needs no encoding."""
    with av.open(out, "w") as repeated:
        for turn in range(turns):
            with av.open(path) as source:
                stream = repeated.streams[0] if turn else repeated.add_stream_from_template(source.streams[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = round(seconds * turn / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    repeated.mux(packet)


def report(name: str, text: str) -> None:
    print(f"  {name:<50}{text}", flush=True)
