"""Video is given as a player shows it."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import shardpipes as sp
from support import encoded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PICTURE = np.kron(np.arange(8).reshape(2, 4) * 30, np.ones((16, 16))).astype(np.uint8)


def video(matrix=(1, 0, 0, 1), aspect=1, pixel_format="yuv420p"):
    with av.open(stream := io.BytesIO(), "w", format="mp4") as container:
        track = container.add_stream("libx264", rate=5, options={"qp": "0"})
        track.width, track.height, track.pix_fmt = 64, 32, pixel_format
        track.codec_context.sample_aspect_ratio = Fraction(aspect)
        container.mux(track.encode(av.VideoFrame.from_ndarray(np.dstack([PICTURE] * 3), "rgb24")))
        container.mux(track.encode())
    data = bytearray(stream.getvalue())
    a, b, c, d = (round(number * 2**16) for number in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    return bytes(data)


def shown(data, **options):
    [sample] = sp.from_iterable([{"mp4": data}]).decode_video(**options)
    return sample["mp4"][0, 0].numpy()


def assert_shows(pixels, expected):
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ((1, 0, 0, 1), PICTURE),
        ((0, 1, -1, 0), np.rot90(PICTURE, -1)),
        ((-1, 0, 0, -1), np.rot90(PICTURE, 2)),
        ((0, -1, 1, 0), np.rot90(PICTURE)),
        ((-1, 0, 0, 1), np.fliplr(PICTURE)),
        ((1, 0, 0, -1), np.flipud(PICTURE)),
        ((0, 1, 1, 0), PICTURE.T),
        ((0, -1, -1, 0), np.rot90(PICTURE, 2).T),
    ],
)
def test_the_display_matrix_turns_and_mirrors(matrix, expected):
    data = video(matrix)
    assert_shows(shown(data), expected)
    centre = expected[:, 16:48] if expected.shape[0] == 32 else expected[16:48]
    assert_shows(shown(data, size=16), centre[::2, ::2])


def test_another_angle_is_refused_unless_it_is_a_matter_of_rounding():
    with pytest.raises(sp.SampleError, match="turned by 80 degrees"):
        shown(video((0.17, 0.98, -0.98, 0.17)))
    assert_shows(shown(video((0.001, 1, -1, 0.001))), np.rot90(PICTURE, -1))


def test_transparent_parts_are_laid_on_white():
    with av.open(stream := io.BytesIO(), "w", format="mov") as container:
        track = container.add_stream("qtrle", rate=5)
        track.width, track.height, track.pix_fmt = 64, 32, "argb"
        black_ink = np.dstack([0 * PICTURE] * 3 + [PICTURE])
        container.mux(track.encode(av.VideoFrame.from_ndarray(black_ink, "rgba")) + track.encode())
    sp.testing.assert_same(shown(stream.getvalue()), 255 - PICTURE)


def test_pixels_that_are_not_square_are_stretched():
    assert_shows(shown(video(aspect=2)), PICTURE.repeat(2, 1))
    assert_shows(shown(video(aspect="1/2"), size=32), PICTURE[:, ::2])
    assert_shows(shown(video((0, 1, -1, 0), aspect=2)), np.rot90(PICTURE.repeat(2, 1), -1))
    sp.testing.assert_same(shown(video(aspect="120/121")), shown(video()))


def test_ten_bits_become_eight():
    assert_shows(shown(video(pixel_format="yuv420p10le")), PICTURE)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (6, -1)])
def test_motion_jpeg_whose_frames_have_exif(orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x010F], exif[0x0112] = "a camera", orientation
    with av.open(stream := io.BytesIO(), "w", format="avi") as container:
        track = container.add_stream("mjpeg", rate=5)
        track.width, track.height, track.pix_fmt = 64, 32, "yuvj420p"
        packet = av.Packet(encoded(Image.fromarray(PICTURE).convert("RGB"), exif=exif))
        packet.stream, packet.pts, packet.dts = track, 0, 0
        container.mux(packet)
    assert_shows(shown(stream.getvalue()), np.rot90(PICTURE, quarter_turns))
