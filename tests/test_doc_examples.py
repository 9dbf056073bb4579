"""The examples of the manual run, and the tutorial's commands print what it says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs

from manual import DOCS, PAGES, blocks, examples, name_of, write_data
from servers import free_port
from support import job_environment, start_script

TUTORIAL = DOCS / "tutorial.md"
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page != TUTORIAL]


@pytest.fixture(scope="module")
def run_page(pictures, s3_endpoint, tmp_path_factory):
    """Each page runs in a fork of one interpreter, which has made the slow imports and nothing else."""
    server = """
        import json, multiprocessing, os, shutil, sys
        import shardpipes.huggingface, torchvision.models, transformers.models.llama.modeling_llama

        def run(code, folder):
            os.dup2(2, 1)
            os.chdir(shutil.copytree(sys.argv[1], folder))
            exec(compile(code, "the page's examples", "exec"), vars(sys.modules["__main__"]))

        while line := sys.stdin.readline():
            page = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
            page.start()
            page.join()
            print(page.exitcode, flush=True)
    """
    data = tmp_path_factory.mktemp("manual")
    write_data(data, pictures)
    s3fs.S3FileSystem(endpoint_url=s3_endpoint).mkdir("my-bucket")
    env = {"AWS_ENDPOINT_URL": s3_endpoint, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with start_script(server, data, env=env, stdin=subprocess.PIPE) as process:

        def run_page(page, folder):
            print(json.dumps(["\n".join(examples(page)), str(folder)]), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run_page


def test_the_pages_are_found():
    assert {"README.md", "docs/guides/pretraining.md"} < set(map(name_of, WITH_EXAMPLES))


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_a_pages_examples_run_in_order(page, run_page, tmp_path):
    assert run_page(page, tmp_path / "page") == 0


def test_an_example_that_fails_is_noticed(run_page, tmp_path):
    (page := tmp_path / "page.md").write_text("```python\nassert 1 == 2\n```\n")
    assert run_page(page, tmp_path / "page") == 1


def tutorial_outputs(folder):
    """Follow the tutorial in a folder. Give each command with the output that is shown, and the real one."""
    env = job_environment() | {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    for language, text in blocks(TUTORIAL):
        first_line, _, rest = text.partition("\n")
        if language == "python":
            (folder / first_line.removeprefix("# ")).write_text(text)
        elif language == "console":
            command = first_line.removeprefix("$ ")
            printed = subprocess.check_output(command, shell=True, cwd=folder, env=env, text=True)
            yield command, rest, printed.replace(f"{folder}/", "")


def test_the_tutorial_prints_what_it_shows(tmp_path):
    def without_measures(text):
        """Losses and the sizes of JPEGs depend on the versions of torch and Pillow."""
        return re.sub(r"\d+\.\d+", "0.0", text)

    printed = {}
    for command, shown, printed[command] in tutorial_outputs(tmp_path):
        assert without_measures(printed[command]) == without_measures(shown)
    unbroken, resumed = printed["python train.py unbroken.pt"], printed["python train.py stopped.pt"]
    assert resumed == unbroken.replace("epoch 0: 300 images", "epoch 0: 180 images")
