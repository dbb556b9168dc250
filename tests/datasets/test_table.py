import numpy as np
import pytest
from helpers import Notes
from hypothesis import given
from hypothesis import strategies as st

from tssl import TsslError
from tssl.datasets.folds import group_folds
from tssl.datasets.table import Row, match_rows, read_table

CLEAN = "video,label,split,group\na/x.avi,NA,train,g1\nb/é.avi,007,test,g2\n"
ROWS = [Row("a/x.avi", "NA", "train", "g1"), Row("b/é.avi", "007", "test", "g2")]


def table(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("video,label", '"Video", LABEL').replace("train", "Train"),
        "My video table,,,\n\n" + CLEAN.replace("g1\n", "g1\n,,,\n\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("a/", ".\\a\\").replace("é", "e\u0301"),
        CLEAN.replace("\n", ",note\n"),
        CLEAN + CLEAN,
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read_table(table(tmp_path, text)) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label,split\na,b,train\n", "no header with a `video` column, and starts with 'name,label"),
        ("path,filename,label,split\na,a,b,train\n", "both `path` and `filename` could be the video"),
        ("video,label\na,b\n", "neither a `split` nor a `group`"),
        ("video,label,split\n", "no rows"),
        ("video,label,label,split\n", "two `label` columns"),
        (CLEAN.replace("test", "tset"), "line 3: the split is 'tset'"),
        (CLEAN.replace("NA", "run, fast"), "line 2: more cells"),
        (CLEAN + "a/x.avi,NA,test,g1\n", "line 4: a/x.avi is in both train and test"),
        (CLEAN + ",NA,test,g1\n", "line 4: the video is empty"),
        (CLEAN.replace("g1", '"g1'), "quote that is not closed"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(TsslError, match=message):
        read_table(table(tmp_path, text))


@pytest.mark.parametrize("ids", [["a/x.mp4", "b/e\u0301"], ["v/a/x.avi", "v/b/é.avi"], ["x.avi", "é.avi"]])
def test_rows_find_videos_under_another_extension_or_root(tmp_path, ids):
    rows = match_rows(table(tmp_path, CLEAN), ids, Notes())
    assert [(row.video, row.label) for row in rows] == list(zip(ids, ["NA", "007"], strict=True))


def test_missing_and_ambiguous_rows_are_never_silent(tmp_path):
    path, notes = table(tmp_path, CLEAN), Notes()
    assert match_rows(path, ["a/x.avi"], notes) == ROWS[:1]
    assert "1 of 2 rows" in notes.text
    with pytest.raises(TsslError, match="could be"):
        match_rows(path, ["a/x.mp4", "a/x.mkv"], notes)
    with pytest.raises(TsslError, match="no row"):
        match_rows(path, ["z.avi"], notes)


@given(st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=40), st.integers(2, 9))
def test_folds_partition_the_videos_and_keep_groups_whole(groups, count):
    folds = group_folds(groups, count)
    assert len(folds) == min(count, len(set(groups)))
    assert (np.sum(folds, axis=0) == 1).all()
    for fold in folds:
        assert fold.any()
        assert not set(np.array(groups)[fold]) & set(np.array(groups)[~fold])


@pytest.mark.parametrize(
    "header",
    [
        "filename,class,subset",
        "Path,Category,split",
        "Video ID;Action;Set",
        "File, of May\nvideo,label,split",
    ],
)
def test_the_usual_other_names_of_columns(tmp_path, header):
    (table := tmp_path / "t.csv").write_text(
        header + "\n" + "a.mp4,run,train\n".replace(",", ";" if ";" in header else ",")
    )
    assert [(row.video, row.label, row.split) for row in read_table(table)] == [("a.mp4", "run", "train")]


def test_other_names_for_times_count_only_in_a_table_without_splits(tmp_path):
    (table := tmp_path / "t.csv").write_text("file,behaviour,Start (s),Stop\na.mp4,run,1,2.5\n")
    assert read_table(table)[0].span == (1, 2.5)
    table.write_text("video,label,class,start_time,end_time,split\na.mp4,run,7,100,110,train\n")
    assert [(row.label, row.end) for row in read_table(table)] == [("run", None)]
    table.write_text("video,label,group,set\na.mp4,run,ido,camera 2\n")
    assert read_table(table)[0].split == ""
    table.write_text("video,label,offset\na.mp4,run,3\n")
    assert read_table(table, needs_splits=False)[0].end is None


def test_a_spreadsheet_is_refused_with_the_way_out(tmp_path):
    (table := tmp_path / "t.XLSX").write_bytes(b"PK\3\4\xff")
    with pytest.raises(TsslError, match=r"t.XLSX is a spreadsheet.*CSV UTF-8"):
        read_table(table)
