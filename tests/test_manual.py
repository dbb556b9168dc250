"""The walkthroughs' commands run as they stand, on generated videos and with tiny models."""

import re
import shlex
import shutil
from pathlib import Path
from urllib.request import urlopen

import pytest
from aligned import save_aligned
from helpers import command, served

from tssl.video.synthetic import write_recordings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/walkthroughs/*.md")), ids=lambda page: page.stem)
def test_a_walkthrough(page, clips, encoder, capsys):
    shutil.copytree(clips / "videos", "my_videos", ignore=shutil.ignore_patterns("grow", "shrink"))
    shutil.copy("my_videos/fall/fall_00.mp4", "clip.mp4")
    if page.stem == "timelines":
        write_recordings(Path("made"), 2, events=6)
        Path("made/videos").rename("recordings")
        shutil.copy("made/marks.csv", "marks.csv")
    small = {
        "extract": ["--encoder", encoder],
        "run": ["--encoder", encoder, "--steps", 3],
        "fit": ["--folds", 0],
    }
    variables = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(
                block.replace("steps=100", "steps=3, batch=16").replace("seeds=2", "seeds=1, jobs=1"),
                variables,
            )
            continue
        for _, name, *words in map(shlex.split, block.splitlines()):
            if name == "serve":
                with served(*words[1:]) as (_, address), urlopen(f"{address}/api/videos") as answer:
                    assert b".mp4" in answer.read()
                continue
            if name == "run" and "--text" in words:
                save_aligned(Path("siglip"))
                words += ["--text-model", "siglip"]
            done = command(capsys, name, *words, *small.get(name, ()))
            assert (done.code, done.err.splitlines()[-1][:5]) == (0, "Next:"), done.err


def test_every_link_has_its_file_and_its_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / name if name else page).exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)
