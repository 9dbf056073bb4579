"""Today's excluded keys, for a stage that holds items which it took before the keys changed."""

from __future__ import annotations

from shardpipes._graph.stage import Effect, ExcludeStage, exclusions_in
from shardpipes._model.item import Item, Origin, downloads, load
from shardpipes._model.lists import keeping_members
from shardpipes._model.origins import keys_in
from shardpipes._model.stream_info import Kind
from shardpipes._plan.exclusions import DropStage
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node

STAND_IN_KEYS = -1
"""The digest of keys that a later stage has put in the place of today's."""


class ExcludedNow:
    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._run = node, context.run
        excludes = [part.stage for part in node.walk() if isinstance(part.stage, ExcludeStage)]
        if context.excluded is None:
            self._key_sets, (self.digest, self.keys) = [one.keys for one in excludes], exclusions_in(excludes)
        else:
            self._key_sets, self.keys = [context.excluded], tuple(sorted(context.excluded))
            self.digest = STAND_IN_KEYS if context.excluded else 0
        self.sees_placeholders = not any(
            isinstance(part.stage, DropStage) or (part.gets_placeholders and part.stage.drops_placeholders)
            for part in node.input.walk()
        )

    def __contains__(self, key: object) -> bool:
        return any(key in keys for keys in self._key_sets)

    def removed_from(self, item: Item, kind: Kind = Kind.UNKNOWN) -> Item | None:
        """Take the excluded samples out of an item that was made of samples, or else warn of them."""
        if not (keys := [key for key in keys_in(item[1]) if key in self]):
            return item
        if kind is Kind.BATCHES and all(type(origin) is tuple for origin in item[1]):
            return keeping_members(item, [origin[1] not in keys for origin in item[1]])
        own_key = None if downloads(item) else key_of(load(item))
        if own_key is None:
            self.warn_of_samples_in(item[1])
        return None if own_key in self else item

    def warn_of_samples_in(self, origin: Origin) -> None:
        if keys := ", ".join(repr(key) for key in keys_in(origin) if key in self):
            self._run.report_warning(
                self._node.label, f"an item that was made with the excluded {keys} still comes."
            )

    def warn_of_untraced_items(self) -> None:
        """Call this when the keys have changed. A user's stage may keep samples, or hide them in items."""
        hides = [
            part for part in self._node.walk() if part.notes_exclusions and part.effect is Effect.ITERATES
        ]
        if hides and self.digest != STAND_IN_KEYS:
            self._run.report_warning(
                self._node.label,
                f"the excluded keys have changed. Samples that {hides[0].label} has taken already may still "
                'come, unless its items are dicts with a "__key__".',
            )


def key_of(value: object) -> str | None:
    key = value.get("__key__") if type(value) is dict else None
    return key if isinstance(key, str) else None
