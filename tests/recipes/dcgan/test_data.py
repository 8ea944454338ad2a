import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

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


def test_a_photograph_is_turned_upright_and_cut_to_its_middle(tmp_path):
    stored = np.full((16, 32), 100, np.uint8)
    stored[:8, 8:24], stored[8:, 8:24] = 255, 0
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(levels(Pictures(tmp_path, 16))[0], np.rot90(stored[:, 8:24], -1), atol=0.01)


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


def test_idx_files_are_joined_without_labels_copies_or_broken_ones(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(5, 16, 16))
    (tmp_path / "a-images-idx3-ubyte").write_bytes(idx_bytes(images[:2]))
    (tmp_path / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images[:2])))
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 2) + b"\1\2")
    (tmp_path / "b-images-idx3-ubyte").write_bytes(idx_bytes(images)[:-1])
    (tmp_path / "c-images.idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images[2:])))

    with pytest.warns(gt.GradtightWarning, match="b-images-idx3-ubyte cannot be read"):
        source = Pictures(tmp_path, 16)

    np.testing.assert_allclose([levels(source, index)[0] for index in range(len(source))], images, atol=0.01)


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
