"""Pages, bands and bit depth are kept, or their loss is announced. So too when they are written back."""

import io
from importlib.util import find_spec

import av
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, PngImagePlugin

import shardpipes as sp
from support import encoded, noise_image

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


def test_pages_of_different_sizes_warn():
    pixels = values((16, 16, 3), "u1")
    with pytest.warns(UserWarning, match="pages .* differ in size"):
        same(decoded(tiff_of_sizes(pixels, (16, 0), (9, 0)), "native"), pixels)


@pytest.mark.parametrize("kept", [0.2, 0.5, 0.7])
def test_a_cut_stack_gives_no_fewer_pages(kept):
    data = tiff(values((5, 16, 16), "u1"))
    with pytest.raises(sp.SampleError, match="cut short|corrupted"):
        decoded(data[: int(len(data) * kept)], "native")


def test_eight_bit_forms_say_what_a_tiff_loses():
    four, deep = values((6, 7, 4), "u1"), values((3, 6, 7), "u2")
    shares = np.array([[[0, 0.2, 1]]], "f4")
    for data, warning, expected in [
        (tiff(four, "rgb", extrasamples=[0]), "more bands", four[..., :3]),
        (tiff(deep, "rgb", planarconfig="separate"), "reduced to 8", deep.transpose(1, 2, 0) >> 8),
        (tiff(shares, "rgb"), "reduced to 8", np.array([[[0, 51, 255]]])),
        (tiff(np.array([[-3, 9]], "i1")), "negative values", np.array([[[0] * 3, [9] * 3]])),
        (tiff(np.array([[0.5, 9]], "f4")), "fractions", np.array([[[0] * 3, [9] * 3]])),
    ]:
        with pytest.warns(UserWarning, match=f'{warning}.*"native"'):
            same(decoded(data, "rgb8"), expected.astype("u1"))
    with pytest.raises(sp.SampleError, match='5 × uint8 .*"native"'):
        decoded(tiff(values((6, 7, 5), "u1"), planarconfig="contig"), "rgb8")


FRAMES = [Image.new("RGB", (16, 16), (60 * number, 90, 200)) for number in range(3)]
ANIMATED = {"gif": "GIF", "png": "PNG", "webp": "WEBP", "avif": "AVIF", "jpg": "MPO", "tif": "TIFF"}


@pytest.mark.parametrize(("field", "format"), ANIMATED.items())
def test_native_gives_every_frame_and_other_forms_warn(field, format):
    data = animation(format, FRAMES)
    stack = decoded(data, "native")
    np.testing.assert_allclose(stack.astype(int), np.stack(FRAMES), atol=6)
    np.testing.assert_allclose(decoded(written(field, stack), "native").astype(int), stack, atol=6)
    for form in ("pil", "pilnative", "rgb8"):
        with pytest.warns(UserWarning, match="first page or frame"):
            first = decoded(data, form)
        same(first if form == "rgb8" else np.array(first.convert("RGB")), stack[0])
    with pytest.warns(UserWarning, match="first page or frame"):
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
def test_sixteen_bit_colour_is_kept_or_its_loss_is_announced(field):
    data = DEEP_FILES[field]()
    same(decoded(data, "native"), DEEP)
    same(decoded(written(field, DEEP), "native"), DEEP)
    with pytest.warns(UserWarning, match="reduced to 8"):
        np.testing.assert_allclose(decoded(data, "rgb8").astype(int), DEEP >> 8, atol=1)
    with pytest.warns(UserWarning, match="reduced to 8"):
        cropped(data)
    with pytest.raises(sp.SampleError, match='"native" keeps'):
        decoded(data, "pilnative")


def test_sixteen_bit_grey_with_alpha():
    pixels = values((6, 7, 2), "u2")
    data = written("png", pixels)
    with pytest.warns(UserWarning, match="reduced to 8"):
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
    with pytest.warns(UserWarning, match="reduced to 8"):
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


def test_writing_warns_where_pillow_would_drop_something():
    for field, value, warning in [
        ("webp", values((6, 7), "u2"), "full depth"),
        ("ppm", values((6, 7, 4), "u1"), "alpha"),
        ("gif", Image.open(io.BytesIO(animation("GIF", FRAMES))), "further pages"),
    ]:
        with pytest.warns(UserWarning, match=warning):
            written(field, value)


def test_values_that_a_tiff_stores_with_white_as_zero_are_not_inverted_without_a_word():
    mask = np.eye(8, dtype=bool)
    same(decoded(tiff(mask), "native"), mask)
    with pytest.warns(UserWarning, match="inverted.*minisblack"):
        same(decoded(tiff(mask, "miniswhite"), "native"), ~mask)
