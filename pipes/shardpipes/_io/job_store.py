"""Sharing results between the ranks of a job, through the process group's store, with no waiting."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from shardpipes._io.thread_pool import concurrently

T = TypeVar("T")


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # older versions of torch lack that method


def once_for_the_job(work: Callable[[T], Any], items: Sequence[T], name: Callable[[T], str]) -> list[Any]:
    """Return the result of the work for each item, unless another rank has published it under that name.

    Each rank begins at another item, so ranks that come here together divide the work.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return concurrently(work, items)
    store = store_of(dist.group.WORLD)

    def shared(item: T) -> Any:
        key = f"shardpipes/once/{name(item)}"
        with contextlib.suppress(RuntimeError):  # the store may have ended with rank 0
            if store.check([key]):
                return json.loads(store.get(key))
        result = work(item)
        with contextlib.suppress(RuntimeError):
            store.set(key, json.dumps(result))
        return result

    first = len(items) * dist.get_rank() // dist.get_world_size()
    results = concurrently(shared, [*items[first:], *items[:first]])
    return results[len(items) - first :] + results[: len(items) - first]
