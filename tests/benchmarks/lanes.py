"""Eight lanes on one rank beside one lane: the rate on several workloads, and the bytes read from S3."""

import os
import sys
import time
from functools import partial

import harness
import jpeg
import peers
import records
import remote
import rows
import store
from relay import relay

import shardpipes as sp


def texts(kind, lanes):
    samples = sp.graph("samples", rows.data(kind), columns="text", lanes=lanes)
    return samples.to_tuple("text").batch(rows.BATCH).collate()


def vectors(lanes, **options):
    decoded = sp.graph("samples", records.data(), lanes=lanes).decode(**options)
    return decoded.to_tuple("npy", "cls").batch(records.BATCH).collate()


def images(lanes, **options):
    return sp.graph("image_classification", jpeg.data(), batch_size=jpeg.BATCH, lanes=lanes, **options)


def packed(lanes):
    rows_of_bytes = sp.graph("text_packed", rows.files("jsonl")[:2], lanes=lanes, batch_size=16)
    return rows_of_bytes.map(lambda batch: (batch["input_ids"],))


WORKLOADS = {
    "jpeg": images,
    "jpeg with skip": partial(images, on_error="skip"),
    "records": vectors,
    "records with skip": partial(vectors, on_error="skip"),
    "jsonl": partial(texts, "jsonl"),
    "packed text": packed,
}


def rate(loader):
    started = time.perf_counter()
    return sum(len(batch[0]) for batch in loader) / (time.perf_counter() - started)


def compare_rates(name):
    print(f"\n{name}")
    with peers.ours(WORKLOADS[name](1), 2) as one, peers.ours(WORKLOADS[name](8), 2) as eight:
        loaders = {"one lane": one, "eight lanes": eight}
        list(map(rate, loaders.values()))
        rates = harness.in_rounds(list(loaders), 5, lambda side: rate(loaders[side]))
    return harness.compare(rates, "eight lanes", "one lane", 0.9)


def compare_downloads():
    met = []
    with (
        store.minio({"small": remote.DATASETS["small"]}) as endpoint,
        relay(endpoint, 0) as (os.environ["AWS_ENDPOINT_URL"], count),
    ):
        for index in None, False:
            found = []
            for lanes in 1, 8:
                shards, count.value = sp.list_shards("s3://bench/small", index=index), 0
                with remote.ours(sp.graph("samples", shards, lanes=lanes)) as loader:
                    assert sum(map(len, loader)) == 8 * 240
                found.append(count.value)
            met.append(
                harness.within(f"Bytes from S3 over one lane's, index={index}", found[1] / found[0], 1.01)
            )
    return all(met)


if __name__ == "__main__":
    harness.describe_machine("torch")
    met = [
        compare_downloads() if name == "s3" else compare_rates(name)
        for name in sys.argv[1:] or [*WORKLOADS, "s3"]
    ]
    sys.exit(not all(met))
