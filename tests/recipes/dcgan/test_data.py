import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import gradtight as gt
from gradtight.recipes.dcgan.data import Pictures
from tests.recipes.folders import cut_short, pictures


def levels(source, index=0):
    """An example, back on the scale of 0 to 255."""
    return (source.draw(index, np.random.default_rng(0))["image"] + 1) * 127.5


def idx_bytes(images):
    return struct.pack(">IIII", 0x803, *images.shape) + images.astype(np.uint8).tobytes()


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.png", "1", 1, [255]),
        ("a.PNG", "L", 100, [100]),
        ("a.png", "I;16", 100 * 257, [100]),
        ("a.tif", "I;16B", 100 * 257, [100]),
        ("a.tif", "F", 0.5, [128]),
        ("a.pgm", "I", 100 * 257, [100]),
        ("a.tga", "RGB", (200, 100, 0), [200, 100, 0]),
        ("a.jfif", "L", 100, [100]),
        ("a.png", "LA", (0, 0), [255]),
        ("é 1.JPG", "RGB", (200, 100, 0), [200, 100, 0]),
        ("a.jpeg", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("a.gif", "P", (200, 100, 0), [200, 100, 0]),
        ("a.png", "RGBA", (0, 0, 255, 128), [127, 127, 255]),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(tmp_path, name, mode, colour, expected):
    Image.new(mode, (300, 170), colour).save(tmp_path / name)
    image = levels(Pictures(tmp_path))
    assert image.shape == (len(expected), 64, 64)
    np.testing.assert_allclose(image.mean(axis=(1, 2)), expected, atol=2)


def test_a_photograph_is_cut_to_its_middle(tmp_path):
    stored = np.full((16, 32), 100, np.uint8)
    stored[:8, 8:24], stored[8:, 8:24] = 255, 0
    Image.fromarray(stored).save(tmp_path / "a.png")
    np.testing.assert_allclose(levels(Pictures(tmp_path, 16))[0], stored[:, 8:24], atol=0.01)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photograph_is_turned_as_pillow_turns_it(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as stored:
        np.testing.assert_allclose(levels(Pictures(tmp_path, 16))[0], ImageOps.exif_transpose(stored), atol=0.01)


UPSIDE_DOWN_WITH_TEXT_FOR_A_FRACTION = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 3, 283, 2, 2, b"1", 0)


@pytest.mark.parametrize(("tags", "top"), [(UPSIDE_DOWN_WITH_TEXT_FOR_A_FRACTION, 255), (b"not tags at all", 0)])
def test_faulty_tags_do_not_cost_the_photograph(tmp_path, tags, top):
    Image.linear_gradient("L").save(tmp_path / "a.png", exif=b"Exif\0\0" + tags)
    assert levels(Pictures(tmp_path))[0, 0].mean() == pytest.approx(top, abs=3)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.float32([[0, 255]]), "go from 0 to 255"),
        (np.int32([[-1000, 3000]]), "go from -1000 to 3000"),
        (np.uint16([[0, 255]]), "all would be black"),
    ],
)
def test_pixels_of_an_unknown_range_are_refused(tmp_path, pixels, message):
    Image.fromarray(pixels).save(pictures(tmp_path) / "a.tif")
    with pytest.raises(gt.GradtightError, match=message):
        Pictures(tmp_path)


def test_a_stack_of_pages_is_not_taken_for_one_image(tmp_path):
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page.resize((2, 2))])
    assert len(Pictures(tmp_path)) == 1
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.raises(gt.GradtightError, match="stack of pages"):
        Pictures(tmp_path)


@pytest.mark.parametrize("side", [13_000, 50_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (pictures(tmp_path) / "huge.pgm").write_bytes(b"P5 %d %d 255 " % (side, side))
    with pytest.raises(gt.GradtightError, match=r"huge\.pgm .* 120 megapixels"):
        Pictures(tmp_path)


def test_images_are_found_without_a_suffix_and_those_without_a_decoder_are_refused(tmp_path):
    (pictures(tmp_path, 3) / "0.png").rename(tmp_path / "photo?size=large")
    (tmp_path / "1.HEIC").write_text("converted already")
    assert len(Pictures(tmp_path)) == 3
    (tmp_path / "3.HEIC").write_text("not converted")
    with pytest.raises(gt.GradtightError, match=r"3\.HEIC cannot be used"):
        Pictures(tmp_path)


@pytest.mark.parametrize(("count", "broken"), [(4, 2), (30, 6)])
def test_damage_behind_a_whole_header_is_counted_before_training(tmp_path, count, broken):
    pictures(tmp_path, count - broken)
    for index in range(broken):
        Image.effect_noise((64, 64), 50).save(tmp_path / f"{index}.jpg")
        cut_short(tmp_path / f"{index}.jpg")
    with pytest.raises(gt.GradtightError, match=f"{broken} of {count} files.*truncated"):
        Pictures(tmp_path)


def test_a_messy_folder_loses_only_its_broken_files(tmp_path):
    pictures(tmp_path / "grey", 3)
    Image.new("RGB", (5, 9)).save(tmp_path / "colour.webp")
    cut_short(tmp_path / "grey/1.png")
    for name in (".DS_Store", "._a.png", "labels.csv", "text.jpg"):
        (tmp_path / name).write_text("no picture")

    with pytest.warns(gt.GradtightWarning) as caught:
        source = Pictures(tmp_path)

    assert [levels(source, index).shape for index in range(len(source))] == [(3, 32, 32)] * 3
    named = [str(warning.message).partition(" cannot be read")[0] for warning in caught]
    assert named == [str(tmp_path / "text.jpg"), str(tmp_path / "grey/1.png")]


def test_idx_files_are_joined_without_labels_or_copies(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 16, 16))
    (tmp_path / "a-images-idx3-ubyte").write_bytes(idx_bytes(images[:2]))
    (tmp_path / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images[:2])))
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 2) + b"\1\2")
    (tmp_path / "c-images (1).gz").write_bytes(gzip.compress(idx_bytes(images[2:])))

    source = Pictures(tmp_path, 16)

    np.testing.assert_allclose([levels(source, index)[0] for index in range(len(source))], images, atol=0.01)


TWO_IMAGES = idx_bytes(np.zeros((2, 4, 4)))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (TWO_IMAGES[:-1], "ends before the last of its 2 images"),
        (TWO_IMAGES * 2, "goes on after the 2 images"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "limit is 8 GB"),
        (struct.pack(">4I", 0x803, 1, 2**16, 2**16), "megapixels"),
    ],
)
def test_a_wrong_idx_file_is_never_skipped(tmp_path, stored, message):
    for name, each in zip("abcd", (TWO_IMAGES, TWO_IMAGES, TWO_IMAGES, stored), strict=True):
        (tmp_path / f"{name}-idx3-ubyte.gz").write_bytes(gzip.compress(each))
    with pytest.raises(gt.GradtightError, match=message):
        Pictures(tmp_path)


def test_idx_files_and_other_images_do_not_hide_each_other(tmp_path):
    (pictures(tmp_path) / "idx3-ubyte").write_bytes(TWO_IMAGES)
    with pytest.raises(gt.GradtightError, match="both IDX files"):
        Pictures(tmp_path)


def test_an_idx_file_is_never_in_memory_whole(tmp_path):
    (tmp_path / "idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(np.zeros((20_000, 28, 28), np.uint8)), 1))
    tracemalloc.start()
    source = Pictures(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(source) == 20_000
    assert peak < 20_000 * 28 * 28 / 8


def test_the_bundled_sample_is_whole():
    source = Pictures(Path(__file__).parents[3] / "examples/fashion-mnist")
    assert (len(source), source.size, source.channels) == (2300, 32, 1)


@pytest.mark.parametrize(("name", "message"), [("photo", "no decoder"), ("photo.ppm.gz", "it is compressed")])
def test_images_that_are_out_of_reach_are_not_passed_over(tmp_path, name, message):
    (pictures(tmp_path) / ".labels.csv.icloud").touch()
    assert len(Pictures(tmp_path)) == 6
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(gt.GradtightError, match=message):
        Pictures(tmp_path)
