from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tssl
from tssl import TsslError
from tssl.datasets.intervals import filled_intervals, labels_at
from tssl.datasets.table import Row, read_table, table_bytes

HEADER = "video,start,end,label\n"


def filled(tmp_path, text, **options):
    (path := tmp_path / "table.csv").write_text(text)
    rows = filled_intervals(read_table(path), path, {"a.mp4": 100.0, "b.mp4": 5.0}, **options)
    return [(row.video[0], row.start, row.end, row.label) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.mp4,1.5,62,x\na.mp4,6.2E+01,83.25,y\n",
        HEADER + "a.mp4,0:01:02,0:01:23.25,y\n\na.mp4,0:01.5,1:02.0,x\na.mp4,90,95,\n",
        "My marks\nLabel;Video;End;Start\nx;a.mp4;62;1,5\ny ;a.mp4;00:01:23,250;62\n",
    ],
)
def test_times_are_read_as_people_write_them(tmp_path, text):
    assert filled(tmp_path, text) == [("a", 1.5, 62, "x"), ("a", 62, 83.25, "y")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.mp4,1,5,x\na.mp4,4,6,y", "line 3: y overlaps x of line 2, at 4 s"),
        ("a.mp4,1,50,x\na.mp4,70,80,x\na.mp4,4,6,y", "line 4: y overlaps x of line 2"),
        ("a.mp4,,,x\na.mp4,1,2,z\na.mp4,,,y", "line 4: a.mp4 is listed with another label"),
        ("a.mp4,1,5,x\na.mp4,7,6,y", "line 3: the end, 6 s, is not after the start"),
        ("a.mp4,1,5,x\nb.mp4,3,150,y", r"line 3: the interval ends at 150 s, but b.mp4 at 5.0 s"),
        ("a.mp4,1,,x", "line 2: an interval needs both"),
        ("a.mp4,-1,2,x", "line 2: '-1' is no time"),
        ("a.mp4,nan,2,x", "is no time"),
        ("a.mp4,0:75,90,x", "is no time"),
        ('a.mp4,"1,234",2000,x', "is no time"),
        ("a.mp4,1,2,x|y", "line 2: an interval has one label"),
        ("a.mp4,1,2,x\na.mp4,2,3,X", "spell them alike"),
        ("a.mp4,1,2,x", "only the label 'x'; mark another, or add --background"),
        ("a.mp4,1,2,", "no interval with a label"),
    ],
)
def test_a_wrong_interval_is_named_by_its_line(tmp_path, rows, message):
    with pytest.raises(TsslError, match=message):
        filled(tmp_path, HEADER + rows)


def test_a_video_cannot_be_in_two_splits(tmp_path):
    with pytest.raises(TsslError, match=r"line 3: a.mp4 is in both train and test"):
        filled(tmp_path, "video,start,end,label,split\na.mp4,1,2,x,train\na.mp4,2,3,y,test")


def test_unmarked_time_has_a_label_only_if_the_user_says_so(tmp_path):
    text = HEADER + "a.mp4,10,20,x\nb.mp4,,,rest\nb.mp4,0,2,x\n"
    of_b = [("b", 0, 2, "x"), ("b", 2, 5, "rest")]
    assert filled(tmp_path, text) == [("a", 10, 20, "x"), *of_b]
    of_a = [("a", 0, 10, "background"), ("a", 10, 20, "x"), ("a", 20, 100, "background")]
    assert filled(tmp_path, text, background=True) == [*of_a, *of_b]


@given(
    st.lists(st.integers(0, 10**7), min_size=2, max_size=9, unique=True),
    st.sampled_from(["=1+1", 'a,"b"', "é"]),
)
def test_a_written_table_reads_back(tmp_path_factory, times, label):
    times = (np.sort(times) / 1000).tolist()
    rows = [Row("v.mp4", label, "", "v.mp4", start=a, end=b) for a, b in pairwise(times)]
    (path := tmp_path_factory.mktemp("table") / "t.csv").write_bytes(table_bytes(rows))
    assert read_table(path) == rows
    assert ",=" not in path.read_text()


def test_an_interval_between_two_steps_is_not_lost():
    rows = [Row("v", "long", start=0, end=1.1), Row("v", "blink", start=1.1, end=1.3)]
    assert labels_at(rows, ["blink", "long"], np.arange(4.0)).tolist() == [1, 0, -1, -1]


def test_jigsaws_gives_the_intervals_that_come_with_it(tmp_path, data):
    table = tssl.make_table("jigsaws", data / "jigsaws/transcriptions", tmp_path / "j.csv")
    assert read_table(table) == read_table(data / "jigsaws/intervals.csv")


AGGREGATED = """\
Observation id,Source,Time offset (s),Subject,Behavior,Behavior type,Start (s),Stop (s),Media file name
o,player #1:C:/v/a.mp4,10,rat,walk,STATE,11.000,15.000,C:/v/a.mp4
o,player #1:C:/v/a.mp4,10,rat,chew,STATE,14.000,16.000,C:/v/a.mp4
o,player #1:C:/v/a.mp4,10,rat,jump,POINT,18.000,18.000,C:/v/a.mp4
"""
EVENTS = (
    (11, "walk", "START"),
    (14, "chew", "START"),
    (15, "walk", "STOP"),
    (16, "chew", "STOP"),
    (18, "jump", "POINT"),
)
TABULAR = "Time offset (s)\tSubject\tBehavior\tBehavior type\tTime\tMedia file name\n" + "".join(
    f"10\trat\t{name}\t{kind}\t{time}\tC:/v/a.mp4\n" for time, name, kind in EVENTS
)
VERSION_7 = (
    "Observation id,o\n\nTime offset (s),10.0\n\nTime,Media file path,Subject,Behavior,Status\n"
    + "".join(f"{time},C:\\v\\a.mp4,rat,{name},{kind}\n" for time, name, kind in EVENTS)
)


@pytest.mark.parametrize("text", [AGGREGATED, TABULAR, VERSION_7])
def test_each_export_of_boris_gives_the_same_table(tmp_path, text):
    (tmp_path / "events.csv").write_text(text)
    rows = read_table(tssl.make_table("boris", tmp_path / "events.csv", tmp_path / "table.csv"))
    expected = [(1, 4, "walk"), (4, 5, "chew+walk"), (5, 6, "chew"), (7.75, 8.25, "jump")]
    assert rows == [Row("C:/v/a.mp4", label, "", "rat", start=a, end=b) for a, b, label in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABULAR.replace("chew\tSTOP", "sniff\tPOINT"), "line 3: chew starts and never stops"),
        (
            AGGREGATED.replace("#1:C:/v/a.mp4", "#1:a.mp4;b.mp4"),
            "line 2: its times run through several videos",
        ),
        (AGGREGATED.replace(",C:/v/a.mp4", ",NA"), "line 2: the event has no media file"),
    ],
)
def test_an_export_that_cannot_be_placed_in_a_video_is_refused(tmp_path, text, message):
    (tmp_path / "events.csv").write_text(text)
    with pytest.raises(TsslError, match=message):
        tssl.make_table("boris", tmp_path / "events.csv", tmp_path / "table.csv")
