import csv
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tssl import TsslError
from tssl.datasets.intervals import checked_intervals
from tssl.datasets.marks import Conflict, Mark, MarkTable, unreviewed
from tssl.datasets.table import Row, read_table

DURATIONS = {"a/x.mp4": 20.0, "=y.mp4": 20.0}


def table(path, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    return MarkTable(path, DURATIONS)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 15), st.integers(1, 5)), min_size=1, max_size=6)
)
def test_marks_paint_over_each_other_and_are_undone(tmp_path_factory, strokes):
    marks, seconds, changes = table(tmp_path_factory.mktemp("marks") / "m.csv"), [""] * 20, []
    for label, start, length in strokes:
        shown = marks.marks().get("a/x.mp4", [])
        changes.append((shown, marks.change(add=[Mark("a/x.mp4", label, start, start + length)], over=shown)))
        seconds[start : start + length] = [label] * length
        rows = checked_intervals(read_table(marks.path), marks.path)
        assert [next((r.label for r in rows if r.start <= t < r.end), "") for t in range(20)] == seconds
    for shown, (removed, added) in reversed(changes):
        marks.change(added, removed)
        assert set(marks.marks().get("a/x.mp4", [])) == set(shown)
    assert not marks.missing()


def test_what_was_typed_stays_as_it_was(tmp_path):
    typed = "\ufeffMy marks\r\nNote;Video;Start;End;Label;Split;Group\r\n"
    typed += '"two\nlines";x;0:01;9,5;Walk;test;me\r\n=A1;other.mp4;;;z;train;\r\n'
    marks = table(tmp_path / "m.csv", typed)
    change = marks.change(
        add=[Mark("a/x.mp4", "run", 2, 3.25), Mark("=y.mp4", " walk ")], over=marks.marks()["a/x.mp4"]
    )
    title, *lines = marks.path.read_text("utf-8").splitlines(keepends=True)
    assert title == "\ufeffMy marks\n"
    assert sorted(csv.reader(lines[1:], delimiter=";")) == [
        ["", "'=y.mp4", "", "", "Walk", "train", ""],
        ["", "x", "2", "3,25", "run", "test", "me"],
        ["=A1", "other.mp4", "", "", "z", "train", ""],
        ["two\nlines", "x", "1", "2", "Walk", "test", "me"],
        ["two\nlines", "x", "3,25", "9,5", "Walk", "test", "me"],
    ]
    marks.change(change.added, change.removed)
    assert '"two\nlines";x;1;9,5;Walk;test;me' in marks.path.read_text()


def test_a_table_of_whole_videos_gains_times(tmp_path):
    marks = table(tmp_path / "m.csv", "video,label\na/x.mp4,day\n")
    marks.change(add=[Mark("a/x.mp4", "run", 19, 25)])
    assert [(r.label, r.end) for r in read_table(marks.path)] == [("day", None), ("run", 20)]


@pytest.mark.parametrize("label", ["=1+1", "@x", "-", "<b>&amp;", 'a,"b"', "'=2", "é;ü"])
def test_a_label_stays_text(tmp_path, label):
    marks = table(tmp_path / "m.csv")
    (added,) = marks.change(add=[Mark("=y.mp4", label, 0, 1)]).added
    assert [(row.video, row.label) for row in read_table(marks.path)] == [("=y.mp4", added.label)]
    assert added.label == label.lstrip("'")
    assert not any(
        cell.startswith(tuple("=+-@"))
        for row in csv.reader(marks.path.read_text().splitlines())
        for cell in row
    )


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (Mark("b.mp4", "a"), "no video"),
        (Mark("a/x.mp4", " "), "1 to 100 characters"),
        (Mark("a/x.mp4", "a;=1"), "plain text"),
        (Mark("a/x.mp4", "a|b", 0, 1), "one label"),
        (Mark("a/x.mp4", "a", 20, 21), "must start before"),
        (Mark("a/x.mp4", "a", 1, None), "must start before"),
        (Mark("a/x.mp4", "a", 1, float("nan")), "must start before"),
    ],
)
def test_a_bad_mark_is_refused(tmp_path, mark, message):
    with pytest.raises(TsslError, match=message):
        table(tmp_path / "m.csv").change(add=[mark])
    assert not (tmp_path / "m.csv").exists()


def test_two_tabs_lose_nothing(tmp_path):
    tabs, marks = (
        [table(tmp_path / "m.csv") for _ in "ab"],
        [Mark("a/x.mp4", "a", n, n + 1) for n in range(20)],
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: tabs[n % 2].change(add=[marks[n]]), range(20)))
    assert not any(tabs[0].change(add=marks[:1]))  # a repeated request
    with pytest.raises(Conflict, match="meanwhile been marked 'a'"):
        tabs[1].change(add=[Mark("a/x.mp4", "b", 0, 2)], over=marks[:1])
    assert set(tabs[0].marks()["a/x.mp4"]) == set(marks)


def test_marks_that_an_older_copy_replaces_are_offered_again(tmp_path):
    marks, (first, second, third) = (
        table(tmp_path / "m.csv"),
        (Mark("a/x.mp4", "a", n, n + 1) for n in range(3)),
    )
    marks.change(add=[first])
    older = marks.path.read_text()
    marks.change(add=[second])
    marks.path.write_text(older.replace(",a\n", ",renamed\n"))
    marks.change(add=[third])
    assert table(marks.path).missing() == [second]
    marks.forget([second])
    assert not marks.missing()
    marks.path.write_text(broken := "video,start,end,label\na/x.mp4,soon,2,a\n")
    with pytest.raises(TsslError, match="line 2: 'soon' is no time"):
        marks.change(add=[second])
    assert marks.path.read_text() == broken


def test_every_acknowledged_mark_survives_a_kill(tmp_path):
    script = """
import sys, pathlib; from tssl.datasets.marks import *
table = MarkTable(pathlib.Path(sys.argv[1]), {"v": 1e9})
for n in range(int(sys.argv[2]), 10**6):
    table.change(add=[Mark("v", "a", n, n + 1)])
    print(n, flush=True)
"""
    acknowledged = set()
    for turn, wait in enumerate(np.random.default_rng(0).uniform(0, 0.05, 4)):
        with subprocess.Popen(
            [sys.executable, "-c", script, tmp_path / "m.csv", str(1000 * turn)], stdout=-1
        ) as child:
            acknowledged.add(int(child.stdout.readline()))
            time.sleep(wait)
            child.kill()
            acknowledged.update(map(int, child.stdout))
        assert acknowledged <= {row.start for row in read_table(tmp_path / "m.csv")}


def test_only_what_no_mark_covers_is_suggested_and_no_sliver():
    predicted = [
        Row("a", "x", start=0, end=10),
        *(Row("b", label, start=0, end=0.25) for label in "xyz"),
        Row("c", "x"),
    ]
    marks = {
        "a": [Mark("a", "y", 0.2, 4), Mark("a", "y", 5, 6)],
        "c": [Mark("c", "y"), Mark("c", "z", 1, 1.4)],
    }
    found = [(row.video, row.label, row.start, row.end) for row in unreviewed(predicted, marks)]
    assert found == [("a", "x", 4, 5), ("a", "x", 6, 10), ("b", "z", 0, 0.25)]
