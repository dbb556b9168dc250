import json

import pytest
from helpers import Notes, command

import tssl
from tssl import TsslError
from tssl.datasets.table import Row, match_rows, read_table


def table_of(tmp_path, name, files, inside=""):
    for file, text in files.items():
        (path := tmp_path / "in" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, newline="")
    return read_table(tssl.make_table(name, tmp_path / "in" / inside, tmp_path / "table.csv"))


@pytest.mark.parametrize(
    ("name", "splits", "labels"),
    [
        ("ucf101", {"train": 9537, "test": 3783}, 101),
        ("hmdb51", {"train": 3570, "test": 1530}, 51),
        ("kinetics400", {"val": 331}, None),
        ("ssv2", {"val": 200}, None),
        ("charades", {"train": 200}, None),
        ("hvu", {"val": 200}, None),
    ],
)
def test_the_official_files(tmp_path, data, name, splits, labels):
    table = tssl.make_table(name, data / "annotations" / name, tmp_path / "t.csv")
    assert table.splits == splits
    assert labels in (None, len(table.labels))
    written = [(row.video, row.label) for row in table.rows]
    assert [(row.video, row.label) for row in read_table(table)] == written
    if name == "ssv2":
        known = json.loads((data / "annotations/ssv2/something-something-v2-labels.json").read_text())
        assert set(table.labels) <= set(known)
    if name == "ucf101":
        assert len({(row.group, row.split) for row in table.rows}) == 25 * 101


@pytest.mark.parametrize("split", [1, 2, 3])
def test_jhmdb_gives_the_reference_table_with_its_groups(tmp_path, data, split):
    table = tssl.make_table("jhmdb", data / "jhmdb", tmp_path / "t.csv", split=split)
    assert set(read_table(table)) == set(read_table(data / f"jhmdb/split{split}.csv"))


CASES = {
    "kinetics400": (
        {"val.csv": 'label,youtube_id,time_start,time_end\r\n"a, b",-abcdefghij,3,13\r\n', "test.csv": "x"},
        [Row("-abcdefghij_000003_000013.mp4", "a, b", "val", "-abcdefghij")],
    ),
    "charades": (
        {"Charades_v1_test.csv": "id,subject,actions\nA,S,c092 1.0 2.0;c001 0 1;c092 3 4\nB,S,\n"},
        [Row("A.mp4", "c001|c092", "test", "S"), Row("B.mp4", "", "test", "S")],
    ),
    "hvu": (
        {
            "HVU_Tags_Categories_V1.0.csv": "Tag,Category\nsky,scene\nrun,action\n",
            "HVU_Train_V1.0.csv": "Tags,youtube_id,time_start,time_end\nsky|run,x,1.5,11.5\n",
        },
        [Row("x_000001_000011.mp4", "action:run|scene:sky", "train", "x")],
    ),
    "ntu60": (
        {"names.txt": "S001C001P001R001A060\nS001C001P003R001A001\nS018C001P008R001A061\n"},
        [
            Row("S001C001P001R001A060_rgb.avi", "A060", "train", "P001"),
            Row("S001C001P003R001A001_rgb.avi", "A001", "test", "P003"),
        ],
    ),
    "casia-b": (
        {
            "075/bg-01/090/1.png": "",
            "075/bg-01/090/2.png": "",
            "075-nm-04-000.avi": "",
            "075-bkgrd-000.avi": "",
        },
        [
            Row("075-nm-04-000.avi", "075", "train", "075-nm-04", "nm/000"),
            Row("075/bg-01/090", "075", "test", "075-bg-01", "bg/090"),
        ],
    ),
    "diving48": (
        {"Diving48_V2_test.json": '[{"vid_name": "a_b_00001", "label": 7}]', "Diving48_test.json": "old"},
        [Row("a_b_00001.mp4", "7", "test", "a_b")],
    ),
    "folders": (
        {"Train/=x/a.mp4": "", "validation/y/deep/b.MP4": ""},
        [
            Row("Train/=x/a.mp4", "=x", "train", "Train/=x/a.mp4"),
            Row("validation/y/deep/b.MP4", "y", "val", "validation/y/deep/b.MP4"),
        ],
    ),
    "list": (
        {
            "k400_train_list.txt": "\ufeffa b.mp4 0 3\r\n\r\n",
            "val.csv": "c\\d.mp4,007\n",
            "test_frames.txt": "e 120 5\n",
        },
        [
            Row("a b.mp4", "0|3", "train", "a b.mp4"),
            Row("e", "5", "test", "e"),
            Row("c/d.mp4", "007", "val", "c/d.mp4"),
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_reader_on_a_case_written_by_hand(tmp_path, name):
    assert table_of(tmp_path, name, CASES[name][0]) == CASES[name][1]
    cells = (tmp_path / "table.csv").read_text().replace("\n", ",").split(",")
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_class_folders_without_splits_are_cross_validated(tmp_path):
    assert table_of(tmp_path, "folders", {"x/a.mp4": ""}) == [Row("x/a.mp4", "x", "", "x/a.mp4")]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("list", {"train.txt": "a.mp4 1", "test.txt": "a.mp4 1"}, "a.mp4 is in both test and train"),
        ("list", {"train.txt": "a.mp4 1\na.mp4 2"}, "two labels"),
        ("list", {"train.txt": "a.mp4 1\nb.mp4"}, "train.txt, line 2"),
        ("ucf101", {"classInd.txt": ""}, "no file such as trainlist01.txt"),
        ("ssv2", {"train.json": '[{"id": 1'}, "not a JSON list"),
        ("kinetics400", {"train.csv": "label,youtube_id\na,b"}, "no `time_start` column"),
        ("folders", {"a.mp4": ""}, "in no class's folder"),
        ("folders", {"train/x/a.mp4": "", "extra/x/b.mp4": ""}, "extra beside its split folders"),
        ("ntu60", {"a.txt": "nothing"}, "names no video"),
    ],
)
def test_bad_annotations_are_named(tmp_path, name, files, message):
    with pytest.raises(TsslError, match=message):
        table_of(tmp_path, name, files)


def test_another_file_is_not_replaced(tmp_path, clips, capsys):
    (out := tmp_path / "mine.csv").write_text("precious")
    arguments = "dataset", "folders", clips / "videos", "--out", out
    assert (command(capsys, *arguments).code, out.read_text()) == (1, "precious")
    assert command(capsys, *arguments, "--overwrite").code == command(capsys, *arguments).code == 0


def test_kinetics_rows_find_their_videos_however_they_were_saved(tmp_path):
    ids = [f"{letter * 11}" for letter in "abcd"]
    text = "label,youtube_id,time_start,time_end\n" + "".join(f"x,{one},0,10\n" for one in ids)
    table_of(tmp_path, "kinetics400", {"train.csv": text})
    videos = [f"train/x/{ids[0]}_000000_000010.mkv", f"train/{ids[1]}.mp4", f"{ids[2]}_000000_000010"]
    notes = Notes()
    assert {row.video for row in match_rows(tmp_path / "table.csv", videos, notes)} == set(videos)
    assert "1 of 4 rows" in notes.text
