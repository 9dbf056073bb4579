"""What the tests share: making shards, and running pipes and scripts."""

import atexit
import contextlib
import functools
import inspect
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import shardpipes as sp
from children import Script
from servers import free_port

ROOT = Path(__file__).parent.parent


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    """Members are `(name, bytes)` or a `TarInfo` without data."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return stream.getvalue()


def forget_accelerates_settings():
    """All accelerators of a process share the device and the settings of the first."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


def write_tar(path, members, **options):
    path.write_bytes(tar_bytes(members, **options))
    return path


def numbered_shards(folder, sizes):
    """Shards with these many samples. `cls` counts through all of them, and `txt` names the shard."""
    folder.mkdir(parents=True, exist_ok=True)
    first = 0
    for shard, size in enumerate(sizes):
        numbers = range(first, first + size)
        fields = [((f"{n:05d}.cls", b"%d" % n), (f"{n:05d}.txt", b"shard %d" % shard)) for n in numbers]
        write_tar(folder / f"{shard:03d}.tar", [member for pair in fields for member in pair])
        first += size
    return folder


def bulky_members(numbers, size=30_000):
    rng = np.random.default_rng(numbers[0])
    pairs = [((f"{n:05d}.cls", b"%d" % n), (f"{n:05d}.bin", rng.bytes(size + n))) for n in numbers]
    return [member for pair in pairs for member in pair]


def fingerprints(pipe):
    """Each sample's key, and a checksum of each field."""
    return pipe.map(
        lambda sample: (sample["__key__"], {k: zlib.crc32(v) for k, v in sample.items() if k[0] != "_"}),
        seed=False,
    )


def until_error(pipe, kind=sp.ShardError):
    items = []
    with pytest.raises(kind) as caught:
        items.extend(iter(pipe))
    return items, caught.value


def encoded(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


IMAGE_KINDS = {
    "4:2:0": lambda image: encoded(image, quality=90),
    "4:2:2": lambda image: encoded(image, quality=90, subsampling="4:2:2"),
    "4:4:4": lambda image: encoded(image, quality=90, subsampling="4:4:4"),
    "progressive": lambda image: encoded(image, progressive=True),
    "restart markers": lambda image: encoded(image, restart_marker_blocks=7),
    "grey": lambda image: encoded(image.convert("L")),
    "RGB stored": lambda image: encoded(image, keep_rgb=True),
    "CMYK": lambda image: encoded(image.convert("CMYK")),
    "bytes after the end": lambda image: encoded(image) + b"\0\0trailer",
    "a bad metadata tag": lambda image: encoded(image, exif=b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"),
    "PNG": lambda image: encoded(image, "PNG", compress_level=1),
    "palette PNG": lambda image: encoded(image.quantize(), "PNG"),
    "WebP": lambda image: encoded(image, "WEBP", method=0),
}
"""Ways of saving an image, by name."""


def noise_image(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def samples(urls, **options):
    return sp.list_shards(urls).load_tar(**options).group_by_key()


def contents(pipe):
    """Each sample without its `__url__`."""
    return [{name: value for name, value in sample.items() if name != "__url__"} for sample in pipe]


def number(sample):
    return int(sample["cls"])


def loader(pipe, workers=0, context=None, **options):
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(workers, context), **options)


def epochs(pipe, count=2, workers=0, context=None, **options):
    with loader(pipe, workers, context, **options) as running:
        return [list(running) for _ in range(count)]


def start_script(code, *arguments, env=None, **options):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **(env or {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, **options)


def run_script(code, *arguments, **options):
    with start_script(code, *arguments, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0
    return output


def ranked(pipe, rank, world_size, workers=0, uneven="allow", **options):
    """The loader of one rank, with no process group."""
    services = (
        sp.DistributedReadingService(rank=rank, world_size=world_size, uneven=uneven),
        sp.MultiProcessingReadingService(workers),
    )
    return sp.DataLoader2(pipe, reading_service=sp.SequentialReadingService(*services), **options)


FORKING_TORCHRUN = (sys.executable, ROOT / "tests" / "forking_torchrun.py")


def job_environment(path=None):
    """`path` is a folder of packages that take the place of the installed ones."""
    folders = os.pathsep.join(filter(None, [path, str(ROOT / "tests")]))
    return os.environ | {"PYTHONPATH": folders, "OMP_NUM_THREADS": "1"}


def torchrun(ranks, script, *arguments, path=None, **options):
    """Run a job whose ranks fork from the agent. They end together, and run no `atexit` functions."""
    return _launch(FORKING_TORCHRUN, ranks, script, *arguments, path=path, **options)


def plain_torchrun(ranks, script, *arguments, path=None, **options):
    """Run a job as a user does, with a new interpreter for each rank, which takes seconds."""
    launcher = sys.executable, "-m", "torch.distributed.run"
    return _launch(launcher, ranks, script, *arguments, path=path, **options)


def _launch(launcher, ranks, script, *arguments, path, timeout=270, **options):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--local-addr", "127.0.0.1"]
    line = list(map(str, [*launcher, "--nproc-per-node", ranks, *address, script, *arguments]))
    env = job_environment(path) | {"PYTHONFAULTHANDLER": "1"}
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env, **options
    ) as job:
        try:
            output = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"The job hangs:\n{_stacks_on_ending(job)}") from None
    return subprocess.CompletedProcess(line, job.returncode, *output)


def _stacks_on_ending(job):
    """End a job's processes with a signal at which each prints where its threads are."""
    processes = psutil.Process(job.pid).children(recursive=True)
    for process in [*reversed(processes), job]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGABRT)
    return job.communicate()[1]


def oldest_trainers():
    """The folder with the oldest versions of transformers and Lightning that are supported."""
    if not (path := os.environ.get("SHARDPIPES_OLDEST_TRAINERS")):
        pytest.skip(
            "SHARDPIPES_OLDEST_TRAINERS names no folder with the oldest trainers, as `make test` does"
        )
    return path


def pretrainers():
    """The folder with megatron-core and torchtitan."""
    if not (path := os.environ.get("SHARDPIPES_PRETRAINERS")):
        pytest.skip("SHARDPIPES_PRETRAINERS names no folder with megatron-core, as `make test` does")
    return path


@functools.cache
def _command_server():
    """It outlives the test that starts it, so it does not use the `Popen` that tests give this module."""
    line = [sys.executable, ROOT / "tests" / "forking_command.py"]
    server = Script(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def command(*arguments):
    """Run the `shardpipes` command in a process of its own."""
    server, line = _command_server(), list(map(str, arguments))
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        request = line, os.getcwd(), dict(os.environ), [out.name, err.name]
        print(json.dumps(request), file=server.stdin, flush=True)
        try:
            return subprocess.CompletedProcess(line, int(server.stdout.readline()), out.read(), err.read())
        except BaseException:  # such as the test's time limit
            server.kill_with_descendants()
            _command_server.cache_clear()
            raise


def eventually(condition):
    """Wait for something that must happen. If it never does, the test's time limit ends the wait."""
    while not condition():
        time.sleep(0.02)


def tone(hertz, seconds, rate=16_000, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
    return np.stack([wave / (channel + 1) for channel in range(channels)], 1).astype(np.float32)


def sound(samples, rate=16_000, format="FLAC"):
    import soundfile

    soundfile.write(stream := io.BytesIO(), samples, rate, format=format)
    return stream.getvalue()


def film(count, first=0, size=(48, 32), format="mp4", codec="libx264"):
    """Frame n is a grey of `4 * (first + n)`. Every eighth is a key frame, and others come out of order."""
    import av

    with av.open(stream := io.BytesIO(), "w", format=format) as container:
        video = container.add_stream(codec, rate=10)
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.gop_size = *size, "yuv420p", 8
        encoder.options = {"sc_threshold": "0", "crf": "8", "bf": "2"} if codec == "libx264" else {}
        for n in range(count):
            pixels = np.full((size[1], size[0], 3), 4 * (first + n), np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(video.encode())
    return stream.getvalue()


def frame_numbers(clip):
    return ((clip.float().mean((-3, -2, -1)) + 0.75) / 4).round().int().tolist()


def shrink_sections(monkeypatch, cache):
    """Make a file of over four samples a large one, and let a section have two."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr("shardpipes._formats.sections.LARGE_FILE", 4)
    for module in "sections", "rows.text", "tokens.token_format":
        monkeypatch.setattr(f"shardpipes._formats.{module}.LEAST_SECTION", 2)


def built_in_methods(package="shardpipes._"):
    """The methods of `Pipe` that come from this package, by name, without those that examples have added."""
    return {
        name: method
        for name, method in vars(sp.Pipe).items()
        if inspect.isfunction(method)
        and method.__module__.startswith(package)
        and name[0] != "_"
        and hasattr(sys.modules[method.__module__], method.__name__)
    }
