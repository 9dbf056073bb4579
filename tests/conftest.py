import pytest
import skimage.data
from PIL import Image

from support import encoded, noise_image, numbered_shards, write_tar


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """23 samples in uneven shards, one of them empty."""
    return numbered_shards(tmp_path_factory.mktemp("numbered"), [7, 1, 0, 10, 5])


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """30 small JPEGs in three shards. `cls` counts through them."""
    folder = tmp_path_factory.mktemp("pictures")
    for shard, numbers in enumerate([range(13), range(13, 17), range(17, 30)]):
        pairs = [((f"{n}.jpg", encoded(noise_image(n))), (f"{n}.cls", b"%d" % n)) for n in numbers]
        write_tar(folder / f"{shard}.tar", [member for pair in pairs for member in pair])
    return folder


@pytest.fixture(scope="session")
def photos():
    """Photographs that scikit-image ships."""
    names = ("astronaut", "chelsea", "coffee", "rocket")
    return [Image.fromarray(getattr(skimage.data, name)()) for name in names]
