"""Running a job in parts, each on ranks with no process group."""

import json
from itertools import islice

import shardpipes as sp
from support import number, ranked


def shuffled(shards, interleave=3, buffer=8, **reading):
    shards = shards if isinstance(shards, sp.Pipe) else sp.list_shards(shards)
    samples = shards.detshuffle().sharding_filter().load_tar(interleave=interleave, **reading).group_by_key()
    return samples.detshuffle(buffer)


def batches(shards, size=3, **options):
    return shuffled(shards, **options).map(number).batch(size)


def run(pipe, world_size, states=None, steps=None, *, lag=0, on_change="continue", **options):
    """Return what all ranks gave, without padding, and their states.

    The states' streams are `lag` steps behind, as they are in a state that another rank has saved.
    """
    given, saved, lengths = [], [], set()
    for rank in range(world_size):
        with ranked(pipe, rank, world_size, mark_padding=True, on_change=on_change, **options) as loader:
            if states is not None:
                loader.load_state_dict(states)
            start = loader.state_dict()
            own = list(islice(loader, steps))
            if lag and len(own) == steps > lag:
                loader.load_state_dict(states or start)
                list(islice(iterator := iter(loader), steps - lag))
                loader.skip(lag)
                del iterator
            saved.append(json.loads(json.dumps(loader.state_dict())))
        given += [item for item, is_padding in own if not is_padding]
        lengths.add(len(own))
    assert options.get("uneven", "allow") == "allow" or len(lengths) == 1
    return given, saved


def flat(*parts):
    return [item for part in parts for batch in part for item in batch]
