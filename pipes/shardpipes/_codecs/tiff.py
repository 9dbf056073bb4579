"""TIFF files. Pillow reads the pages that fit one of its modes, and tifffile reads the others."""

from __future__ import annotations

import io
import math
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs import deep_colour, losses
from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large
from shardpipes._codecs.orientation import TAG, oriented

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MIN_IS_WHITE, _RGB, _CMYK = 0, 2, 5
_SEPARATE_PLANES = 2
_IN_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
"""The raw mode to use in place of each one that Pillow gets wrong for compressed files.

Decompressed values reach Pillow in the machine's byte order, but in these modes it takes them as big-endian.
"""
_FIT_PILLOWS_GREY = ("bool", "uint8", "int8", "uint16", "int16", "int32", "float16", "float32")
_BAND_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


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
        first = self.pages[0]
        pages = self.pages
        if any((page.shape, page.dtype) != (first.shape, first.dtype) for page in pages):
            warnings.warn(
                "The pages of a TIFF file differ in size or type, so only the first is decoded. To keep "
                'them all, decode it in a pipe of your own, with decode(fields={"tif": function}).',
                losses.LossWarning,
                stacklevel=1,
            )
            pages = [first]
        self._check_size(len(pages) * first.size)
        if (series := self._described_series()) is not None and len(pages) < series.size // first.size:
            self._check_size(series.size)  # ImageJ lists only the first page of a large stack
            return self._arranged(series.asarray(maxworkers=1).reshape(-1, *first.shape), first)
        if self._file.is_imagej and self._file.imagej_metadata.get("images", 1) > len(self.pages):
            warnings.warn(
                "A TIFF file from ImageJ holds fewer pages than it states, so it may be cut short.",
                stacklevel=1,
            )
        if len(pages) == 1:
            return self._page_pixels(first)
        stack = np.stack([self._page_pixels(page) for page in pages])
        if series is not None and series.size == stack.size and series.shape[-first.ndim :] == first.shape:
            return stack.reshape(*series.shape[: -first.ndim], *stack.shape[1:])
        return stack

    def first_page(self, keep_mode: bool) -> Image.Image:
        """Decode as much of the first page as Pillow can hold, and warn of anything that is lost."""
        page = self.pages[0]
        series = self._described_series() if len(self.pages) == 1 else None
        if len(self.pages) > 1 or page.imagedepth > 1 or (series is not None and series.size > page.size):
            losses.warn_of_lost_pages()
        image: Image.Image | None = self._open_with_pillow(page)
        if image is not None and _pillow_keeps_all(image, page):
            return image
        if keep_mode and (page.samplesperpixel > 1 or str(page.dtype) not in _FIT_PILLOWS_GREY):
            raise ValueError(f'Pillow has no mode for {_describe(page)}. The form "native" keeps them whole.')
        if image is not None and page.samplesperpixel > 1 and not _pillow_misreads(image, page):
            if len(image.getbands()) < page.samplesperpixel:
                _warn_of_lost_bands()
            if page.bitspersample > 8:
                losses.warn_of_lost_depth()
            return image
        self._check_size(page.size)
        pixels = self._page_pixels(page)
        return _as_image(pixels[0] if page.imagedepth > 1 else pixels, page)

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
            if page.photometric == _MIN_IS_WHITE:
                warnings.warn(
                    "A TIFF file is marked as min-is-white, so its values are inverted, as a viewer would "
                    'show them. If it holds a mask or labels, write it with photometric="minisblack".',
                    stacklevel=1,
                )
            return np.asarray(image)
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


def _as_image(pixels: NDArray[Any], page: Any) -> Image.Image:
    """Convert a page that Pillow cannot read itself to the nearest of Pillow's modes."""
    if pixels.ndim == 2 and (pixels.dtype.kind == "b" or pixels.dtype == np.uint8):
        return Image.fromarray(pixels)
    if pixels.ndim == 2 and pixels.dtype.kind in "iuf":
        fits = pixels.dtype.kind != "f" and pixels.max() < 2**31
        return Image.fromarray(pixels.astype(np.int32 if fits else np.float32))
    colours = {_RGB: 3, _CMYK: 4}.get(page.photometric)
    are_fractions = pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1
    has_alpha = page.extrasamples[:1] in ((1,), (2,)) and page.photometric != _CMYK
    if (colours is None and not has_alpha) or not (are_fractions or pixels.dtype.name in ("uint8", "uint16")):
        raise ValueError(f'{_describe(page)} do not fit an 8-bit image. The form "native" keeps them whole.')
    bands = (colours or 1) + has_alpha
    if bands < page.samplesperpixel:
        _warn_of_lost_bands()
    if pixels.dtype != np.uint8:
        losses.warn_of_lost_depth()
        pixels = np.rint(pixels * 255) if are_fractions else pixels >> 8
    mode = "CMYK" if page.photometric == _CMYK else _BAND_MODES[bands]
    return Image.frombytes(mode, pixels.shape[1::-1], pixels[..., :bands].astype(np.uint8).tobytes())


def _warn_of_lost_bands() -> None:
    losses.warn_of_image_loss("A TIFF file has more bands than its colours, and they are left out", "them")


def _describe(page: Any) -> str:
    return f"pixels of {page.samplesperpixel} × {page.dtype}"
