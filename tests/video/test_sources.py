import pytest

from tssl import TsslError
from tssl.video.sources import find_videos, frame_files


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def ids(path):
    return [source.id for source in find_videos(path)]


def test_ids_are_relative_paths_at_any_depth(tmp_path):
    videos = ["a/x.mp4", "b/c/d/Y [1].MP4", "b/x.mp4", "日本.avi"]
    touch(tmp_path, *videos, "a/._x.mp4", "a/notes.txt", ".trash/z.mp4")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert sorted(ids(tmp_path)) == videos
    assert ids(tmp_path / "a/x.mp4") == ["x.mp4"]


def test_folders_of_numbered_images_are_videos(tmp_path):
    touch(tmp_path, "f/10.jpg", "f/2.jpg", "f/1.jpg", "f/cover.jpg", "v/a.mp4", "v/1.jpg", "v/2.jpg")
    assert ids(tmp_path) == ["f", "v/a.mp4"]
    assert ids(tmp_path / "f") == ["f"]
    assert [file.name for file in frame_files(tmp_path / "f")] == ["1.jpg", "2.jpg", "10.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "a/x.mp4\nb/y 2.mp4\n",
        "\ufeffa\\x.mp4\r\n\r\n  b\\y 2.mp4  \r\n",
        '# my videos\n"a/x.mp4"\n./b/y 2.mp4\na/x.mp4',
        "a/x.mp4 3\nb/y 2.mp4 1 7\n",
        "{root}/a/x.mp4\n{root}/b/y 2.mp4\n",
    ],
)
def test_list_files_as_people_write_them(tmp_path, text):
    touch(tmp_path, "a/x.mp4", "b/y 2.mp4", "b/unlisted.mp4")
    (tmp_path / "list.txt").write_bytes(text.format(root=tmp_path).encode())
    assert ids(tmp_path / "list.txt") == ["a/x.mp4", "b/y 2.mp4"]


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(TsslError, match="does not exist"):
        find_videos(tmp_path / "nowhere")
    with pytest.raises(TsslError, match="holds no videos"):
        find_videos(tmp_path)


def test_a_listed_name_may_start_like_a_comment(tmp_path):
    (tmp_path / "#2_punch.avi").touch()
    (tmp_path / "list.txt").write_text("#a comment\n#2_punch.avi 1\n")
    assert ids(tmp_path / "list.txt") == ["#2_punch.avi"]
