"""Keeping count of the shards that a reader has finished, and of their faults, whatever their format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from shardpipes._errors import Damage, GraphError, ShardError, summary
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.folder_rule import stray_damage
from shardpipes._io.urls import Shard
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.error_budget import ErrorBudget
from shardpipes._runtime.node import Node


class Budgets(NamedTuple):
    """The error budgets of a reader, which counts damaged shards and bad samples apart."""

    shards: ErrorBudget
    samples: ErrorBudget


class ShardLog:
    """What has become of the shards of one pass through one node."""

    def __init__(self, node: Node, context: Context, budgets: Budgets | None) -> None:
        run, self._takes_strays = context.run, context.is_from_an_earlier_format
        self.found_any = False
        """Whether any shard has given a sample yet."""
        self.guard = EmptyStreamGuard(run, node.label, endless=node.info.endless, advice=str)
        self._node = node
        self._run = run
        self._budgets = budgets

    @contextmanager
    def naming(self, url: str) -> Iterator[None]:
        """Add the stage and the shard to any error that the block raises."""
        try:
            yield
        except ShardError as error:
            raise ShardError(
                error.args[0], stage=self._node.label, url=url, key=error.key
            ) from error.__cause__
        except GraphError:
            raise
        except Exception as error:
            raise ShardError(summary(error), stage=self._node.label, url=url) from error

    def finish(self, shard: Shard, catalog: Catalog, count: int, given: bool) -> None:
        """Raise or count the faults of a shard, now that its `count` whole samples have gone by."""
        error = partial(ShardError, stage=self._node.label, url=shard.url)
        found = catalog.damage or (shard.damage and Damage(shard.damage))
        found = found or (None if self._takes_strays else stray_damage(catalog))
        damage = error(found.args[0], key=found.key) if found else None
        if self._budgets is not None:
            self._budgets.samples.record_successes(count)
            for fault in catalog.dropped:
                self._budgets.samples.record(error(fault.args[0], key=fault.key))
            self._budgets.shards.record(damage)
        elif damage:
            raise damage
        if not damage and not catalog.dropped and shard.samples not in (None, count):
            raise error(
                f"it has {count} samples, but its index or _stats.json says {shard.samples}. Run "
                "`shardpipes index` on it, or pass index=False to list_shards."
            )
        self.found_any |= given
        if not given and self.guard.is_hopeless_after_miss(1):
            raise error("neither this shard nor any other holds a sample.")
