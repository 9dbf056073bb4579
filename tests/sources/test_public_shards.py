"""Shards that others made give the samples and values that webdataset gives."""

import os
from pathlib import Path

import pytest
import webdataset as wds

import shardpipes as sp
from support import ROOT, contents, samples

FOLDER = Path(os.environ.get("SHARDPIPES_PUBLIC_SHARDS", ROOT.parent / "shared" / "public-shards"))
COUNTS = {"sample.tgz": 90, "mpdata.tar": 100, "tendata.tar": 100, "compressed.tar": 3}

pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="set SHARDPIPES_PUBLIC_SHARDS to webdataset's testdata folder"
)


@pytest.mark.parametrize("images", ["bytes", "pil", "rgb8", "rgb", "torchrgb8", "torchrgb", "l8", "rgba8"])
@pytest.mark.parametrize("name", COUNTS)
def test_samples_equal_webdatasets(name, images):
    path = str(FOLDER / name)
    ours, theirs = samples(path), wds.WebDataset(path, shardshuffle=False)
    if images != "bytes":
        ours, theirs = ours.decode(images), theirs.decode(images)
    expected = [{k: v for k, v in sample.items() if k != "__local_path__"} for sample in theirs]
    assert len(expected) == COUNTS[name]
    assert [sample["__url__"] for sample in ours] == [sample["__url__"] for sample in expected]
    sp.testing.assert_same(contents(ours), contents(expected))
