"""An image is decoded to the picture that a viewer shows, or to all its values, and is written back whole."""

import base64
import io
import json
import re
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import av
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, ImageSequence, PngImagePlugin

import shardpipes as sp
from support import command, encoded, noise_image, write_tar

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
same = sp.testing.assert_same


def decoded(data, form, **options):
    [sample] = sp.from_iterable([{"__key__": "k", "png": data}]).decode(form, **options)
    return sample["png"]


def cropped(data):
    [sample] = sp.from_iterable([{"jpg": data}]).decode_center_crop(8)
    return sample["jpg"]


def written(field, value):
    with sp.TarWriter(stream := io.BytesIO()) as writer:
        writer.write({"__key__": "a", field: value})
    data = stream.getvalue()
    return data[512 : 512 + int(data[124:135], 8)]


def values(shape, dtype):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def tiff(pixels, photometric="minisblack", **options):
    tifffile.imwrite(stream := io.BytesIO(), pixels, photometric=photometric, **options)
    return stream.getvalue()


def ffmpeg_image(codec, pixels, pixel_format, **options):
    context = av.CodecContext.create(codec, "w")
    context.height, context.width = pixels.shape[:2]
    context.pix_fmt, context.options = pixel_format, options
    frame = av.VideoFrame.from_ndarray(pixels, {3: "rgb48le", 4: "rgba64le"}[pixels.shape[2]])
    return b"".join(map(bytes, context.encode(frame) + context.encode(None)))


def animation(format, frames, **options):
    first, *rest = (frame.copy() for frame in frames)
    return encoded(first, format, save_all=True, append_images=rest, **options)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "options", "torch_axes"),
    [
        ((6, 7), {"byteorder": ">", "compression": "zlib"}, (0, 1)),
        ((6, 7, 3), {"photometric": "rgb"}, (2, 0, 1)),
        ((6, 7, 4), {"photometric": "rgb", "extrasamples": [0]}, (2, 0, 1)),
        ((6, 7, 5), {"planarconfig": "contig"}, (2, 0, 1)),
        ((5, 6, 7), {}, (0, 1, 2)),
        ((2, 6, 7, 3), {"photometric": "rgb", "metadata": None}, (0, 3, 1, 2)),
        ((2, 5, 6, 7), {}, (0, 1, 2, 3)),
    ],
)
def test_native_tiff_keeps_every_value_and_is_written_back_whole(dtype, shape, options, torch_axes):
    pixels = values(shape, dtype)
    data = tiff(pixels, **options)
    for form, expected in (("native", pixels), ("torchnative", torch.from_numpy(pixels).permute(torch_axes))):
        same(decoded(data, form), expected)
        same(decoded(written("tif", expected), form), expected)


@pytest.mark.parametrize(("bands", "photometric"), [(3, "rgb"), (5, "minisblack")])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_separate_planes_have_their_bands_last(bands, photometric, dtype):
    planes = values((bands, 6, 7), dtype)
    same(decoded(tiff(planes, photometric, planarconfig="separate"), "native"), planes.transpose(1, 2, 0))


def test_an_imagej_stack_that_lists_one_page_gives_them_all():
    stack = values((5, 6, 7), "u2")
    same(decoded(tiff(stack, imagej=True, truncate=True), "native"), stack)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_any_other(orientation):
    pixels, tags = values((6, 7, 3), "u1"), [(274, "H", 1, orientation)]
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(tiff(pixels, "rgb", extratags=tags)))))
    same(decoded(tiff(pixels.astype("u2"), "rgb", extratags=tags), "native"), expected.astype("u2"))


def test_lzw_and_jpeg_compression_need_no_further_package():
    colour = values((6, 7, 3), "u2")
    same(decoded(ffmpeg_image("tiff", colour, "rgb48le", compression_algo="lzw"), "native"), colour)
    for stack in (values((3, 6, 7), dtype) for dtype in ("u1", "u2", "f4")):
        same(decoded(animation("TIFF", map(Image.fromarray, stack), compression="tiff_lzw"), "native"), stack)
    pages = [noise_image(0), noise_image(1)]
    expected = [decoded(encoded(page, "TIFF", compression="jpeg"), "rgb8") for page in pages]
    same(decoded(animation("TIFF", pages, compression="jpeg"), "native"), np.stack(expected))


@pytest.mark.skipif(find_spec("imagecodecs") is not None, reason="imagecodecs is installed")
def test_a_compression_that_needs_imagecodecs_names_the_extra():
    data = encoded(noise_image(0).convert("RGBX"), "TIFF", compression="tiff_lzw")
    with pytest.raises(sp.SampleError, match="LZW compression needs the package imagecodecs.*`tiff` extra"):
        decoded(data, "native")


def tiff_of_sizes(pixels, *sides_and_kinds):
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        for side, kind in sides_and_kinds:
            writer.write(pixels[:side, :side], subfiletype=kind)
    return stream.getvalue()


@pytest.mark.parametrize("pages", [[(16, 0), (8, 1), (4, 1)], [(4, 1), (16, 0)]])
@pytest.mark.parametrize("form", ["native", "rgb8"])
def test_thumbnails_and_pyramid_levels_are_no_pages(pages, form):
    pixels = values((16, 16, 3), "u1")
    same(decoded(tiff_of_sizes(pixels, *pages), form), pixels)


def test_pages_of_different_sizes_are_refused():
    with pytest.raises(sp.SampleError, match="2 pages differ in size.*function of your own"):
        decoded(tiff_of_sizes(values((16, 16, 3), "u1"), (16, 0), (9, 0)), "native")


@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"imagej": True, "truncate": True}, {"volumetric": True}]
)
def test_a_stack_is_no_picture(options):
    data = tiff(values((5, 16, 16), "u1"), **options)
    for decode in (cropped, *(partial(decoded, form=form) for form in ("pil", "l8", "pilnative"))):
        with pytest.raises(sp.SampleError, match='stack of 5 pages.*"native"'):
            decode(data)


def test_an_imagej_stack_that_lists_one_page_and_is_cut_raises():
    with pytest.raises(sp.SampleError, match="cut short"):
        decoded(tiff(values((5, 16, 16), "u1"), imagej=True, truncate=True)[:-300], "native")


@pytest.mark.parametrize("kept", [0.2, 0.5, 0.7])
def test_a_cut_stack_gives_no_fewer_pages(kept):
    data = tiff(values((5, 16, 16), "u1"))
    with pytest.raises(sp.SampleError, match="cut short|corrupted"):
        decoded(data[: int(len(data) * kept)], "native")


def assert_grey_in_every_form(data, expected):
    """`expected` has one row of values."""
    for form in ("pil", "pill", "l8", "rgb8", "torchrgb8", "rgb", "torchl"):
        found = np.asarray(decoded(data, form), float) * (1 if form[-1] == "8" or form[0] == "p" else 255)
        found = found.transpose(1, 2, 0) if form == "torchrgb8" else np.atleast_3d(found)
        assert found[0, :, -1].round().tolist() == expected, form
    same(cropped(data), cropped(encoded(Image.fromarray(np.array([expected], "u1")), "PNG")))


DIM = np.array([[0, 255, 256, 4096, 40_000]], "u2")
DEEP_GREY = {
    "PNG": lambda: encoded(Image.fromarray(DIM), "PNG"),
    "PGM": lambda: b"P5 5 1 65535\n" + DIM.astype(">u2").tobytes(),
    "PGM of 10 bits": lambda: b"P5 5 1 1023\n" + (DIM >> 6).astype(">u2").tobytes(),
    "JPEG 2000": lambda: encoded(Image.fromarray(DIM), "JPEG2000"),
    "TIFF": lambda: tiff(DIM),
    "big-endian TIFF": lambda: tiff(DIM, byteorder=">", compression="zlib"),
    "TIFF with LZW": lambda: encoded(Image.fromarray(DIM), "TIFF", compression="tiff_lzw"),
    "TIFF with white as zero": lambda: tiff(~DIM, "miniswhite"),
    "signed TIFF": lambda: tiff((DIM.astype(int) - 2**15).astype("i2")),
    "TIFF of signed bytes": lambda: tiff(((DIM >> 8).astype(int) - 128).astype("i1")),
    "TIFF of floats": lambda: tiff((DIM >> 8).astype("f4") / 255),
    "TIFF of bytes in 32 bits": lambda: tiff((DIM >> 8).astype("i4")),
    "PFM": lambda: encoded(Image.fromarray((DIM >> 8).astype("f4") / 255), "PPM"),
}


@pytest.mark.parametrize("kind", DEEP_GREY)
def test_deep_grey_is_scaled_by_the_range_of_its_type(kind):
    assert_grey_in_every_form(DEEP_GREY[kind](), [0, 0, 1, 16, 156])


def test_a_tiff_of_twelve_bits_is_scaled_by_twelve():
    with tifffile.TiffFile(stream := io.BytesIO(tiff(np.array([[0x0F10, 0x00FF]], "<u2")))) as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)  # which makes the values 0x100 and 0xFFF
    assert_grey_in_every_form(stream.getvalue(), [16, 255])


def test_deep_colour_in_a_tiff_is_scaled():
    planes = values((3, 6, 7), "u2")
    same(
        decoded(tiff(planes, "rgb", planarconfig="separate"), "rgb8"),
        (planes >> 8).astype("u1").transpose(1, 2, 0),
    )
    assert decoded(tiff(np.array([[[0, 0.2, 1]]], "f4"), "rgb"), "rgb8").tolist() == [[[0, 51, 255]]]


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (values((6, 7, 4), "u1"), {"photometric": "rgb", "extrasamples": [0]}),
        (values((6, 7, 5), "u1"), {"planarconfig": "contig"}),
        (np.array([[0.5, 9]], "f4"), {}),
        (np.array([[0.5, np.nan]], "f4"), {}),
        (np.array([[0, 70_000]], "i4"), {}),
    ],
)
def test_measurements_that_make_no_picture_are_refused(pixels, options):
    with pytest.raises(sp.SampleError, match=r'decode\("native"\)'):
        decoded(tiff(pixels, **options), "pil")


INK = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51], [100, 100, 100, 255]]], "u1")


def in_palette(format, transparency):
    image = Image.fromarray(np.array([[0, 1, 2, 3]], "u1"))
    image.putpalette(INK[..., :3].tobytes())
    return encoded(image, format, transparency=transparency)


TRANSPARENT = {
    "RGBA": lambda: encoded(Image.fromarray(INK), "PNG"),
    "LA": lambda: encoded(Image.fromarray(INK[..., 2:]), "PNG"),
    "palette": lambda: in_palette("PNG", INK[..., 3].tobytes()),
    "16 bits": lambda: ffmpeg_image("png", INK * np.uint16(257), "rgba64be"),
    "WebP": lambda: encoded(Image.fromarray(INK), "WEBP", lossless=True),
    "TGA": lambda: encoded(Image.fromarray(INK), "TGA"),
    "TIFF": lambda: tiff(INK, "rgb"),
    "deep grey TIFF": lambda: tiff(INK[..., 2:] * np.uint16(257), extrasamples=[2]),
    "premultiplied TIFF": lambda: tiff(INK / np.float32(255), "rgb", extrasamples=[1]),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_transparency_is_laid_on_white_unless_the_form_has_alpha(kind):
    data = TRANSPARENT[kind]()
    assert_grey_in_every_form(data, [255, 0, 204, 100])
    same(decoded(data, "rgba8"), INK)


def test_the_transparent_colour_of_a_gif_is_white():
    assert_grey_in_every_form(in_palette("GIF", 0), [255, 0, 0, 100])


@pytest.mark.parametrize("options", [{}, {"transform": lambda image: torch.from_numpy(np.array(image))}])
@pytest.mark.parametrize("graph", ["image_classification", "image_text"])
def test_the_named_graphs_give_the_same_pictures(tmp_path, graph, options):
    clear, grey = Image.new("RGBA", (8, 8)), Image.new("I;16", (8, 8), 0x4000)
    members = [
        (f"{number}.{field}", data)
        for number, image in enumerate([clear, grey])
        for field, data in (("png", encoded(image, "PNG")), ("cls", b"0"), ("txt", b"plain"))
    ]
    [(images, _)] = sp.graph(graph, write_tar(tmp_path / "a.tar", members), train=False, **options)
    assert [image.unique().tolist() for image in images] == [[255], [64]]


FRAMES = [Image.new("RGB", (16, 16), (60 * number, 90, 200)) for number in range(3)]
ANIMATED = {"gif": "GIF", "png": "PNG", "webp": "WEBP", "avif": "AVIF", "jpg": "MPO"}


@pytest.mark.parametrize(("field", "format"), ANIMATED.items())
def test_native_gives_every_frame_and_other_forms_the_first(field, format):
    data = animation(format, FRAMES)
    stack = decoded(data, "native")
    np.testing.assert_allclose(stack.astype(int), np.stack(FRAMES), atol=6)
    np.testing.assert_allclose(decoded(written(field, stack), "native").astype(int), stack, atol=6)
    for form in ("pil", "pilnative", "rgb8"):
        first = decoded(data, form)
        same(first if form == "rgb8" else np.array(first.convert("RGB")), stack[0])
    np.testing.assert_allclose(cropped(data)[:, 4, 4].int(), stack[0, 8, 8], atol=2)


def test_a_photographs_preview_is_no_frame():
    data = animation("MPO", [noise_image(0), noise_image(1, (8, 6))])
    plain = encoded(noise_image(0))
    for photograph in (data, data[: data.rindex(b"\xff\xd8\xff\xe0")]):  # editors drop the preview
        same(decoded(photograph, "native"), decoded(plain, "native"))
        same(cropped(photograph), cropped(plain))


DEEP = values((32, 32, 3), "u2")
DEEP[0, 0] = 65535
DEEP_FILES = {
    "png": lambda: ffmpeg_image("png", DEEP, "rgb48be"),
    "ppm": lambda: b"P6 32 32 65535\n" + DEEP.astype(">u2").tobytes(),
    "pnm": lambda: b"P3 32 32 65535\n" + " ".join(map(str, DEEP.flat)).encode(),
    "jp2": lambda: ffmpeg_image("jpeg2000", DEEP, "rgb48le", pred="dwt53"),
    "tif": lambda: tiff(DEEP, "rgb"),
}


@pytest.mark.parametrize("field", DEEP_FILES)
def test_sixteen_bit_colour_is_kept_or_scaled(field):
    data = DEEP_FILES[field]()
    same(decoded(data, "native"), DEEP)
    same(decoded(written(field, DEEP), "native"), DEEP)
    np.testing.assert_allclose(decoded(data, "rgb8").astype(int), DEEP >> 8, atol=1)
    same(cropped(data), cropped(encoded(decoded(data, "pil"), "PNG")))
    with pytest.raises(sp.SampleError, match='"native" keeps'):
        decoded(data, "pilnative")


def test_sixteen_bit_grey_with_alpha():
    pixels = values((6, 7, 2), "u2")
    data = written("png", pixels)
    same(decoded(data, "rgba8")[..., 2:], (pixels >> 8).astype("u1"))
    same(decoded(data, "native"), pixels)


def test_a_ten_bit_avif_has_more_than_256_levels():
    ramp = np.broadcast_to(np.linspace(0, 65535, 1024).astype("u2")[None, :, None], (64, 1024, 3)).copy()
    with av.open(stream := io.BytesIO(), "w", format="avif") as container:
        track = container.add_stream("libsvtav1", options={"crf": "1", "preset": "10"})
        track.width, track.height, track.pix_fmt = 1024, 64, "yuv420p10le"
        container.mux(track.encode(av.VideoFrame.from_ndarray(ramp, "rgb48le")) + track.encode(None))
    pixels = decoded(stream.getvalue(), "native")
    np.testing.assert_allclose(pixels.astype(int), ramp, atol=700)
    assert len(np.unique(pixels[..., 1])) > 500
    np.testing.assert_allclose(decoded(stream.getvalue(), "rgb8").astype(int), ramp >> 8, atol=3)


@pytest.mark.parametrize("chunk", [b"iCCP", b"zTXt", b"iTXt"])
@pytest.mark.parametrize("after_the_pixels", [False, True])
def test_large_png_metadata_costs_no_pixels(chunk, after_the_pixels):
    large, info, image = "x" * (2 << 20), PngImagePlugin.PngInfo(), noise_image(0)
    if chunk != b"iCCP":
        (info.add_text if chunk == b"zTXt" else info.add_itxt)("history", large, zip=True)
    data = encoded(image, "PNG", pnginfo=info, icc_profile=large.encode() if chunk == b"iCCP" else None)
    if after_the_pixels:
        start, end = data.index(chunk) - 4, data.index(b"IDAT") - 4
        data = data[:start] + data[end:-12] + data[start:end] + data[-12:]
    for form in ("rgb8", "native"):
        same(decoded(data, form), np.array(image))
    same(cropped(data), cropped(encoded(image, "PNG")))
    assert decoded(data, "pil").info.get("icc_profile") == (large.encode() if chunk == b"iCCP" else None)
    assert PngImagePlugin.MAX_TEXT_CHUNK == 1 << 20
    with pytest.raises(sp.SampleError, match="(?i)truncated"):
        decoded(data[: data.index(b"IDAT") + 500], "rgb8")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("jpg", DEEP),
        ("png", values((5, 6, 7), "u1")),
        ("png", values((6, 7, 5), "u1")),
        ("bmp", np.stack(FRAMES)),
        ("gif", np.stack(FRAMES[:1] * 2)),
    ],
)
def test_an_array_that_a_format_cannot_hold_is_refused(field, value):
    with pytest.raises(sp.SampleError, match="Name the field tif or npy"):
        written(field, value)


@pytest.mark.parametrize("field", [*ANIMATED, "tif"])
@pytest.mark.parametrize("format", [*ANIMATED.values(), "TIFF"])
def test_an_open_animation_is_written_with_every_frame(tmp_path, field, format):
    (tmp_path / "file").write_bytes(animation(format, FRAMES))
    with Image.open(tmp_path / "file") as image:
        image.load()
        data = written(field, image)
        assert (image.tell(), written(field, image)) == (0, data)
    np.testing.assert_allclose(decoded(data, "native").astype(int), np.stack(FRAMES), atol=6)


@pytest.mark.parametrize("field", ["gif", "png", "webp"])
@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_an_animation_keeps_its_timing_and_its_transparency(field, format):
    dots = np.zeros((3, 4, 4, 4), "u1")
    for number in range(3):
        dots[number, number, number] = 255
    data = animation(
        format, map(Image.fromarray, dots), duration=[30, 500, 70], loop=4, disposal=1 + (format == "GIF")
    )
    data = written(field, Image.open(io.BytesIO(data)))
    same(decoded(data, "native")[..., 3], dots[..., 3])
    frames = [frame.copy() for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]
    assert ([frame.info["duration"] for frame in frames], frames[0].info["loop"]) == ([30, 500, 70], 4)


def test_frames_are_never_dropped_by_guessing():
    image = Image.open(io.BytesIO(animation("GIF", FRAMES)))
    deep = Image.open(io.BytesIO(tiff(values((2, 6, 7), "u2"))))
    for field, value in [("bmp", image), ("npy", image), ("pkl", image), ("png", deep)]:
        with pytest.raises(sp.SampleError, match="frames.*Name the field tif"):
            written(field, value)
    same(decoded(written("tif", deep), "native"), values((2, 6, 7), "u2"))
    image.seek(1)
    with pytest.raises(sp.SampleError, match=r"Pass image.copy\(\)"):
        written("png", image)
    same(decoded(written("png", image.copy()), "rgb8"), np.array(FRAMES[1]))


FIELDS = ["png", "jpg", "gif", "webp", "avif", "bmp", "ico", "jp2", "ppm", "pcx", "tga", "tif"]
WITH_ALPHA = {"png", "webp", "avif", "ico", "jp2", "tga", "tif"}


def accepted(image, form):
    """What is read back from each format that takes the image."""
    found = {}
    for field in FIELDS:
        with suppress(sp.SampleError):
            found[field] = written(field, image)
    return {field: decoded(data, form) for field, data in found.items()}


@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "one colour"])
def test_every_format_keeps_transparency_or_refuses_it(kind):
    data = encoded(Image.fromarray(INK[..., :3]), "PNG", transparency=(0, 0, 0))
    data = data if kind == "one colour" else TRANSPARENT[kind]()
    found = accepted(Image.open(io.BytesIO(data)), "rgba8")
    assert found.keys() == WITH_ALPHA | ({"gif"} if kind == "one colour" else set())
    for pixels in found.values():
        np.testing.assert_allclose(pixels[..., 3].astype(int), decoded(data, "rgba8")[..., 3], atol=4)


def test_an_alpha_band_that_hides_nothing_is_no_loss():
    assert list(accepted(FRAMES[0].convert("RGBA"), "rgb8")) == FIELDS


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4"])
def test_every_format_keeps_deep_grey_or_refuses_it(dtype):
    found = accepted(Image.fromarray(DIM.astype(dtype)), "native")
    assert {field: pixels.tolist() for field, pixels in found.items()} == dict.fromkeys(
        ["png", "jp2", "ppm", "tif"], DIM.tolist()
    )


def test_grey_floats_are_rounded_only_by_the_formats_for_photographs():
    depths = np.linspace(0, 1, 1000, dtype="f4").reshape(20, 50)
    assert accepted(depths, "native").keys() == {"jpg", "webp", "avif", "tif"}
    data = encoded(noise_image(0).convert("L"), "PNG")
    same(decoded(written("png", decoded(data, "l")), "l8"), decoded(data, "l8"))


def test_sound_of_whole_numbers_is_not_written_as_floats():
    with pytest.raises(sp.SampleError, match="floats from -1 to 1, not torch.int16"):
        written("wav", sp.Audio(torch.tensor([[900, -900]], dtype=torch.int16), 8000))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("stored", [np.array([[True, False, False]]), np.array([[255, 0, 0]], "u1")])
def test_white_as_zero_shows_in_a_picture_and_leaves_an_array_as_stored(stored, compression):
    for photometric, shown in ("miniswhite", [0, 255, 255]), ("minisblack", [255, 0, 0]):
        data = tiff(stored, photometric, compression=compression)
        same(decoded(data, "native"), stored)
        same(decoded(data, "torchnative"), torch.from_numpy(stored))
        assert_grey_in_every_form(data, shown)
    same(decoded(tiff(stack := np.stack([stored, ~stored]), "miniswhite"), "native"), stack)


def test_inspect_shows_the_whole_shape_of_what_is_not_one_picture(tmp_path):
    members = [("a.gif", animation("GIF", FRAMES)), ("a.png", encoded(FRAMES[0], "PNG"))]
    members += [("a.tif", tiff(values((2, 6, 7, 5), "f4"), planarconfig="contig"))]
    report = json.loads(
        command("inspect", write_tar(tmp_path / "a.tar", members), "--sizes", "--json").stdout
    )
    assert [report["first"][0][field] for field in ("gif", "png", "tif")] == [
        "uint8 array (3, 16, 16, 3)",
        "RGB image, 16x16",
        "float32 array (2, 6, 7, 5)",
    ]
    assert report["image_sizes"]["commonest"] == {"16x16": 2, "7x6": 1}


def test_a_thumbnail_has_a_white_ground():
    clear = Image.new("RGBA", (8, 8))
    for value in (clear, np.array(clear), encoded(clear, "PNG")):
        [jpeg] = re.findall(r"base64,([\w+/=]+)", sp.from_iterable([{"png": value}]).peek()._repr_html_())
        assert decoded(base64.b64decode(jpeg), "l8").min() == 255
