import csv
import errno
import io
import tempfile

import cv2
import numpy as np
import pytest
from PIL import Image

import athena
from athena import AthenaError
from athena.data import image_directories
from athena.data.image_directories import read_images
from tests.data.support import save_image, write_images
from tests.support import generate_images, get_test_data_path


def test_class_directories_with_mixed_modes_sizes_and_stray_files(tmp_path):
    palette = Image.new("P", (6, 4), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    save_image(tmp_path / "a" / "1.PNG", palette)
    save_image(tmp_path / "a" / "2.png", Image.new("RGBA", (12, 8), (0, 0, 0, 0)))
    save_image(tmp_path / "a" / "deeper" / "3.png", Image.fromarray(np.full((4, 6), 257 * 100, np.uint16)))
    save_image(tmp_path / "b" / "4.tif", Image.new("CMYK", (6, 4), (255, 0, 0, 0)))
    save_image(tmp_path / "b" / "no suffix", Image.new("L", (6, 4), 7), format="BMP")
    for stray_name in (".DS_Store", "a/Thumbs.db", "a/._1.PNG", "b/notes.txt"):
        (tmp_path / stray_name).write_text("stray")
    data = athena.load_data(tmp_path)
    assert (data.classes, data.labels.tolist(), data.shape) == (["a", "b"], [0, 0, 0, 1, 1], (3, 4, 6))
    assert data.pixels[:, :, 1, 1].tolist() == [[10, 20, 30], [255] * 3, [100] * 3, [0, 255, 255], [7] * 3]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    upright = (generate_images(4, 6) * 255).byte().numpy()
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / f"turned.{suffix}", Image.fromarray(np.rot90(upright).copy()), exif=exif)
    assert np.array_equal(read_images([path])[0, 0], upright)


def test_size_resizes_the_images_of_a_split(tmp_path):
    for split, level in (("train", 1), ("val", 2)):
        for name in ("2", "10"):
            save_image(tmp_path / split / name / "x.png", Image.new("L", (3, 3), level))
    test = athena.load_data(tmp_path, "test", size=(5, 2))
    assert (test.classes, test.shape, int(test.pixels.max())) == (["2", "10"], (1, 5, 2), 2)


def test_unreadable_images_are_all_named(tmp_path):
    valid_path = save_image(tmp_path / "a" / "good.png", Image.new("L", (3, 3)))
    (tmp_path / "a" / "cut.png").write_bytes(valid_path.read_bytes()[:20])
    (tmp_path / "a" / "phone.HEIC").write_bytes(b"?")
    save_image(tmp_path / "a" / "huge.png", Image.new("1", (9000, 9000)))
    with pytest.raises(AthenaError, match=r"cut\.png.*huge\.png \(more than the limit.*phone\.HEIC"):
        athena.load_data(tmp_path)


def test_large_dataset_is_memory_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(image_directories, "_MAX_IN_MEMORY_BYTES", 10)
    paths = [save_image(tmp_path / f"{level}.png", Image.new("L", (4, 4), level)) for level in range(3)]
    assert read_images(paths)[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_sample_formats_match_opencv_or_are_named():
    directory = get_test_data_path("formats")
    rejected_names = []
    compared_count = 0
    for row in csv.reader((directory / "index.csv").read_text().splitlines()[1:]):
        try:
            actual = read_images([directory / row[0]])[0].permute(1, 2, 0).expand(-1, -1, 3).double().numpy()
        except AthenaError as error:
            rejected_names.append(row[0])
            assert row[0] in str(error)
            continue
        raw = cv2.imread(str(directory / row[0]), cv2.IMREAD_UNCHANGED)
        with Image.open(directory / row[0]) as image:
            has_transparency = image.has_transparency_data
        if (
            raw is None or raw.dtype.kind == "f" or (has_transparency and raw.shape[2:] != (4,))
        ):  # OpenCV drops these keys
            continue
        expected = cv2.imread(str(directory / row[0]))[..., ::-1].astype(float)
        if has_transparency:
            opacity = raw[..., 3:] / np.iinfo(raw.dtype).max
            expected = expected * (1 if row[0].startswith("tiff") else opacity) + 255 * (
                1 - opacity
            )  # TIFF: premultiplied
        assert np.abs(actual - expected).mean() < (4 if "rgb16" in row[0] else 1.5), row[
            0
        ]  # OpenCV shifts 5-bit samples
        compared_count += 1
    assert sorted(rejected_names) == ["tiff/hpredict_cmyk.tiff", "tiff/rgb32f_color.tiff"]
    assert compared_count > 185


@pytest.mark.parametrize(
    ("name", "samples"), [("a.tif", np.float32([[0, 0.4, 1]])), ("a.pgm", np.uint16([[0, 26214, 65535]]))]
)
def test_deep_samples_with_a_known_scale_are_scaled(tmp_path, name, samples):
    assert read_images([save_image(tmp_path / name, Image.fromarray(samples))]).flatten().tolist() == [0, 102, 255]


@pytest.mark.parametrize("samples", [np.float32([[0, 255]]), np.float32([[0, np.nan]]), np.int32([[0, 255]])])
def test_deep_samples_without_a_known_scale_are_an_error(tmp_path, samples):
    with pytest.raises(AthenaError, match=r"a\.tif.*no defined white level"):
        read_images([save_image(tmp_path / "a.tif", Image.fromarray(samples))])


def test_full_temporary_directory_is_an_error(tmp_path, monkeypatch):
    class FullFile(io.BytesIO):
        def writelines(self, lines):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(image_directories, "_MAX_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", FullFile)
    with pytest.raises(AthenaError, match=r"No space left.*TMPDIR"):
        athena.load_data(write_images(tmp_path, "a/1.png"))


def test_shape_and_classes_that_one_file_could_change_are_flagged(tmp_path):
    uniform = athena.load_data(write_images(tmp_path, "a/1.png", "b/1.png"))
    assert uniform.are_classes_inferred and not uniform.is_shape_inferred
    save_image(tmp_path / "a" / "large.png", Image.new("L", (5, 5)))
    assert athena.load_data(tmp_path)[:1].is_shape_inferred
    assert not athena.load_data(tmp_path, size=(3, 3)).is_shape_inferred
    save_image(tmp_path / "a" / "color.png", Image.new("RGB", (3, 3)))
    assert athena.load_data(tmp_path, size=(3, 3)).is_shape_inferred
    fixed = athena.load_data(tmp_path, shape=(1, 3, 3), classes=["c", "b", "a"])
    assert not fixed.is_shape_inferred and not fixed.are_classes_inferred
    assert fixed.labels.tolist() == [2, 2, 2, 1]
