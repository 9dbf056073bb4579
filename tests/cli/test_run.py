import json
from importlib.resources import files

import pytest

from support import command, run_script, write_tar


@pytest.fixture
def photographs(tmp_path):
    """JPEG files as scikit-image ships them."""
    names = ("rocket.jpg", "retina.jpg", "hubble_deep_field.jpg") * 4
    data = [files("skimage").joinpath("data", name).read_bytes() for name in names]
    pairs = [((f"{n}.jpg", jpeg), (f"{n}.cls", b"%d" % n)) for n, jpeg in enumerate(data)]
    return write_tar(tmp_path / "photos.tar", [member for pair in pairs for member in pair])


def test_run_reads_photographs_on_the_tuned_path(photographs):
    without_pillow = """
        import PIL.Image, shardpipes._cli.app
        del PIL.Image.open
        shardpipes._cli.app.main()
    """
    options = "--workers", 2, "--batch-size", 5, "--epochs", 2, "--json"
    output = run_script(without_pillow, "run", "image_classification", photographs, *options)
    reports = [json.loads(line) for line in output.splitlines()]
    assert [(r["epoch"], r["batches"], r["samples"], r["skipped"]) for r in reports] == [
        (0, 3, 12, {}),
        (1, 3, 12, {}),
    ]


def test_run_takes_options_and_reports_a_rate(photographs):
    result = command(
        "run", "image_classification", photographs, "-o", "train=false", "-o", "batch_size=4", "--steps", 2
    )
    assert result.returncode == 0
    assert result.stdout.startswith("epoch 0: 8 samples in ")
    assert "samples/s" in result.stdout


def test_an_error_is_one_message_in_which_names_stay_text(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("\x1b[2J[red].cls", b"1")])
    result = command("run", "image_classification", shard)
    assert result.returncode == 1
    assert result.stderr.startswith("SampleError: ")
    assert r"key '\x1b[2J[red]'" in result.stderr


def test_the_demo_resumes_exactly():
    result = command("demo")
    assert result.returncode == 0
    assert "144 of 144 batches matched" in result.stdout
    assert "weights are identical" in result.stdout
