"""Decoding the `EncodedImages` of a batch on their device. The CPU takes the same route as a GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch

from shardpipes._codecs.crops import Crop, resize_planes
from shardpipes._errors import GraphError, import_extra, summary
from shardpipes._loader.devices.containers import map_all_tensors
from shardpipes._model.encoded_images import EncodedImages, Entry

_GROUP_PIXELS = 64_000_000
"""So many pixels are decoded at a time, which takes 192 MB however large the images of a batch are."""
_DECODER_ERRORS = RuntimeError, OSError
"""The second is raised by a build of torchcodec that is for another version of CUDA."""


@dataclass
class DeviceDecoder:
    """A function that replaces the `EncodedImages` in a batch with their pixels, and counts its work."""

    images: int = 0
    left_to_cpu: int = 0
    """How many of the images the device could not decode."""

    def __call__(self, batch: Any, note_result: Callable[[torch.Tensor], None] = lambda tensor: None) -> Any:
        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, EncodedImages):
                note_result(tensor := self._decode(tensor))
            return tensor

        return map_all_tensors(batch, replace)

    def _decode(self, encoded: EncodedImages) -> torch.Tensor:
        size, device, normalization = encoded.spec
        entries = encoded.entries
        contents = torch.from_numpy(np.require(encoded.contents, requirements="W"))
        files = contents.split_with_sizes([entry.byte_count for entry in entries])
        result = torch.empty((len(entries), 3, *size), dtype=torch.uint8, device=device)
        whole = Crop(0, 0, size[1], size[0])
        for group in _groups(entries):
            pairs = list(zip(entries[group], files[group], strict=True))
            decoded = iter(self._decode_jpegs([file for entry, file in pairs if entry.crop], result.device))
            images = [
                next(decoded) if entry.crop else file.view(3, *size).to(device) for entry, file in pairs
            ]
            _resize_crops(images, [entry.crop or whole for entry, _ in pairs], result[group])
        self.images += len(entries)
        self.left_to_cpu += sum(entry.crop is None for entry in entries)
        result = result if normalization is None else normalization.apply(result)
        return result.view(encoded.shape)

    def _decode_jpegs(self, files: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """Decode files into 3×H×W tensors. One that the device's decoder refuses goes through the CPU."""
        if not files:
            return []
        try:
            return decode_jpegs(files, device)
        except torch.OutOfMemoryError:
            raise
        except _DECODER_ERRORS as error:
            if len(files) > 1:  # the error does not say which file it is about
                half = len(files) // 2
                return self._decode_jpegs(files[:half], device) + self._decode_jpegs(files[half:], device)
            refusal = summary(error)
        # The worker has checked that libjpeg-turbo finds nothing in this file that it cannot get past.
        pixels = simplejpeg.decode_jpeg(files[0].numpy(), strict=False)
        _check_decoder(pixels.shape, device)
        warnings.warn(
            f"A JPEG was not decoded on {device}, and goes through the CPU instead: {refusal}", stacklevel=1
        )
        self.left_to_cpu += 1
        return [torch.from_numpy(pixels).to(device).permute(2, 0, 1)]


def _check_decoder(shape: tuple[int, ...], device: torch.device) -> None:
    """Raise unless the device decodes a good file of this shape.

    torchcodec raises the same `RuntimeError` for a bad file, for a lack of memory and for a decoder that
    cannot start.
    """
    good = bytearray(simplejpeg.encode_jpeg(np.zeros(shape, np.uint8)))
    try:
        decode_jpegs([torch.frombuffer(good, dtype=torch.uint8)], device)
    except _DECODER_ERRORS as error:
        raise GraphError(
            f"{device} cannot decode even a good JPEG of {shape[1]}×{shape[0]} pixels ({summary(error)}). If "
            "its memory is full, free some. Otherwise install the build of torchcodec for your version of "
            "CUDA, or decode in the workers, with no device."
        ) from error


def decode_jpegs(files: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Decode with nvJPEG on a GPU, and with libjpeg-turbo on the CPU. The files must have no EXIF data."""
    if device.type == "cuda":
        # The hardware decoder does not wait for the stream, and would write into freed memory that the last
        # resize is still reading.
        torch.cuda.current_stream(device).synchronize()
    return list(import_extra("torchcodec.decoders", "gpu").decode_jpeg(files, mode="RGB", device=device))


def _groups(entries: list[Entry]) -> Iterator[slice]:
    start = pixels = 0
    for index, entry in enumerate(entries):
        if index > start and pixels + entry.pixel_count > _GROUP_PIXELS:
            yield slice(start, index)
            start, pixels = index, 0
        pixels += entry.pixel_count
    yield slice(start, len(entries))


def _resize_crops(images: list[torch.Tensor], crops: list[Crop], out: torch.Tensor) -> None:
    """Cut, resize and flip a crop of each image into a row of `out`."""
    if out.is_cuda:
        with torch.cuda.device(out.device):
            import_extra("shardpipes._loader.devices.resize_kernel", "gpu").resize_crops(images, crops, out)
    else:
        for image, crop, row in zip(images, crops, out.numpy(), strict=True):
            row[...] = resize_planes(image.numpy(), crop, row.shape[1:])
