"""TIFF files. Pillow reads the pages that fit one of its modes, and tifffile reads the others."""

from __future__ import annotations

import io
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs import deep_colour, pictures
from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large
from shardpipes._codecs.orientation import TAG, oriented

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _CMYK = 0, 1, 2, 5
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2
_SEPARATE_PLANES = 2
_IN_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
"""The raw mode to use in place of each one that Pillow gets wrong for compressed files.

Decompressed values reach Pillow in the machine's byte order, but in these modes it takes them as big-endian.
"""
_FIT_PILLOWS_GREY = ("bool", "uint8", "int8", "uint16", "int16", "int32", "float16", "float32")
_PICTURE_MODES: dict[tuple[int, tuple[int, ...]], str] = {
    (_MIN_IS_WHITE, ()): "L",
    (_MIN_IS_WHITE, (_ALPHA,)): "LA",
    (_MIN_IS_BLACK, ()): "L",
    (_MIN_IS_BLACK, (_ALPHA,)): "LA",
    (_MIN_IS_BLACK, (_PREMULTIPLIED_ALPHA,)): "La",
    (_RGB, ()): "RGB",
    (_RGB, (_ALPHA,)): "RGBA",
    (_RGB, (_PREMULTIPLIED_ALPHA,)): "RGBa",
    (_CMYK, ()): "CMYK",
}
"""Pillow's mode for a page, by its kind of colours and the meanings of its further bands."""


class Tiff:
    """An open TIFF file. Its `pages` leave out thumbnails, masks and the lower levels of a pyramid."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        self._data = data
        self._readers: dict[int, Any] = {}
        # An OME-TIFF may name other files, which tifffile would open.
        self._file: Any = tifffile.TiffFile(io.BytesIO(data), _multifile=False, is_lsm=False, is_ndpi=False)
        listed = [page.aspage() for page in self._file.pages]
        self._check_whole(listed)
        self.pages = [page for page in listed if not (page.is_reduced or page.is_mask)] or listed[:1]

    @property
    def has_bands(self) -> bool:
        """Whether the last axis of `pixels()` is the bands of a pixel."""
        return bool(self.pages[0].samplesperpixel > 1)

    def pixels(self) -> NDArray[Any]:
        """Decode every page into one array, with the pages first and the bands last."""
        first, pages = self.pages[0], self.pages
        if any((page.shape, page.dtype) != (first.shape, first.dtype) for page in pages):
            raise ValueError(
                f"its {len(pages)} pages differ in size or type, so they make no array. Decode it with a "
                'function of your own, as in decode(fields={"tif": function}).'
            )
        self._check_size(len(pages) * first.size)
        if (series := self._described_series()) is not None and len(pages) < series.size // first.size:
            self._check_size(series.size)  # ImageJ lists only the first page of a large stack
            return self._arranged(series.asarray(maxworkers=1).reshape(-1, *first.shape), first)
        if (stated := self._pages_stated_by_imagej()) > len(pages):
            raise ValueError(f"it is cut short: it has {len(pages):,} of the {stated:,} pages that it states")
        if len(pages) == 1:
            return self._page_pixels(first)
        stack = np.stack([self._page_pixels(page) for page in pages])
        if series is not None and series.size == stack.size and series.shape[-first.ndim :] == first.shape:
            return stack.reshape(*series.shape[: -first.ndim], *stack.shape[1:])
        return stack

    def only_page(self, keep_mode: bool) -> Image.Image:
        """Decode a file that is one picture, with its own depth or else with 8 bits. A stack is refused."""
        page = self.pages[0]
        series = self._described_series() if len(self.pages) == 1 else None
        described = 1 if series is None else series.size // page.size
        if (count := max(len(self.pages) * page.imagedepth, described, self._pages_stated_by_imagej())) > 1:
            raise ValueError(
                f"this TIFF file is a stack of {count:,} pages, and not one picture. The form "
                '"native" gives them all, as in decode("native").'
            )
        image: Image.Image | None = self._open_with_pillow(page)
        if keep_mode:
            if image is not None and _pillow_keeps_all(image, page):
                return image
            if page.samplesperpixel > 1 or str(page.dtype) not in _FIT_PILLOWS_GREY:
                raise ValueError(
                    f'Pillow has no mode for {_describe(page)}. The form "native" keeps them whole.'
                )
        elif image is not None and _pillow_shows(image, page):
            return image
        self._check_size(page.size)
        pixels = self._page_pixels(page)
        if not keep_mode:
            return _as_picture(pixels, page)
        return Image.fromarray(pixels.astype({"i": "i4", "f": "f4"}.get(pixels.dtype.kind, pixels.dtype)))

    def _pages_stated_by_imagej(self) -> int:
        return int(self._file.imagej_metadata.get("images", 1)) if self._file.is_imagej else 1

    def _check_whole(self, pages: list[Any]) -> None:
        """Raise if a page lies beyond the end of the file, which tifffile would only log."""
        at, layout = self._file.pages.next_page_offset, self._file.tiff
        next_page = self._data[at : at + layout.offsetsize] if at is not None else b""
        next_offset = int.from_bytes(next_page, "little" if layout.byteorder == "<" else "big")
        if not pages or next_offset > pages[-1].offset:
            raise ValueError(f"it is cut short or damaged: page {len(pages) + 1} cannot be read")

    def _check_size(self, values: int) -> None:
        if values * math.ceil(np.max(self.pages[0].bitspersample) / 8) > LARGEST_UNPACKED:
            raise too_large()

    def _described_series(self) -> Any:
        """Return the stack that tifffile, ImageJ or OME metadata describes, or `None`.

        Its shape may be, for example, time × depth × height × width.
        """
        file = self._file
        if not (file.is_shaped or file.is_imagej or (file.is_ome and len(self.pages) > 1)):
            return None
        if len(file.series) != 1 or (file.is_ome and file.series[0].size != sum(p.size for p in self.pages)):
            return None
        return file.series[0]

    def _open_with_pillow(self, page: Any, reader: int = 0) -> Any:
        """Return a Pillow image positioned at this page, or `None` if Pillow has no mode for it.

        Each value of `reader` has an image of its own, so that a page can be loaded twice.
        """
        if page.imagedepth > 1:
            return None
        try:
            if reader not in self._readers:
                self._readers[reader] = Image.open(io.BytesIO(self._data), formats=("TIFF",))
            self._readers[reader].seek(page.index)
        except (OSError, SyntaxError, ValueError):
            self._readers.pop(reader, None)
            return None
        return self._readers[reader]

    def _page_pixels(self, page: Any) -> NDArray[Any]:
        # Pillow converts what has 8 bits or fewer, such as YCbCr, and is needed for JPEG and LZW.
        image = self._open_with_pillow(page) if np.max(page.bitspersample) <= 8 else None
        if image is not None and _pillow_keeps_all(image, page):
            # Pillow inverts a page in which zero is white, to show it. An array has the stored values.
            return ~np.asarray(image) if page.photometric == _MIN_IS_WHITE else np.asarray(image)
        try:
            return self._arranged(page.asarray(maxworkers=1), page)
        except (ValueError, NotImplementedError, ImportError) as error:
            if not isinstance(error, ImportError) and "imagecodecs" not in str(error):
                raise
        return self._without_imagecodecs(page)

    def _arranged(self, pixels: NDArray[Any], page: Any) -> NDArray[Any]:
        """Move the bands last and apply the page's orientation tag, as Pillow always does."""
        if page.axes[0] == "S":
            pixels = np.moveaxis(pixels, -page.ndim, -1)
        return oriented(pixels, page.tags.valueof(TAG), has_bands=page.samplesperpixel > 1)

    def _without_imagecodecs(self, page: Any) -> NDArray[Any]:
        """Decode a page with Pillow where tifffile would need the package imagecodecs.

        tifffile alone cannot unpack LZW, JPEG or predicted floats. Pillow can, for the usual layouts.
        """
        image = self._open_with_pillow(page)
        if image is not None and page.samplesperpixel == 1:
            raw_mode = _IN_NATIVE_ORDER.get(_raw_mode(image), _raw_mode(image))
            return deep_colour.unpacked_as(image, raw_mode).astype(page.dtype)
        if (
            image is not None
            and page.planarconfig != _SEPARATE_PLANES
            and _raw_mode(image) == f"{image.mode};16N"
            and len(image.getbands()) == page.samplesperpixel
        ):
            return deep_colour.from_both_bytes(image, self._open_with_pillow(page, reader=1), sys.byteorder)
        raise ValueError(
            f"a TIFF file with {_describe(page)} and {page.compression.name} compression needs the package "
            "imagecodecs. Install shardpipes with its `tiff` extra."
        )


def _raw_mode(image: Any) -> str:
    return str(image.tile[0].args[0])


def _pillow_misreads(image: Any, page: Any) -> bool:
    """Whether Pillow opens this page but would give wrong values for it."""
    if page.samplesperpixel == 1:
        has_wrong_order = image.use_load_libtiff and _raw_mode(image) in _IN_NATIVE_ORDER
        return bool(has_wrong_order or str(page.dtype) in ("int8", "uint32"))
    if page.planarconfig != _SEPARATE_PLANES:
        return False
    is_plain = page.bitspersample == 8 and len(image.getbands()) == page.samplesperpixel
    return len(image.getbands()) < 3 or not (is_plain or image.use_load_libtiff)


def _pillow_keeps_all(image: Any, page: Any) -> bool:
    """Whether Pillow reads this page correctly, with all of its bands and bits."""
    if _pillow_misreads(image, page):
        return False
    if page.samplesperpixel == 1:
        return bool(page.bitspersample <= 32)
    return bool(page.bitspersample <= 8 and len(image.getbands()) == page.samplesperpixel)


def _pillow_shows(image: Any, page: Any) -> bool:
    """Whether Pillow makes the right 8-bit picture of this page, with all of its bands."""
    has_all_bands = len(image.getbands()) == page.samplesperpixel
    return has_all_bands and not pictures.is_deep_grey(image) and not _pillow_misreads(image, page)


def _as_picture(pixels: NDArray[Any], page: Any) -> Image.Image:
    """Make an 8-bit image of the stored values of a page."""
    mode = _PICTURE_MODES.get((page.photometric, page.extrasamples))
    if mode is None or len(mode) != page.samplesperpixel:
        raise ValueError(
            f"{_describe(page)} are not just grey or colours with alpha, so they make no picture. The form "
            '"native" keeps them whole, as in decode("native").'
        )
    bits = page.bitspersample if isinstance(page.bitspersample, int) else None
    pixels = np.atleast_3d(pictures.eight_bits(pixels, bits)).copy()
    if page.photometric == _MIN_IS_WHITE:
        pixels[..., 0] = ~pixels[..., 0]
    # Pillow's `convert` divides by a premultiplied alpha.
    return Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()).convert(mode.upper())


def _describe(page: Any) -> str:
    return f"pixels of {page.samplesperpixel} × {page.dtype}"
