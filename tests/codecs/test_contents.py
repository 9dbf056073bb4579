"""Fields as people really save them."""

import gzip
import io
import math
import os
import pickle
import struct
import traceback
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

import shardpipes as sp
from support import encoded, noise_image


def decoded(field, data, *arguments, **options):
    return sp.from_iterable([{"__key__": "k", field: data}]).decode(*arguments, **options).peek()[0][field]


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def png(width, height, depth, colour, rows, *further):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)), *further]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    body = (
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_with_any_byte_order_mark(encoding):
    assert decoded("txt", "café".encode(encoding)) == "café"
    assert decoded("json", '{"é": null}'.encode(encoding)) == {"é": None}
    assert decoded("cls", " 12\r\n".encode(encoding)) == 12


def test_json_null_nan_and_gzip():
    assert decoded("json", b"null") is None
    assert math.isnan(decoded("json", b"NaN"))
    assert decoded("json.gz", gzip.compress(b"[1]")) == [1]


def test_another_encoding_is_an_error_that_names_the_option():
    with pytest.raises(sp.SampleError, match=r"field 'txt'.*as in encoding="):
        decoded("txt", "café".encode("cp1252"))
    assert decoded("txt", "café".encode("cp1252"), encoding="cp1252") == "café"


def test_a_field_with_no_meaning_stays_bytes_until_a_codec_is_named():
    assert decoded("label", b"7") == b"7"
    assert decoded("label", b"7", fields={"label": "cls"}) == 7
    assert decoded("image", encoded(noise_image(0)), fields={"image": "jpg"}).size == (40, 30)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("L", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"}),
        ("RGBA", "PNG", {}),
        ("RGB", "WEBP", {}),
    ],
)
def test_whatever_is_named_jpg_has_pillows_pixels(mode, format, options):
    data = encoded(noise_image(0).convert(mode), format, **options)
    expected = np.array(Image.open(io.BytesIO(data)).convert("RGB"))
    sp.testing.assert_same(decoded("jpg", data, "rgb8", exif_rotate=True), expected)


@pytest.mark.parametrize(("colour", "shape"), [(0, (3, 4)), (2, (3, 4, 3)), (6, (3, 4, 4))])
def test_native_keeps_16_bits(colour, shape):
    pixels = np.random.default_rng(0).integers(0, 65536, shape, np.uint16)
    data = png(4, 3, 16, colour, [row.astype(">u2").tobytes() for row in pixels])
    sp.testing.assert_same(decoded("png", data, fields={"png": "native"}), pixels)
    assert decoded("png", data, "torchnative").dtype == torch.uint16


@pytest.mark.parametrize(
    ("depth", "colour", "row", "key", "expected"),
    [
        (1, 0, b"\x40", b"\0\0", [255, 255]),
        (2, 0, b"\x60", b"\0\1", [255, 170]),
        (4, 0, b"\x12", b"\0\1", [255, 34]),
        *((4, 0, bytes([key << 4 | 1]), bytes([0, key]), [255, 17]) for key in (0, *range(2, 16))),
        (8, 0, b"\1\2", b"\0\1", [255, 2]),
        (16, 0, b"\x10\1\x10\2", b"\x10\1", [255, 16]),
        (8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3, [255, 2]),
        (16, 2, b"\x10\1" * 5 + b"\x10\2", b"\x10\1" * 3, [255, 16]),
    ],
)
def test_a_transparent_colour_is_found_at_every_depth(depth, colour, row, key, expected):
    data = png(2, 1, depth, colour, [row], (b"tRNS", key))
    assert decoded("png", data, "rgb8")[0, :, 0].tolist() == expected
    assert decoded("png", data, "rgba8")[0, :, 3].tolist() == [0, 255]


def test_native_keeps_palette_numbers_and_alpha():
    for image in (noise_image(0).quantize(5), noise_image(0).convert("RGBA")):
        sp.testing.assert_same(decoded("png", encoded(image, "PNG"), "native"), np.array(image))
        assert decoded("png", encoded(image, "PNG"), "pilnative").mode == image.mode


def test_exif_rotation_is_an_option_on_both_paths():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(noise_image(0), exif=exif)
    upright = decoded("jpg", data).transpose(Image.ROTATE_270)
    assert upright.size == (30, 40)
    sp.testing.assert_same(decoded("jpg", data, exif_rotate=True), upright)
    crops = sp.from_iterable([{"jpg": data}]).decode_center_crop(16, exif_rotate=True)
    sp.testing.assert_same(
        list(crops), list(sp.from_iterable([{"jpg": encoded(upright, "PNG")}]).decode_center_crop(16))
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_or_empty_image_is_an_error(format, kept):
    data = encoded(noise_image(0), format)
    with pytest.raises(sp.SampleError, match="key 'k', field 'jpg'"):
        decoded("jpg", data[: int(len(data) * kept)])
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


class Trap:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("pkl", pickle.dumps([Trap()])),
        ("pyd", pickle.dumps([Trap()])),
        ("npy", saved(np.save, np.array([Trap()]))),
        ("npz", saved(np.savez, np.array([Trap()]))),
        ("pth", saved(lambda stream: torch.save([Trap()], stream))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pickles_load_only_on_opt_in(field, data):
    with pytest.raises(sp.SampleError, match="pass allow_pickle=True"):
        decoded(field, data)
    value = decoded(field, data, allow_pickle=True)
    assert (value["arr_0"] if field == "npz" else value)[0] == os.getpid()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(("protocol", "cause"), [(2, "it needs numpy"), (4, "own unpickler")])
def test_a_pth_field_with_an_array_names_the_option_that_loads_it(protocol, cause):
    data = saved(lambda stream: torch.save({"x": np.arange(3)}, stream, pickle_protocol=protocol))
    with pytest.raises(sp.SampleError, match=f"{cause}.*pass allow_pickle=True") as caught:
        decoded("pth", data)
    assert "weights_only" not in "".join(traceback.format_exception(caught.value))
    assert decoded("pth", data, allow_pickle=True)["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions_and_layouts(version):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    sp.testing.assert_same(decoded("npy", saved(np.lib.format.write_array, array, version)), array)


def test_sizes_past_the_limits_are_refused_before_the_memory_is_taken():
    header = saved(
        np.lib.format.write_array_header_2_0, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", b"")
        archive.filelist[0].file_size = 2**31 - 1
    noise = gzip.compress(os.urandom(2 << 20))
    for field, data, message in [
        ("npy", header, "too short for the shape"),
        ("npz", stream.getvalue(), "limit of 1,073,741,824"),
        ("pth", stream.getvalue(), "limit of 1,073,741,824"),
        ("txt.gz", noise[:-4] + (2**30 + 1).to_bytes(4, "little"), "limit of 1,073,741,824"),
        ("png", png(60_000, 60_000, 8, 2, []), "exceeds limit"),
    ]:
        with pytest.raises(sp.SampleError, match=message):
            decoded(field, data)
    jpeg = encoded(noise_image(0)).replace(struct.pack(">HH", 30, 40), struct.pack(">HH", 60_000, 60_000), 1)
    with pytest.raises(sp.SampleError, match="exceeds limit"):
        sp.from_iterable([{"jpg": jpeg}]).decode_random_crop().peek()


def test_a_named_codec_gets_the_contents_of_a_gzipped_field():
    packed = gzip.compress(b"[1]")
    for codec, expected in [
        ("json", [1]),
        ("json.gz", [1]),
        ("txt", "[1]"),
        ("bytes", packed),
        (bytes, packed),
    ]:
        assert decoded("meta.gz", packed, fields={"meta.gz": codec}, only="meta.gz") == expected
    assert decoded("meta.gz", b"[1]", fields={"meta.gz": "json"}) == [1]  # an earlier stage unpacked it


@pytest.mark.parametrize(
    ("data", "message"), [(b"```json\n{}\n```", "found '```json"), (b"", "the text ends")]
)
def test_an_error_in_json_shows_what_is_there(data, message):
    with pytest.raises(sp.SampleError, match=message):
        decoded("json", data)
