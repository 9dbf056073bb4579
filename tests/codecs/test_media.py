import io
import itertools
import json
import random

import numpy as np
import pytest
import tifffile
import torch

import shardpipes as sp
from shardpipes._codecs import table, video
from shardpipes._codecs.files import stored_files
from support import command, epochs, film, frame_numbers, sound, tone, write_tar


def one(field, data):
    return sp.from_iterable([{"__key__": "k", field: data}])


def pitch(audio):
    return float(torch.fft.rfft(audio.samples).abs().argmax()) * audio.rate / len(audio.samples)


@pytest.mark.parametrize("format", ["FLAC", "WAV"])
def test_lossless_sound_keeps_its_samples_and_channels(format):
    samples = tone(440, 0.1, 22_050, channels=2)
    [sample] = one(format.lower(), sound(samples, 22_050, format)).decode_audio()
    assert sample[format.lower()].rate == 22_050
    np.testing.assert_allclose(sample[format.lower()].samples, samples.T, atol=1e-4)


@pytest.mark.parametrize("format", ["FLAC", "OGG", "MP3"])
def test_sound_is_mixed_down_resampled_and_cut(format):
    pipe = one("wav", sound(tone(440, 2, 44_100, 2), 44_100, format))
    [(audio,)] = pipe.decode_audio(8000, mono=True, max_seconds=1).to_tuple("wav")
    assert (audio.samples.shape, pitch(audio)) == ((8000,), 440)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("avi", "libx264"), ("mov", "libx264")]
)
def test_the_frames_that_are_asked_for(format, codec):
    pipe = one("mp4", film(40, format=format, codec=codec))

    def numbers(*args, **options):
        return frame_numbers(pipe.decode_video(*args, **options).peek()[0]["mp4"])

    assert numbers() == list(range(40))
    assert numbers(4) == [5, 15, 25, 35]
    assert numbers(3, stride=2) == [18, 20, 22]
    assert numbers(3, stride=30) == [0, 30, 39]


def test_frames_that_nothing_needs_are_not_decoded(monkeypatch):
    decoded, real = [], video._decoded
    monkeypatch.setattr(video, "_decoded", lambda *args: (decoded.append(1) or f for f in real(*args)))
    [sample] = one("mp4", film(60)).decode_video(2, size=16)
    assert sample["mp4"].shape == (2, 3, 16, 16)
    assert frame_numbers(sample["mp4"]) == [15, 45]
    assert len(decoded) == 8 + 6  # from the key frames 8 and 40


def test_a_random_clip_differs_by_epoch():
    pipe = one("mp4", film(40)).decode_video(3, stride=2, random=True)
    clips = [frame_numbers(sample["mp4"]) for [sample] in epochs(pipe, 6)]
    assert all(clip == list(range(clip[0], clip[0] + 6, 2)) for clip in clips)
    assert len({clip[0] for clip in clips}) > 2


@pytest.mark.parametrize("stage", ["decode_audio", "decode_video"])
@pytest.mark.parametrize("damage", ["empty", "page", "cut"])
def test_damage_names_the_sample(stage, damage):
    whole = sound(tone(440, 1)) if stage == "decode_audio" else film(30)
    data = {"empty": b"", "page": b"<html>Denied</html>", "cut": whole[: len(whole) // 2]}[damage]
    with pytest.raises(sp.SampleError, match=f"stage {stage}, key 'k', field 'x'"):
        list(getattr(one("x", data), stage)(field="x"))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(film(4))
    with pytest.raises(sp.SampleError, match="not a video"):
        list(one("mp4", b"ffconcat version 1.0\nfile other.mp4\n").decode_video())


def test_decode_knows_them_by_name():
    pipe = sp.from_iterable([{"a": sound(tone(440, 0.1)), "v": film(3)}])
    [sample] = pipe.decode(fields={"a": "audio", "v": "video"})
    assert (sample["a"].samples.shape, frame_numbers(sample["v"])) == ((1, 1600), [0, 1, 2])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_registered_codec_reaches_the_workers(monkeypatch, context):
    monkeypatch.setattr(table, "registered", {})
    sp.register_codec(".CSV")(lambda data: data.split(b","))
    assert epochs(one("a.csv", b"1,2").decode().to_tuple("a.csv"), 1, 1, context) == [[([b"1", b"2"],)]]
    with pytest.raises(sp.GraphError, match="needs extensions"):
        sp.register_codec(len)


def test_a_registered_codec_draws_the_same_numbers_on_any_workers(monkeypatch):
    monkeypatch.setattr(table, "registered", {})
    sp.register_codec("noisy")(lambda data: random.random())
    pipe = sp.from_iterable([{"noisy": b""}] * 20).decode().to_tuple("noisy")
    [alone] = epochs(pipe, 1)
    assert (epochs(pipe, 1, 2), len(set(alone))) == ([alone], 20)


@pytest.mark.parametrize("codecs", [None, {"files": "json"}])
def test_a_missing_file_in_a_list_leaves_the_others_decoded(codecs):
    file = {"bytes": b"[1]", "path": "a.json"}
    rows = [{"files": stored_files(files)} for files in ([None, file], [file, None], [None])]
    found = [row["files"] for row in sp.from_iterable(rows).decode(fields=codecs)]
    assert found == [[None, [1]], [[1], None], [None]]


def test_a_value_is_the_same_alone_and_beside_any_other():
    def npy(array):
        np.save(stream := io.BytesIO(), array)
        return stream.getvalue()

    ramp = np.arange(6).reshape(2, 3)
    arrays = [ramp, ramp.T, ramp.astype(">i8"), ramp.astype("f8"), ramp.reshape(3, 2), ramp[:0], ramp[0, 1]]
    arrays += [ramp.astype("U1"), ramp.astype("M8[s]"), ramp.view("i4,f4"), ramp > 2]
    columns = {
        "npy": [*map(npy, arrays), None],
        "cls": [b"7", b"007", b" 7\n", b"-7", "7".encode("utf-16"), b"9" * 30, "7", 7, None],
        "json": [b"1", b"1.0", b"null", b"[1, null]", b"%d" % 2**64, "[1]", None],
    }
    for field, column in columns.items():
        alone = [one(field, value).decode().peek()[0][field] for value in column]
        for first, second in itertools.product(range(len(column)), repeat=2):
            order = [first, first, first, second, first, second, second, second]
            rows = sp.from_iterable([{field: column[n]} for n in order]).decode()
            sp.testing.assert_same([row[field] for row in rows], [alone[n] for n in order])


def test_an_ogg_video_that_is_cut_raises():
    whole = film(30, format="ogg", codec="libvpx")
    assert len(one("mp4", whole).decode_video().peek()[0]["mp4"]) == 30
    with pytest.raises(sp.SampleError, match="cut short"):
        list(one("mp4", whole[: whole.rindex(b"OggS")]).decode_video())


@pytest.mark.parametrize("format", ["WAV", "MP3", "matroska", "avi"])
def test_a_cut_gives_no_shorter_clip(format):
    whole = sound(tone(440, 1), format=format) if format.isupper() else film(30, format=format)
    with pytest.raises(sp.SampleError, match="cut short"):
        list(one("x", whole[:-200]).decode(fields={"x": "audio" if format.isupper() else "video"}))


def test_a_wav_that_was_written_to_a_pipe_has_no_length():
    whole = sound(tone(440, 1), format="WAV")
    [sample] = one("wav", whole[:4] + b"\xff" * 4 + whole[8:]).decode_audio()
    assert sample["wav"].samples.shape == (1, 16_000)


def test_check_decodes_sound_and_video(tmp_path):
    members = [("a.flac", sound(tone(440, 0.1))), ("a.mp4", film(3)), ("b.flac", b"<html>"), ("c.mp4", b"")]
    tifffile.imwrite(bands := io.BytesIO(), np.zeros((6, 7, 5), "f4"), planarconfig="contig")
    members += [("d.m4a", b"<html>"), ("d.tif", bands.getvalue())]
    report = json.loads(command("check", write_tar(tmp_path / "a.tar", members), "--json").stdout)
    problems = [(one["key"], one["field"]) for one in report["problems"]]
    assert problems == [("b", "flac"), ("c", "mp4"), ("d", "m4a")]


def test_an_edit_list_may_hide_frames():
    data = bytearray(film(40))
    at = data.index(b"elst") + 12
    data[at : at + 4] = (int.from_bytes(data[at : at + 4]) // 4).to_bytes(4)
    assert frame_numbers(one("mp4", bytes(data)).decode_video().peek()[0]["mp4"]) == list(range(10))


def test_a_video_whose_tags_are_not_utf_8_is_read():
    data = film(4)
    assert b"VideoHandler" in data
    sample = {"mp4": data.replace(b"VideoHandler", "VidéoHändler".encode("latin-1"))}
    [decoded] = sp.from_iterable([sample]).decode_video(frames=4)
    assert frame_numbers(decoded["mp4"]) == [0, 1, 2, 3]
