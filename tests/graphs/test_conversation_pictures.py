"""The images of a conversation are the pictures that `decode` gives."""

import msgpack
import numpy as np
import pytest
from PIL import Image

from shardgraphs import _chat_images
from support import encoded


@pytest.mark.parametrize(
    ("image", "grey"), [(Image.new("RGBA", (4, 4)), 255), (Image.new("I;16", (4, 4), 0x4000), 64)]
)
def test_transparency_is_laid_on_white_and_depth_is_scaled(image, grey):
    [pixels] = _chat_images.decoded(np.array, msgpack.packb([encoded(image, "PNG")]))
    assert pixels.unique().tolist() == [grey]
