"""The same programs run on real torchdata 0.9 and on `shardpipes.datapipes`."""

import inspect
import json
import os
import pickle
import re
import secrets
import subprocess
import sys
from types import SimpleNamespace

import pytest
import s3fs

import ported_programs
import shardpipes as sp
from ported_programs import PROGRAMS, RANDOM, length_of, plain
from servers import WebServer
from shardpipes import datapipes
from support import ROOT, job_environment, loader

EACH_PROGRAM = pytest.mark.parametrize("name", PROGRAMS)


@pytest.fixture(scope="module")
def places(tmp_path_factory, s3_endpoint):
    folder, bucket = tmp_path_factory.mktemp("ported"), f"s3://bucket-{secrets.token_hex(6)}"
    ported_programs.write_data(folder)
    store = s3fs.S3FileSystem(endpoint_url=s3_endpoint)
    store.mkdir(bucket)
    store.pipe(
        {
            f"{bucket}/{path.relative_to(folder)}": path.read_bytes()
            for path in folder.rglob("*.*")
            if path.is_file()
        }
    )
    with WebServer(folder) as web, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
        patch.setenv("S3_ENDPOINT_URL", s3_endpoint.removeprefix("http://"))  # for torchdata's own client
        patch.setenv("S3_USE_HTTPS", "0")
        s3fs.S3FileSystem.clear_instance_cache()
        scratch = str(tmp_path_factory.mktemp("scratch"))
        yield SimpleNamespace(local=str(folder), s3=bucket, http=web.url, scratch=scratch)
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def torchdata(places):
    if not (path := os.environ.get("SHARDPIPES_TORCHDATA_09")):
        pytest.skip("SHARDPIPES_TORCHDATA_09 names no folder with torchdata 0.9.0, as `make test` does")
    output = os.path.join(places.scratch, "results.pickle")
    command = [sys.executable, "-Wignore", ported_programs.__file__, json.dumps(vars(places)), output]
    subprocess.run(command, env=job_environment(path), cwd=places.scratch, check=True)
    with open(output, "rb") as file:
        found = pickle.load(file)
    assert found["version"].startswith("0.9.0")
    return found


def items_of(iterable):
    return [plain(item) for item in iterable]


@EACH_PROGRAM
def test_a_program_gives_torchdatas_items(name, torchdata, places):
    length, expected = torchdata["results"][name]
    datapipe = PROGRAMS[name](datapipes, places)
    items = items_of(datapipe)
    assert expected
    if name in RANDOM:
        items, expected = sorted(items, key=repr), sorted(expected, key=repr)
    assert items == expected
    assert length != len(expected) or length_of(datapipe) == length
    assert repr(datapipe)
    assert datapipe.explain()


@EACH_PROGRAM
def test_a_program_resumes_at_every_step_and_gives_the_same_on_workers(name, places):
    datapipe = PROGRAMS[name](datapipes, places)
    whole, states = [], []
    with sp.DataLoader2(datapipe, seed=5) as first:
        for item in first:
            whole.append(plain(item))
            states.append(json.loads(json.dumps(first.state_dict())))
    for step, state in enumerate(states[:-1], 1):
        assert items_of(sp.DataLoader2.from_state(state, None, datapipe)) == whole[step:]
    with loader(datapipe, 2, seed=5) as on_workers:
        assert items_of(on_workers) == whole
        on_workers.load_state_dict(states[(len(states) - 1) // 2])
        assert len(states) == 1 or items_of(on_workers) == whole[(len(states) + 1) // 2 :]


def test_torchdatas_own_services_are_refused(torchdata):
    assert ["from shardpipes.dataloader2" in message for message in torchdata["refusals"]] == [True, True]


def public_functional_names(torchdata):
    return {name for name in torchdata["functional names"] if name[0] != "_"} - {"paired_twice"}


def test_each_functional_name_has_a_program_or_names_its_replacement(torchdata):
    # torchdata's pin_memory raises without a GPU, so test_behaviour.py has ours alone.
    compared = {name.partition("__")[0] for name in PROGRAMS} | {"pin_memory"}
    for name in public_functional_names(torchdata) - compared:
        with pytest.raises(AttributeError, match=f"{name} is not part of shardpipes. In its place use `"):
            getattr(datapipes.iter.IterableWrapper([]), name)


def test_each_class_takes_torchdatas_parameters_or_names_its_replacement(torchdata):
    assert set(datapipes.iter.__all__) < set(torchdata["classes"])
    for name, functional_name in torchdata["classes"].items():
        if name not in datapipes.iter.__all__:
            with pytest.raises(ImportError, match=f"{name} is not part of shardpipes. In its place use `"):
                exec(f"from shardpipes.datapipes.iter import {name}")
        elif name != "IterDataPipe":
            ours, theirs = getattr(datapipes.iter, name), torchdata["parameters"][name]
            assert getattr(ours, "functional_name", None) == functional_name
            parameters = inspect.signature(ours).parameters
            assert {one for one, _ in theirs} <= set(parameters), name
            positional = [one for one, is_positional in theirs if is_positional]
            assert list(parameters)[: len(positional)] == positional, name


def test_the_manual_has_a_row_for_every_name(torchdata):
    page = (ROOT / "docs" / "migrating.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]*) \|", page.partition("## Every name")[2], re.MULTILINE))
    assert public_functional_names(torchdata) | {"to_iter_datapipe"} <= set(rows)
    for class_name, name in torchdata["classes"].items():
        assert f"`{class_name}`" in (page if name is None else rows[name])
