"""`save` with `{shard}` in its pattern."""

import random
from pathlib import Path

import numpy as np
import pytest

import shardpipes as sp
from support import number, numbered_shards, samples, torchrun, write_tar

HERE = sp.InProcessReadingService()


@pytest.fixture
def data(tmp_path):
    return numbered_shards(tmp_path / "data", [5, 0, 7, 3, 4])


def embed(batch):
    return [{"__key__": one["__key__"], "npy": np.array([number(one), random.random()])} for one in batch]


def embedded(data):
    return sp.graph("samples", data, train=False).batch(4).flatmap(embed)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tar")}


def test_each_shard_gets_one_that_join_pairs_with_it(data, tmp_path):
    names = embedded(data).save(tmp_path / "out/{shard}.tar")
    assert [Path(name).name for name in names] == sorted(contents(data))
    joined = sp.graph("embeddings", data, join=tmp_path / "out", batch_size=19)
    [(vectors, labels)] = joined
    assert vectors[:, 0].tolist() == labels.tolist()
    assert sorted(labels.tolist()) == list(range(19))
    assert len(samples(tmp_path / "out")) == 19  # the outputs are indexed


def test_a_stopped_job_goes_on_with_the_missing_shards_and_writes_the_same_bytes(data, tmp_path, caplog):
    embedded(data).save(tmp_path / "whole/{shard}.tar")
    failing = embedded(data).map(lambda sample: sample if sample["__key__"] != "00013" else 1 / 0)
    with pytest.raises(sp.SampleError, match="ZeroDivisionError"):
        failing.save(tmp_path / "out/{shard}.tar", reading_service=HERE)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.tar*")) == [
        "000.tar",
        "001.tar",
        "002.tar",
    ]
    seen, written = [], []
    watched = embedded(data).map(lambda sample: seen.append(sample["__key__"]) or sample)
    assert len(watched.save(tmp_path / "out/{shard}.tar", reading_service=HERE, post=written.append)) == 5
    assert (seen, len(written)) == ([f"{n:05d}" for n in range(12, 19)], 2)
    assert "keeps 3 shards" in caplog.text
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    watched.save(tmp_path / "out/{shard}.tar", reading_service=HERE, overwrite=True)
    assert len(seen) == 7 + 19


def test_the_ranks_of_a_job_divide_the_shards(data, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import sys, torch.distributed as dist\n"
        "from writing.test_each_shard import embedded\n"
        "dist.init_process_group('gloo')\n"
        "names = embedded(sys.argv[1]).save(sys.argv[2] + '/{shard}.tar')\n"
        "sys.stdout.write(f'{dist.get_rank()} has {len(names)}\\n')\n"
    )
    job = torchrun(2, script, data, tmp_path / "out")
    assert sorted(job.stdout.splitlines()) == ["0 has 3", "1 has 2"], job.stderr
    embedded(data).save(tmp_path / "whole/{shard}.tar", reading_service=HERE)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len(samples(tmp_path / "out")) == 19


def test_shards_keep_their_folders_and_one_whose_samples_are_all_dropped_is_empty(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write_tar(tmp_path / folder / "v1.2.tar", [(f"{folder}.txt", b"words")])
    shards = sorted(tmp_path.glob("?/*.tar"))
    kept = samples(shards).filter(lambda sample: sample["__key__"] == "b")
    names = kept.save(tmp_path / "out/{shard}.tar.gz", reading_service=HERE)
    assert names == [str(tmp_path / "out" / folder / "v1.2.tar.gz") for folder in "ab"]
    assert samples(shards).join(names, prefix="new.", missing="skip").to_tuple("new.txt").peek(2) == [
        (b"words",)
    ]


def test_a_store(data, s3):
    embedded(data).save(f"{s3.bucket}/out/{{shard}}.tar", reading_service=HERE)
    embedded(data).map(lambda _: 1 / 0).save(f"{s3.bucket}/out/{{shard}}.tar", reading_service=HERE)
    assert len(list(samples(data).join(f"{s3.bucket}/out/"))) == 19


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (lambda pipe: pipe.header(3), "what header does"),
        (lambda pipe: pipe.cycle(2), "what cycle does"),
        (lambda pipe: pipe.concat(pipe), "what concat does"),
        (lambda pipe: pipe.batch(2, drop_last=True).unbatch(), "what batch does"),
    ],
)
def test_graphs_that_would_mean_something_else_for_each_shard(data, tmp_path, graph, words):
    with pytest.raises(sp.GraphError, match=words):
        graph(samples(data)).save(tmp_path / "out/{shard}.tar")


def test_wrong_names_and_options(data, tmp_path):
    with pytest.raises(sp.GraphError, match="which is an input"):
        samples(data).save(data / "{shard}.tar", overwrite=True)
    with pytest.raises(sp.GraphError, match="no option 'max_count'"):
        samples(data).save(tmp_path / "{shard}.tar", max_count=2)
