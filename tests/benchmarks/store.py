"""A MinIO server with generated datasets, which are kept for later runs."""

import contextlib
import json
import os
import random
import sys

import harness
import s3fs

import servers
import shardpipes as sp

SAMPLE = 110_000
POLICY = {
    "Effect": "Allow",
    "Principal": {"AWS": ["*"]},
    "Action": ["s3:GetObject"],
    "Resource": ["arn:aws:s3:::bench/*"],
}


@contextlib.contextmanager
def minio(datasets):
    """`datasets` gives the shards and the samples in each, by name. Yields the endpoint."""
    if not servers.HAS_MINIO:
        sys.exit("This benchmark needs `minio` on the PATH: conda-forge has it as minio-server.")
    (harness.DATA / "minio").mkdir(parents=True, exist_ok=True)
    with servers.s3_server(harness.DATA / "minio") as endpoint:
        os.environ.update(servers.aws_environment(endpoint))
        fs = s3fs.S3FileSystem()
        fs.makedirs("bench", exist_ok=True)
        policy = json.dumps({"Version": "2012-10-17", "Statement": [POLICY]})  # so that curl can read it
        fs.call_s3("put_bucket_policy", Bucket="bench", Policy=policy)
        for name, shape in datasets.items():
            if not fs.exists(f"bench/{name}/shardpipes-index/counts.json"):
                print(f"Writing s3://bench/{name} ...", flush=True)
                write(f"s3://bench/{name}", *shape)
        yield endpoint


def write(folder, shards, each, size=SAMPLE):
    rng = random.Random(0)
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=each, max_size="9GB", overwrite=True) as writer:
        for number in range(shards * each):
            writer.write({"__key__": f"{number:08d}", "jpg": rng.randbytes(size), "cls": number})
