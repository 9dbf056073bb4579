"""Graphs that cannot be right fail when they are built, and say how to mend them."""

import pytest

import shardpipes as sp

WRONG = {
    "already split": lambda p: p.sharding_filter().load_tar().group_by_key().sharding_filter(),
    r"Put \.group_by_key\(\) before": lambda p: p.load_tar().decode(),
    r"Put \.load_tar\(\)\.group_by_key\(\) before": lambda p: p.decode(),
    "endless. Give it a buffer_size": lambda p: p.resample().detshuffle(),
    r"Put \.load_tar\(\) before": lambda p: p.group_by_key(),
    "works on shard names, but gets samples": lambda p: p.load_tar().group_by_key().load_tar(),
    "would tear samples apart": lambda p: p.load_tar().detshuffle(9).group_by_key(),
    r"Put \.batch\(n\) before": lambda p: p.load_tar().group_by_key().collate(),
    r"Move it before \.batch": lambda p: p.load_tar().group_by_key().batch(2).decode(),
    r"Put \.to_tuple": lambda p: p.load_tar().group_by_key().map_tuple(str),
    "Only the last input": lambda p: p.cycle().concat(p),
    "expected a pipe, not list": lambda p: p.zip([1]),
    "at least 1, not 0": lambda p: p.batch(0),
    "at least 1, not 2.5": lambda p: p.detshuffle(2.5),
    "expected a function, not 'f'": lambda p: p.map("f"),
    "on_error must be": lambda p: p.load_tar(on_error="ignore"),
    "images must be one of": lambda p: p.load_tar().group_by_key().decode("PIL"),
    "Did you mean 'json'": lambda p: p.load_tar().group_by_key().decode(fields={"a": "jsom"}),
    "scale must be": lambda p: p.load_tar().group_by_key().decode_random_crop(scale=(1, 0.5)),
    "only once": lambda p: sp.from_iterable(iter([1])),
    "sorted": lambda p: sp.from_iterable({1, 2}),
    "no reading service": lambda p: sp.DataLoader2(p, reading_service=4),
    "reading_service=": lambda p: sp.DataLoader2(p, sp.InProcessReadingService()),
    "not a device": lambda p: sp.DataLoader2(p, device="gpu"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_graph_is_refused(numbered, message):
    shards = sp.list_shards(numbered)
    with pytest.raises(sp.GraphError, match=message):
        WRONG[message](shards)


def test_a_large_shuffle_of_decoded_samples_warns(numbered):
    with pytest.warns(UserWarning, match="after decoding"):
        sp.list_shards(numbered).load_tar().group_by_key().decode().detshuffle(5000)
