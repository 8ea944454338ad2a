import os
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
import soxr

import gradtight as gt
from gradtight.recipes.hifigan import data
from gradtight.recipes.hifigan.audio import Recording
from tests.recipes.folders import cut_short, recordings, tone, write_sound


def split(folder, listed=None):
    parts = data.split(folder, 8000, listed)
    return [{one.path.relative_to(folder).as_posix() for one in part} for part in parts]


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 8000, "PCM_U8", 1),
        ("a.WAV", 44_100, "PCM_24", 2),
        ("à b.wav", 11_025, "FLOAT", 6),
        ("a.FLAC", 48_000, "PCM_16", 2),
        ("a.mp3", 44_100, "MPEG_LAYER_III", 1),
        ("a.aiff", 16_000, "PCM_32", 1),
        ("a.ogg", 44_100, "VORBIS", 1),
        ("a.ogg", 48_000, "OPUS", 1),
    ],
)
def test_any_rate_width_and_channels_give_the_same_sound(tmp_path, name, rate, subtype, channels):
    balance = np.linspace(0, 2, channels) if channels > 1 else [1]
    recording = Recording.open(write_sound(tmp_path / name, np.outer(tone(1, rate), balance), rate, subtype), 22_050)
    assert recording.length == 22_050
    np.testing.assert_allclose(recording.read(5001, 4000), tone(1, 22_050)[5001:9001], atol=0.02)


@pytest.mark.parametrize(("stored", "wanted"), [(8000, 22_050), (44_100, 8000), (8000, 8000)])
def test_a_stretch_is_that_of_the_whole_file_resampled(tmp_path, stored, wanted):
    noise = np.random.default_rng(0).normal(0, 0.1, stored).astype(np.float32)
    recording = Recording.open(write_sound(tmp_path / "a.wav", noise, stored, "FLOAT"), wanted)
    whole = np.pad(soxr.resample(noise, stored, wanted), (0, 1000))
    for start in (0, 77, 4321, wanted - 500):
        np.testing.assert_allclose(recording.read(start, 1000), whole[start : start + 1000], atol=1e-5)


def test_a_messy_folder_loses_only_its_broken_files(tmp_path):
    write_sound(tmp_path / "a/b/Café 1.WAV", tone(1, 44_100), 44_100)
    write_sound(tmp_path / "silence.wav", np.zeros(4000))
    write_sound(tmp_path / "short.flac", np.zeros(3))
    recordings(tmp_path / "more", 2)
    write_sound(tmp_path / "no samples.wav", np.zeros(0))
    cut_short(write_sound(tmp_path / "cut.flac", tone(3, 8000)))
    (tmp_path / "gone.wav").symlink_to("nowhere")
    for name in (".DS_Store", "._short.flac", "metadata.csv", "text.wav"):
        (tmp_path / name).write_text("no sound")

    with pytest.warns(gt.GradtightWarning) as caught:
        parts = split(tmp_path)

    assert parts[0] > {"silence.wav", "short.flac"}
    assert set.union(*parts) == {"silence.wav", "short.flac", "a/b/Café 1.WAV", "more/0.wav", "more/1.wav"}
    named = [str(warning.message).partition(" cannot be read")[0] for warning in caught]
    assert named == [str(tmp_path / name) for name in ("cut.flac", "gone.wav", "no samples.wav", "text.wav")]


def test_sound_is_found_in_any_format_and_under_any_name_and_copies_count_once(tmp_path):
    for name in ("a.wav", "b.MP3", "c.au", "d.w64", "e.caf", "f.wav", "g.flac", "h.wav", "a.mp3"):
        write_sound(tmp_path / name, tone(0.5, 8000))
    write_sound(tmp_path / "h.mp3", tone(1, 8000))  # another recording
    (tmp_path / "f.wav").rename(tmp_path / "f")
    (tmp_path / "g.flac").rename(tmp_path / "g.audio")
    for backup in ("a.wav.bak", "a.wav~", "a.m4a"):
        shutil.copy(tmp_path / "a.wav", tmp_path / backup)
    (tmp_path / "a.txt").write_text("A transcript.", "utf-16")
    os.mkfifo(tmp_path / "pipe")

    assert set.union(*split(tmp_path)) == {"a.wav", "b.MP3", "c.au", "d.w64", "e.caf", "f", "g.audio", "h.wav", "h.mp3"}

    (tmp_path / "z.M4A").write_bytes(b"\0\0\0\x20ftypM4A ")
    with pytest.raises(gt.GradtightError, match=r"z\.M4A cannot be used .*convert"):
        split(tmp_path)


def test_an_mp3_of_the_same_name_and_length_is_a_copy_only_if_it_has_the_same_sound(tmp_path):
    noise = np.convolve(np.random.default_rng(0).normal(0, 0.03, 8000), np.ones(8))
    for name, mp3 in (("late", np.pad(noise, (700, 0))), ("other", noise[::-1])):
        write_sound(tmp_path / f"{name}.wav", noise)
        write_sound(tmp_path / f"{name}.mp3", mp3)
    assert set.union(*split(tmp_path)) == {"late.wav", "other.wav", "other.mp3"}


@pytest.mark.parametrize(
    ("name", "beginning", "message"),
    [
        ("z{}.wav.gz", b"\x1f\x8b", "it is compressed"),
        (".z{}.wav.icloud", b"bplist00", "in iCloud"),
        ("z{}", b"\0\0\0\x20ftypM4A ", "no decoder"),
    ],
)
def test_recordings_that_are_out_of_reach_are_not_passed_over(tmp_path, name, beginning, message):
    (recordings(tmp_path, 3) / "0.wav.gz").touch()
    (tmp_path / ".notes.txt.icloud").touch()
    assert len(set.union(*split(tmp_path))) == 3
    for index in range(4):
        (tmp_path / name.format(index)).write_bytes(beginning)
    with pytest.raises(gt.GradtightError, match=message):
        split(tmp_path)


def test_a_broken_recording_that_is_much_of_the_sound_is_not_skipped(tmp_path):
    cut_short(write_sound(recordings(tmp_path, 20) / "book.wav", np.zeros(1_000_000)))
    with pytest.raises(gt.GradtightError, match=r"1 of 21 files, 89% of the bytes.*book\.wav"):
        split(tmp_path)


def test_a_long_recording_is_drawn_more_often_and_never_loaded_whole(tmp_path):
    long = Recording.open(write_sound(tmp_path / "long.wav", np.full(600 * 8000, 0.5)), 8000)
    short = Recording.open(write_sound(tmp_path / "short.wav", np.full(100, 0.25)), 8000)
    segments, random = data.Segments([long, short], 400), np.random.default_rng(0)

    tracemalloc.start()
    sums = [segments.draw(index, random)["audio"].sum() for index in range(len(segments))]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert sums == [200] * 60 + [25]
    assert peak < long.path.stat().st_size / 20


@pytest.fixture
def speakers(tmp_path):
    for name in ("ann/1.wav", "bob/1.wav", "bob/take.2.flac", unicodedata.normalize("NFD", "bob/é.WAV")):
        write_sound(tmp_path / "data" / name, tone(0.1, 8000))
    return tmp_path / "data"


@pytest.mark.parametrize(
    "text",
    [
        "ann/1.wav\nbob/take.2.flac\n",
        "\ufeffann\\1.wav\r\n\r\n  take.2  \r\n",
        './ann/1|Hello, "you".|hello\ntake.2\thello',
        '"{folder}/ann/1.wav"\ndata/bob/take.2.flac\ntake.2',
    ],
)
def test_a_list_may_name_recordings_in_many_ways(speakers, tmp_path, text):
    (tmp_path / "list").write_bytes(text.format(folder=speakers).encode())
    training, validation = split(speakers, tmp_path / "list")
    assert validation == {"ann/1.wav", "bob/take.2.flac"}
    assert len(training) == 2


def test_a_list_finds_accents_as_macos_stores_them(speakers, tmp_path):
    (tmp_path / "list").write_bytes(unicodedata.normalize("NFC", "é").encode())
    assert split(speakers, tmp_path / "list")[1] == {unicodedata.normalize("NFD", "bob/é.WAV")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"take.2\nnone.wav", "line 2: 'none.wav' names no recording"),
        (b"|Only a transcript", "line 1: '' names no recording"),
        (b"1.wav", "line 1: '1.wav' names both"),
        (b"\n", "names no readable recording"),
        ("ann/1\nbob/1\ntake.2\né".encode(), "none to train on"),
        ("take.2".encode("utf-16-le"), "save it as UTF-8"),
        ("take.2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_list_is_refused(speakers, tmp_path, text, message):
    (tmp_path / "list").write_bytes(text)
    with pytest.raises(gt.GradtightError, match=message):
        split(speakers, tmp_path / "list")


def test_a_list_that_names_a_broken_recording_is_refused(speakers, tmp_path):
    cut_short(write_sound(speakers / "cut.wav", tone(1, 8000)))
    (tmp_path / "list").write_text("take.2\ncut\n")
    with pytest.raises(gt.GradtightError, match=r"cut off after 0.67 seconds\), and .*list names it"):
        split(speakers, tmp_path / "list")


@pytest.mark.parametrize(("count", "message"), [(0, "no readable recordings"), (1, "a second is needed")])
def test_too_few_recordings_are_refused(tmp_path, count, message):
    with pytest.raises(gt.GradtightError, match=message):
        split(recordings(tmp_path, count))
