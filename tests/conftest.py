import secrets
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
import s3fs
import skimage.data
import torch
from PIL import Image

import support
from children import Script
from servers import WebServer, s3_server
from support import bulky_members, command, encoded, noise_image, numbered_shards, write_tar


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_works():
    """A shell starts background jobs with SIGINT ignored, and every child of the tests would inherit that."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(autouse=True, scope="module")
def _no_file_inherits_an_accelerator():
    yield
    support.forget_accelerates_settings()


@pytest.fixture(autouse=True)
def _scripts_end_with_their_test(monkeypatch, request):
    """Only `support` gets the other `Popen`, so the library's own handling of its children stays in view."""

    def start(*arguments, **options):
        script = Script(*arguments, **options)
        request.addfinalizer(script.kill_with_descendants)
        return script

    monkeypatch.setattr(support, "subprocess", SimpleNamespace(**{**vars(subprocess), "Popen": start}))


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


@pytest.fixture(scope="session")
def bulky(tmp_path_factory):
    """400 samples of 30 KB. Two of the three shards are large enough to be read while they arrive."""
    folder = tmp_path_factory.mktemp("bulky")
    for shard, numbers in enumerate([range(200), range(200, 220), range(220, 400)]):
        write_tar(folder / f"s-{shard}.tar", bulky_members(numbers))
    return folder


@pytest.fixture(scope="session")
def bulky_indexed(bulky, tmp_path_factory):
    folder = shutil.copytree(bulky, tmp_path_factory.mktemp("indexed") / "data")
    assert command("index", folder).returncode == 0
    return folder


@pytest.fixture
def spool(tmp_path_factory, monkeypatch):
    """A spool of this test's own, with a budget that makes segments of 256 KiB."""
    folder = tmp_path_factory.mktemp("spool")
    monkeypatch.setenv("SHARDPIPES_SPOOL_DIR", str(folder))
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "32MiB")
    return folder


@pytest.fixture
def web(tmp_path, spool):
    """Serves `web.folder`, at first the test's own."""
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, spool, monkeypatch):
    """A new bucket, which the library reaches through a proxy. `s3.fs` goes round the proxy."""
    with WebServer(upstream=s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.fs = s3fs.S3FileSystem(endpoint_url=s3_endpoint, use_listings_cache=False)
        proxy.bucket = f"s3://bucket-{secrets.token_hex(6)}"
        proxy.fs.mkdir(proxy.bucket)

        def upload(folder):
            files = [path for path in folder.rglob("*") if path.is_file()]
            proxy.fs.pipe(
                {f"{proxy.bucket}/data/{path.relative_to(folder)}": path.read_bytes() for path in files}
            )
            return f"{proxy.bucket}/data"

        proxy.upload = upload
        yield proxy
