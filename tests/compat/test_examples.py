import re

import pytest

from support import ROOT, run_script

TRAINERS = ["accelerate", "lightning", "huggingface"]


@pytest.fixture(scope="module")
def outputs(pictures, tmp_path_factory):
    """What each example prints in two runs. They share an interpreter, since imports are slow."""
    twice_each = """
        import contextlib, os, runpy, sys
        examples, data, *trainers = sys.argv[1:]
        for trainer in trainers:
            os.mkdir(trainer)
            with contextlib.chdir(trainer):
                for epochs in "12":
                    sys.argv = [f"{examples}/with_{trainer}.py", data, data, "--epochs", epochs]
                    runpy.run_path(sys.argv[0])
            print("end of the example")
    """
    folder = tmp_path_factory.mktemp("examples")
    output = run_script(twice_each, ROOT / "docs" / "examples", pictures, *TRAINERS, cwd=folder)
    return dict(zip(TRAINERS, output.split("end of the example")[:-1], strict=True))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_example_trains_and_goes_on_from_its_checkpoint(trainer, outputs):
    found = re.findall(r"epoch (\d): accuracy \S+ on (\d+) images", outputs[trainer])
    assert found == [("0", "30"), ("1", "30")]
