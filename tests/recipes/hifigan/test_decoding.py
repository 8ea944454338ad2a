"""Sound files as recorders, pipes and broken downloads leave them."""

import numpy as np
import pytest
import soundfile

import gradtight as gt
from gradtight.recipes.hifigan.audio import Recording
from tests.recipes.folders import cut_short, tone, write_sound


def noise(frames):
    return np.random.default_rng(0).normal(0, 0.1, frames)


def patch(path, offset, replacement):
    stored = bytearray(path.read_bytes())
    stored[offset : offset + len(replacement)] = replacement
    path.write_bytes(stored)
    return path


@pytest.mark.parametrize(
    ("name", "subtype", "frames"),
    [
        ("a.ogg", "VORBIS", 50_000),
        ("a.ogg", "VORBIS", 600_000),
        ("a.ogg", "OPUS", 20_000),
        ("a.mp3", None, 50_000),
        ("a.mp3", None, 300_000),  # long enough to be unpacked
        ("a.wav", "GSM610", 16_000),
    ],
)
def test_any_stretch_of_a_compressed_file_is_that_of_the_whole(tmp_path, name, subtype, frames):
    path = write_sound(tmp_path / name, noise(frames), 8000, subtype)
    whole, recording = soundfile.read(path, frames, dtype="float32")[0], Recording.open(path, 8000)
    assert recording.length == frames
    for start in np.linspace(0, frames - 300, 20, dtype=int):
        np.testing.assert_allclose(recording.read(start, 300), whole[start : start + 300], atol=1e-6)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "rf64", "nist", "flac", "ogg", "mp3"])
def test_a_cut_off_file_says_so(tmp_path, suffix):
    cut_short(path := write_sound(tmp_path / f"a.{suffix}", noise(80_000)))
    with pytest.raises(gt.GradtightError, match="it is cut off"):
        Recording.open(path, 8000)


@pytest.mark.parametrize(("name", "offset", "length"), [("a.wav", 40, b"\xff" * 4), ("a.flac", 22, bytes(4))])
def test_a_file_that_was_written_to_a_pipe_is_read_whole(tmp_path, name, offset, length):
    recording = Recording.open(patch(write_sound(tmp_path / name, tone(1, 8000)), offset, length), 8000)
    assert recording.length == 8000
    np.testing.assert_allclose(recording.read(7000, 1000), tone(1, 8000)[7000:], atol=1e-4)


@pytest.mark.parametrize("stated", [0, 2000])
def test_a_wav_whose_recorder_died_before_it_wrote_the_length_is_refused(tmp_path, stated):
    path = patch(write_sound(tmp_path / "a.wav", noise(8000)), 40, stated.to_bytes(4, "little"))
    with pytest.raises(gt.GradtightError, match="no length, or too short a one"):
        Recording.open(path, 8000)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg"])
def test_joined_files_are_not_taken_for_their_first_part(tmp_path, name):
    parts = [write_sound(tmp_path / name, noise(frames)).read_bytes() for frames in (40_000, 80_000)]
    (tmp_path / name).write_bytes(b"".join(parts))
    with pytest.raises(gt.GradtightError, match="too short"):
        Recording.open(tmp_path / name, 8000)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.append(tone(40, 8000), np.nan), 8000, "NaN"),
        (tone(1, 8000) * 32_768, 8000, "dividing by 32,768"),
        (np.outer(tone(1, 8000), [1, -1]), 8000, "cancel each other"),
        (tone(1, 8000), 2, "its rate is 2 Hz"),
    ],
)
def test_samples_that_would_spoil_training_are_found_at_the_start(tmp_path, samples, rate, message):
    with pytest.raises(gt.GradtightError, match=message):
        Recording.open(write_sound(tmp_path / "a.wav", samples, rate, "FLOAT"), 8000)


def test_a_loud_master_and_one_live_channel_among_many_are_read(tmp_path):
    samples = np.outer(tone(0.1, 8000), [5] + [0] * 199)
    recording = Recording.open(write_sound(tmp_path / "a.wav", samples, 8000, "FLOAT"), 8000)
    np.testing.assert_allclose(recording.read(0, 800), samples.mean(axis=1), atol=1e-6)


def test_a_file_that_shrinks_after_the_start_is_not_read_as_silence(tmp_path):
    recording = Recording.open(write_sound(tmp_path / "a.wav", tone(1, 8000)), 8000)
    cut_short(recording.path)
    with pytest.raises(gt.GradtightError, match="changed since the start"):
        recording.read(7000, 500)
