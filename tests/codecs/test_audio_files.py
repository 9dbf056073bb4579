"""Sound as recorders, pipes and `cat` leave it decodes to its end, and a file that is cut raises."""

import io

import av
import numpy as np
import pytest
import soundfile
import torch

import shardpipes as sp
from shardpipes._codecs import audio
from support import sound, tone, write_tar

RATE = 16_000
NOISE = np.random.default_rng(0).integers(-20_000, 20_000, RATE // 2) / 2**15
# The noise gives the first frames a high bit rate, so a length that is guessed from them is too short.
WAVE = np.concatenate([NOISE, np.rint(tone(440, 1.5)[:, 0] * 2**15) / 2**15]).astype(np.float32)
VARIABLE_RATE = {"flags": "+qscale", "global_quality": "236"}
ID3V1 = b"TAG" + bytes(125)
LARGE_ID3 = b"ID3\4\0\0\1\0\0\0" + bytes(1 << 21)


class Pipe:
    """An output in which the encoder cannot go back to fill in lengths."""

    def __init__(self):
        self.stream = io.BytesIO()
        self.write, self.getvalue = self.stream.write, self.stream.getvalue


def ffmpeg(format, codec, *, piped=True, muxer=None, rate=RATE, **options):
    output = Pipe() if piped else io.BytesIO()
    with av.open(output, "w", format=format, container_options=muxer) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray((WAVE[None] * 2**15).astype(np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return output.getvalue()


def decoded(data, *arguments, field="wav", **options):
    [sample] = sp.from_iterable([{"__key__": "k", field: data}]).decode_audio(*arguments, **options)
    return sample[field]


def pitch(samples):
    return float(torch.fft.rfft(samples).abs().argmax()) * RATE / len(samples)


def exact(format):
    return sound((WAVE * 2**15).astype(np.int16), format=format)


def patched(data, at, replacement):
    return data[:at] + replacement + data[at + len(replacement) :]


def wav_stating(size):
    return patched(
        patched(exact("WAV"), 4, (36 + size).to_bytes(4, "little")), 40, size.to_bytes(4, "little")
    )


FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "500000"}
LOSSLESS = {
    "WAV from a pipe": lambda: ffmpeg("wav", "pcm_s16le"),
    "RF64 from a pipe": lambda: ffmpeg("wav", "pcm_s16le", muxer={"rf64": "always"}),
    "WAV that states no samples": lambda: wav_stating(0),
    "WAV that states too few": lambda: wav_stating(2000),
    "WAV and a tag": lambda: exact("WAV") + b"LIST\0\x10\0\0" + b"x" * 4096,
    "WAV and padding": lambda: exact("WAV") + bytes(2000),
    "FLAC with no length": lambda: patched(exact("FLAC"), 22, bytes(4)),
    "FLAC with no length and a tag": lambda: patched(exact("FLAC"), 22, bytes(4)) + ID3V1,
    "FLAC that states too few": lambda: patched(exact("FLAC"), 22, (5000).to_bytes(4)),
    "FLAC between tags": lambda: LARGE_ID3 + exact("FLAC") + ID3V1,
    "FLAC in Ogg": lambda: ffmpeg("ogg", "flac"),
    "ALAC": lambda: ffmpeg("ipod", "alac", piped=False),
    "ALAC from a pipe": lambda: ffmpeg("ipod", "alac", muxer=FRAGMENTS),
}
LOSSY = {
    "MP3 of variable rate": lambda: ffmpeg("mp3", "libmp3lame", **VARIABLE_RATE),
    "MP3 of variable rate and a tag": lambda: ffmpeg("mp3", "libmp3lame", **VARIABLE_RATE) + ID3V1,
    "AAC in M4A": lambda: ffmpeg("ipod", "aac", piped=False),
    "AAC in fragments": lambda: ffmpeg("ipod", "aac", muxer=FRAGMENTS),
    "ADTS after a large tag": lambda: LARGE_ID3 + ffmpeg("adts", "aac"),
    "Opus in WebM": lambda: ffmpeg("webm", "libopus"),
    "Opus in Ogg": lambda: ffmpeg("ogg", "libopus"),
}


@pytest.mark.parametrize("kind", LOSSLESS)
def test_lossless_sound_has_every_sample_whatever_its_header_says(kind):
    data = LOSSLESS[kind]()
    sp.testing.assert_same(decoded(data, mono=True), sp.Audio(torch.from_numpy(WAVE), RATE))
    sp.testing.assert_same(decoded(data, max_seconds=1.25).samples, torch.from_numpy(WAVE[None, :20_000]))


@pytest.mark.parametrize("kind", LOSSY)
def test_lossy_sound_lasts_to_its_end(kind):
    data = LOSSY[kind]()
    whole, start = (decoded(data, RATE, mono=True, max_seconds=most).samples for most in (None, 1.75))
    assert 2 <= len(whole) / RATE < 2.15  # an encoder adds some silence
    assert (len(start), pitch(start[-4000:]), pitch(whole[28_000:32_000])) == (28_000, 440, 440)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_joined_files_are_decoded_one_after_the_other(format):
    files = [sound(tone(hertz, 1), format=format) for hertz in (300, 500, 700)]
    expected = torch.cat([decoded(file).samples for file in files], 1)
    sp.testing.assert_same(decoded(b"".join(files)).samples, expected)
    sp.testing.assert_same(decoded(b"".join(files), max_seconds=1.5).samples, expected[:, :24_000])


@pytest.mark.parametrize("format", ["OGG", "MP3"])
def test_joined_files_may_differ_in_rate_and_channels(format):
    data = sound(tone(300, 1), format=format) + sound(tone(500, 1, 32_000, 2), 32_000, format)
    samples, rate = decoded(data)
    assert (rate, samples.shape) == (RATE, (2, 2 * RATE))
    assert [pitch(half) for half in samples[1].split(RATE)] == [300, 500]


def test_bare_mp3_frames_may_change_their_rate():
    files = [ffmpeg("mp3", "libmp3lame", muxer={"id3v2_version": "0"}, rate=rate) for rate in (RATE, 44_100)]
    samples = decoded(b"".join(files), mono=True).samples
    assert (round(len(samples) / RATE), pitch(samples[-8000:-4000])) == (4, 440)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "NIST", "MP3 of constant rate"])
def test_what_libsndfile_reads_whole_has_its_samples_and_needs_no_ffmpeg(kind, monkeypatch):
    data = ffmpeg("mp3", "libmp3lame") if " " in kind else exact(kind)
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        expected = torch.from_numpy(file.read(dtype="float32"))
    monkeypatch.delattr(av, "open")
    sp.testing.assert_same(decoded(data, mono=True).samples, expected)


@pytest.mark.parametrize(
    "kind",
    [
        *["OGG", "AIFF", "AU", "NIST", "W64", "RF64", "FLAC"],
        *["FLAC with no length", "AAC in M4A", "AAC in fragments", "ADTS after a large tag", "Opus in Ogg"],
    ],
)
def test_a_cut_file_raises(kind):
    data = (LOSSLESS | LOSSY)[kind]() if " " in kind else exact(kind)
    with pytest.raises(sp.SampleError, match="key 'k', field 'wav'.*cut short"):
        decoded(data[:-1500])


@pytest.mark.parametrize("kind", ["OGG", "Opus in Ogg", "FLAC in Ogg"])
def test_an_ogg_file_that_lacks_any_page_raises(kind):
    data = (LOSSLESS | LOSSY)[kind]() if " " in kind else exact(kind)
    last = data.rindex(b"OggS")
    before = data.rindex(b"OggS", 0, last)
    for damaged in (
        data[:last],
        data[: last + 3],
        data[:last] + data,
        data[:before] + data[last:],
        patched(data, last - 40, b"scratch"),
    ):
        with pytest.raises(sp.SampleError, match="cut short"):
            decoded(damaged)
    sp.testing.assert_same(decoded(data + ID3V1), decoded(data))


@pytest.mark.parametrize("options", [{}, VARIABLE_RATE])
@pytest.mark.parametrize("tag", [ID3V1, b"APETAGEX\xd0\7\0\0\x20" + bytes(19)], ids=["ID3v1", "APE"])
def test_a_tag_between_mp3_frames_costs_none_of_them(options, tag):
    data = ffmpeg("mp3", "libmp3lame", muxer={"id3v2_version": "0"}, **options)
    assert decoded(data + tag + data).samples.shape[1] == 2 * decoded(data).samples.shape[1]


@pytest.mark.parametrize("piped", [False, True])
def test_an_mp3_file_with_a_hole_raises(piped):
    data = ffmpeg("mp3", "libmp3lame", piped=piped, **VARIABLE_RATE)
    with pytest.raises(sp.SampleError, match="damaged"):
        decoded(patched(data, len(data) - 1500, bytes(800)))


def test_sound_of_unknown_length_is_refused_at_the_limit():
    for data in (LOSSLESS["FLAC with no length"](), LOSSY["AAC in M4A"]()):
        with pytest.raises(sp.SampleError, match="more than the limit"):
            decoded(data, 10**10)


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(audio, "find_spec", lambda name: None)
    with pytest.raises(sp.SampleError, match="For AAC .* `audio` extra"):
        decoded(LOSSY["AAC in M4A"]())


def test_a_playlist_opens_no_other_sound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(exact("WAV"))
    with pytest.raises(sp.SampleError, match="not sound"):
        decoded(b"ffconcat version 1.0\nfile other.wav\n")


def test_m4a_is_among_the_default_fields(tmp_path):
    data = LOSSLESS["ALAC"]()
    sp.testing.assert_same(decoded(data, field="m4a").samples[0], torch.from_numpy(WAVE))
    shard = write_tar(tmp_path / "a.tar", [("a.m4a", data), ("a.txt", b"hum")])
    [(waves, _, _)] = sp.graph("audio_text", shard)
    sp.testing.assert_same(waves[0], torch.from_numpy(WAVE))
