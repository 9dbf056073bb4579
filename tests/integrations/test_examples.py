import re

import pytest

from support import ROOT, run_script


@pytest.mark.parametrize("trainer", ["accelerate", "lightning", "huggingface"])
def test_an_example_trains_and_goes_on_from_its_checkpoint(trainer, pictures, tmp_path):
    twice = """
        import runpy, sys
        script, data = sys.argv[1:]
        for epochs in "12":
            sys.argv = [script, data, data, "--epochs", epochs]
            runpy.run_path(script)
    """
    output = run_script(twice, ROOT / "docs" / "examples" / f"with_{trainer}.py", pictures, cwd=tmp_path)
    assert re.findall(r"epoch (\d): accuracy \S+ on (\d+) images", output) == [("0", "30"), ("1", "30")]
