import shutil
from pathlib import Path

import pytest

from athena import AthenaError
from athena.core.outputs import is_output_directory, open_output_directory, require_new_file, write_new_file


def write_result(directory, text, **options):
    with open_output_directory(directory, **options) as output:
        (output.staging / "result.json").write_text(text)
        (output.staging / "report.html").write_text(text)
    return output.path


def read_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(path): (directory / path).read_text() for path in paths if not path.name.startswith(".")}


def test_every_result_is_kept_whole(tmp_path):
    paths = [write_result(tmp_path, text) for text in "abc"]
    assert paths == [tmp_path, tmp_path / "run-2", tmp_path / "run-3"]
    assert [{(path / name).read_text() for name in ("result.json", "report.html")} for path in paths] == [
        *map(set, "abc")
    ]


def test_directory_of_the_user_is_neither_overwritten_nor_marked(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    write_result(tmp_path, "a")
    assert read_files(tmp_path) == {"report.html": "mine", "run-2/report.html": "a", "run-2/result.json": "a"}
    assert not is_output_directory(tmp_path) and is_output_directory(tmp_path / "run-2")


def test_reserved_name_is_an_error_before_any_work(tmp_path):
    write_result(tmp_path, "a", reserved=["*"])
    with pytest.raises(AthenaError, match=r"already holds result\.json"):
        open_output_directory(tmp_path, reserved=["*.json"]).__enter__()


def test_run_that_was_killed_or_interrupted_can_be_repeated(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_output_directory(tmp_path / "interrupted") as output:
        (output.staging / "half.json").write_text("half")
        shutil.copytree(tmp_path / "interrupted", tmp_path / "killed")
        raise KeyboardInterrupt
    for directory in tmp_path.iterdir():
        assert write_result(directory, "a", reserved=["*"]) == directory
        assert read_files(directory) == {"result.json": "a", "report.html": "a"}


def test_result_that_was_half_published_is_completed(tmp_path, monkeypatch):
    rename = Path.rename

    def rename_until_result(path, target):
        if path.name == "result.json":
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_result)
        write_result(tmp_path, "a")
    assert write_result(tmp_path, "b") == tmp_path / "run-2"
    assert (tmp_path / "result.json").read_text() == "a"


def test_concurrent_run_is_an_error(tmp_path):
    with open_output_directory(tmp_path), pytest.raises(AthenaError, match="Another run"):
        write_result(tmp_path, "a")


def test_existing_file_is_never_replaced(tmp_path):
    path = tmp_path / "new" / "images.npz"
    write_new_file(path, b"a")
    with pytest.raises(AthenaError, match="already exists"):
        write_new_file(path, b"b")
    with pytest.raises(AthenaError, match="not a writable directory"):
        require_new_file(path / "below" / "images.npz")
    with pytest.raises(AthenaError, match="Can't write"):
        write_result(path, "b")
    assert path.read_bytes() == b"a"
