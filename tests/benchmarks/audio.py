"""FLAC clips of 1 to 8 s at 16 kHz, with transcripts, in padded batches of 16."""

import io
import sys

import harness
import numpy as np
import peers
import soundfile
import torch

import shardpipes as sp

CLIPS, RATE, BATCH = 2400, 16_000, 16


def write_shards(folder):
    rng = np.random.default_rng(0)
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=CLIPS // 24) as writer:
        for number in range(CLIPS):
            times = np.arange(rng.integers(RATE, 8 * RATE))
            wave = 0.2 * np.sin(times * rng.uniform(0.02, 0.2)) + rng.normal(0, 0.003, len(times))
            soundfile.write(stream := io.BytesIO(), wave, RATE, format="FLAC")
            writer.write({"__key__": f"{number:06d}", "flac": stream.getvalue(), "txt": f"clip {number}"})


def data():
    return harness.dataset("audio", write_shards)


def prepare(sample):
    wave, _ = soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")
    return torch.from_numpy(wave), sample["txt"].decode()


def pad(pairs):
    waves, texts = zip(*pairs, strict=True)
    return torch.nn.utils.rnn.pad_sequence(waves, batch_first=True), torch.tensor([*map(len, waves)]), texts


def shardpipes(workers):
    samples = sp.graph("samples", data(), shuffle_buffer=peers.BUFFER)
    return peers.ours(samples.map(prepare).batch(BATCH).collate(pad), workers)


def shardpipes_graph(workers):
    return peers.ours(sp.graph("audio_text", data(), batch_size=BATCH, shuffle_buffer=peers.BUFFER), workers)


def webdataset(workers):
    samples = peers.webdataset_samples(peers.shards(data()), workers)
    return peers.torch_loader(samples.map(prepare), BATCH, workers, collate_fn=pad)


def floor(workers):
    return peers.Floor(
        lambda samples: sum(1 for _ in map(prepare, samples)), peers.in_memory(data()), workers
    )


def count(loader):
    total = loader.count() if isinstance(loader, peers.Floor) else sum(len(waves) for waves, _, _ in loader)
    assert total == CLIPS
    return total


def main():
    data()
    sides = {side.__name__: side for side in (floor, shardpipes, webdataset, shardpipes_graph)}
    rates = harness.contest(sides, count, lambda name: [2] if name == "floor" else [2, 3])
    harness.describe_machine("torch", "soundfile", "webdataset")
    met = [harness.compare(rates, ours, "webdataset", 1) for ours in ("shardpipes", "shardpipes_graph")]
    harness.compare(rates, "shardpipes", "floor")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
