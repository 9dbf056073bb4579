"""A Triton kernel that crops, resizes and flips a batch of images of different sizes in one launch.

It filters as the CPU's resizer does. An output pixel is a weighted mean of the source pixels around it, and
the weights form a triangle that widens with the scale, which prevents aliasing. Calling torch's
`interpolate` instead would take several launches for each image, and it cannot start a box within a pixel.
"""

# Triton evaluates the kernel's annotations, so this module must not postpone them.

import numpy as np
import torch
import triton
import triton.language as tl

from shardpipes._codecs.crops import Crop

_PIXELS_PER_PROGRAM = 256
_COLUMNS = tl.constexpr(12)
"""The table has so many columns, which `_table` names."""


def resize_crops(images: list[torch.Tensor], crops: list[Crop], out: torch.Tensor) -> None:
    """Write a crop of each uint8 image, 3×H×W, into a row of `out`, which must be contiguous."""
    count, _, height, width = out.shape
    table = torch.from_numpy(_table(images, crops, height, width)).to(out.device)
    # CUDA allows only 65,535 programs along a grid's other dimensions, so all of them go in the first.
    grid = (count * triton.cdiv(height * width, _PIXELS_PER_PROGRAM),)
    _resize[grid](table, out, height, width, _PIXELS_PER_PROGRAM)


def _table(images: list[torch.Tensor], crops: list[Crop], out_height: int, out_width: int) -> np.ndarray:
    """Describe each image in one row. A float64 holds an address exactly, since that has at most 53 bits."""
    layouts = np.array([(image.data_ptr(), *image.stride(), *image.shape[1:]) for image in images], float)
    address, plane_stride, row_stride, column_stride, image_height, image_width = layouts.T
    left, top, width, height, flip, blend_edges = np.array(crops, float).T
    return np.column_stack(
        [
            *(address, plane_stride, row_stride, column_stride),
            # Where the output starts in the source, and its step for each pixel. A flip steps leftwards.
            *(np.where(flip, left + width, left), np.where(flip, -width, width) / out_width),
            *(top, height / out_height),
            # The columns and the rows that may contribute, each as the first one and the one after the last.
            *(np.where(blend_edges, 0, left), np.where(blend_edges, image_width, left + width)),
            *(np.where(blend_edges, 0, top), np.where(blend_edges, image_height, top + height)),
        ]
    )


@triton.jit(do_not_specialize=["height", "width"])  # type: ignore[untyped-decorator]
def _resize(table: tl.tensor, out: tl.tensor, height: int, width: int, block: tl.constexpr) -> None:
    programs_per_image = (height * width + block - 1) // block
    image = (tl.program_id(0) // programs_per_image).to(tl.int64)
    row = table + image * _COLUMNS
    source = tl.load(row).to(tl.int64).to(tl.pointer_type(tl.uint8))
    plane_stride = tl.load(row + 1).to(tl.int32)
    row_stride = tl.load(row + 2).to(tl.int32)
    column_stride = tl.load(row + 3).to(tl.int32)
    step_x, step_y = tl.load(row + 5).to(tl.float32), tl.load(row + 7).to(tl.float32)
    end_x, end_y = tl.load(row + 9).to(tl.int32), tl.load(row + 11).to(tl.int32)

    pixel = tl.program_id(0) % programs_per_image * block + tl.arange(0, block)
    is_inside = pixel < height * width
    centre_x = tl.load(row + 4).to(tl.float32) + (pixel % width + 0.5) * step_x
    centre_y = tl.load(row + 6).to(tl.float32) + (pixel // width + 0.5) * step_y
    radius_x, radius_y = tl.maximum(tl.abs(step_x), 1.0), tl.maximum(step_y, 1.0)
    first_x = tl.maximum((centre_x - radius_x + 0.5).to(tl.int32), tl.load(row + 8).to(tl.int32))
    first_y = tl.maximum((centre_y - radius_y + 0.5).to(tl.int32), tl.load(row + 10).to(tl.int32))

    red = tl.zeros([block], tl.float32)
    green = tl.zeros([block], tl.float32)
    blue = tl.zeros([block], tl.float32)
    weights = tl.zeros([block], tl.float32)
    for down in range(tl.ceil(2 * radius_y).to(tl.int32)):
        y = first_y + down
        weight_y = tl.maximum(radius_y - tl.abs(y + 0.5 - centre_y), 0.0)
        for across in range(tl.ceil(2 * radius_x).to(tl.int32)):
            x = first_x + across
            counts = is_inside & (y < end_y) & (x < end_x)
            weight = tl.where(counts, weight_y * tl.maximum(radius_x - tl.abs(x + 0.5 - centre_x), 0.0), 0.0)
            at = source + y * row_stride + x * column_stride
            red += weight * tl.load(at, counts, 0)
            green += weight * tl.load(at + plane_stride, counts, 0)
            blue += weight * tl.load(at + 2 * plane_stride, counts, 0)
            weights += weight

    weights = tl.where(is_inside, weights, 1.0)
    target = out + image * 3 * height * width + pixel
    tl.store(target, (red / weights + 0.5).to(tl.uint8), is_inside)
    tl.store(target + height * width, (green / weights + 0.5).to(tl.uint8), is_inside)
    tl.store(target + 2 * height * width, (blue / weights + 0.5).to(tl.uint8), is_inside)
