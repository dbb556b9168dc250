"""Time every command on a folder of videos: from the shell, from Python, and from the page.

python benchmarks/commands.py VIDEOS --out OUT [--dataset TABLE] [--pixels]

The time from Python is that of the same call in a process that has imported everything. It is left out for
a command that takes over a minute, since it saves only the imports. Without a table, two labels alternate.
"""

import io
import json
import shlex
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

import numpy as np
import timm  # noqa: F401
from harness import cost, machine, parser, report, seconds
from page import ask
from PIL import Image
from search import Server, served
from tssl_cli.main import app

import tssl
from tssl.video.reader import first_frame
from tssl.video.sources import find_videos

# They run in this order, in one folder. The first three are what `run` does.
COMMANDS = """
extract {videos} --out out/cache
pretrain-temporal out/cache --out out/head
index out/cache --head out/head --out out/index
run {videos} --out out
retrieve {id} --index out
retrieve {file} --index out
duplicates out
evaluate out --dataset {table}
fit out --dataset {table} --out model
classify out --model model --out labels.csv
discover out --out found
cut out --dataset {inputs}/ranges.csv --out clips
dataset folders clips --out clips.csv
ablate out --dataset {table} --grid contrast=0 --seeds 1 --steps 20
export out --out vectors.parquet
export out/cache --out tokens.h5
import tokens.h5 --out imported
info out
verify out
drop imported {id}
compact imported
"""
ON_PIXELS = """
robustness out --dataset {table} --kind jpeg
propagate masks {file} --first {inputs}/mask.png --size 240 --out masks
propagate pose {file} --first {inputs}/joints.json --out pose
pretrain-frames {videos} --steps 2 --out frames
pretrain-joint {videos} --steps 2 --out joint
pretrain-masked {videos} --steps 2 --out masked
finetune {videos} --dataset {table} --steps 2 --out tuned
"""


def prepare(arguments: Namespace, inputs: Path) -> dict[str, Path | str]:
    """Write the small inputs that commands take, and return the values of the names in their lines."""
    sources, table = find_videos(arguments.videos), inputs / "table.csv"
    inputs.mkdir(parents=True)
    rows = (f"{s.id},{'ab'[n % 2]},{'test' if n % 8 > 5 else 'train'}" for n, s in enumerate(sources))
    table.write_text(
        arguments.dataset.read_text() if arguments.dataset else "\n".join(["video,label,split", *rows])
    )
    ranges = (f"{source.id},0,0.4,start" for source in sources)
    (inputs / "ranges.csv").write_text("\n".join(["video,start,end,label", *ranges]))
    mask = np.zeros(first_frame(sources[0].path).shape[:2], np.uint8)
    mask[20:100, 20:100] = 1
    Image.fromarray(mask).save(inputs / "mask.png")
    (inputs / "joints.json").write_text("[[50, 50], [80, 80]]")
    file = shutil.copy(sources[0].path, inputs)
    return {"videos": arguments.videos, "table": table, "id": sources[0].id, "file": file, "inputs": inputs}


def in_python(words: list[str]) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app(words, standalone_mode=False)


def job(server: Server, name: str) -> None:
    ask(server, f"jobs/{name}", {})
    while (state := ask(server, f"jobs/{name}")["state"]) in ("waiting", "running"):
        time.sleep(0.1)
    assert state == "done", name


def upload(server: Server, file: Path) -> None:
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", f"/api/search?name={quote(file.name)}", file.read_bytes())
    assert len(json.load(connection.getresponse())) == 10


def in_the_page(values: dict[str, Path | str]) -> None:
    started = time.perf_counter()
    with served(Path("out"), "--dataset", values["table"]) as server:
        ask(server, "videos")
        report("serve, until it answers", f"{time.perf_counter() - started:.1f}")
        report("the page: search by id", f"{server([f'video={quote(str(values["id"]))}'])[0] / 1000:.2f}")
        files = (source.path for source in find_videos(values["videos"])[:2])
        times = (f"{seconds(partial(upload, server, file)):.1f}" for file in files)
        report("the page: search by a file, then by another", ", ".join(times))
        for name in ("duplicates", "fit", "discover"):
            report(f"the page: {name}", f"{seconds(partial(job, server, name)):.1f}")


def main(arguments: Namespace) -> None:
    shell, python = arguments.out / "shell", arguments.out / "python"
    values = prepare(arguments, arguments.out / "inputs")
    shell.mkdir()
    python.mkdir()
    for name in tssl.__all__:
        getattr(tssl, name)
    importing = partial(subprocess.run, [sys.executable, "-c", "import torch"])
    report("for scale: import torch", f"{seconds(importing, 3):.1f}")
    for line in filter(None, (COMMANDS + ON_PIXELS * arguments.pixels).splitlines()):
        words = [word.format_map(values) for word in shlex.split(line)]
        with chdir(shell):
            took, peak = cost(*words)
        if took > 60:
            shutil.rmtree(python)
            shutil.copytree(shell, python)
        with chdir(python):
            own = "" if took > 60 else f"; from Python {seconds(partial(in_python, words)):.2f}"
        report(line[:48], f"{took:.1f}, {peak:,.0f} MB{own}")
    with chdir(shell):
        in_the_page(values)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("videos", type=lambda text: Path(text).absolute())
    options.add_argument("--out", type=lambda text: Path(text).absolute(), required=True, help="a new folder")
    options.add_argument("--dataset", type=Path)
    options.add_argument("--pixels", action="store_true", help="also the commands that encode every frame")
    print(machine(), flush=True)
    main(options.parse_args())
