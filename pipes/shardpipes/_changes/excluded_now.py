"""Today's excluded keys, for a stage that holds items which it took before the keys changed."""

from __future__ import annotations

from shardpipes._errors import StateError
from shardpipes._graph.stage import exclusions_in
from shardpipes._model.item import Copied, Excluded, Item, Origin, Stream, downloads, load
from shardpipes._model.keys import KeySet
from shardpipes._model.lists import keeping_members
from shardpipes._model.origins import samples_in
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node

STAND_IN_KEYS = -1
"""The digest of keys that a later stage has put in the place of today's."""


class ExcludedNow:
    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._run = node, context.run
        excludes = node.upstream.excludes
        self._todays, self._has_new_exclusions = [one.key_set for one in excludes], context.has_new_exclusions
        self._users_stages = node.upstream.holders
        if context.excluded is None:
            self._key_sets, (self.digest, self.keys) = self._todays, exclusions_in(excludes)
        else:
            self._key_sets, self.keys = (
                [one.key_set_of(context.excluded) for one in excludes],
                tuple(sorted(context.excluded)),
            )
            self.digest = STAND_IN_KEYS if context.excluded else 0
        self.sees_placeholders = not node.input.upstream.drops_placeholders

    def key_for(self, origin: Origin) -> str | None:
        """Return the excluded key that names the sample with this origin, if there is one."""
        return _key_among(self._key_sets, origin)

    def _keys_in(self, origin: Origin) -> list[str]:
        return [key for key in map(self.key_for, samples_in(origin)) if key is not None]

    def removed_from(self, item: Item, kind: Kind = Kind.UNKNOWN) -> Item | None:
        """Take the excluded samples out of an item, or raise if that cannot be done."""
        keys = self._keys_in(item[1])
        if not keys and not self._users_stages:
            return item
        if keys and kind is Kind.BATCHES and all(type(origin) is tuple for origin in item[1]):
            return keeping_members(item, [self.key_for(origin) is None for origin in item[1]])
        if (
            own := None if downloads(item) else _origin_of(item[3] if item[2] is Copied else load(item))
        ) is None:
            self.refuse_samples_in(item[1])
        return item if own is None or self.key_for(own) is None else None

    def refuse_samples_in(self, origin: Origin) -> None:
        """Raise for an item that has or may have an excluded sample in it, and does not say where."""
        if self.digest == STAND_IN_KEYS:  # a later stage only makes its items again, and checks them itself
            return
        if keys := ", ".join(map(repr, self._keys_in(origin))):
            problem = f"it holds an item that was made with {keys} before that was excluded."
        elif holders := [label for label, salt in self._users_stages if salt in self._run.may_hold_excluded]:
            problem = (
                f"{holders[0]} may have taken a sample before it was excluded, and its items do not "
                "say "
                'which samples they stem from. Dicts with a "__key__" would.'
            )
        else:
            return
        raise StateError(
            f"{problem} Resume with the earlier keys, and change them later or between two epochs. To get "
            "past one batch, use loader.skip.",
            stage=self._node.label,
        )

    def watching(self, inputs: Stream, *, remembers: bool) -> Stream:
        """Note whether a user's stage may hold an excluded sample, as it takes one or `remembers` any."""
        if remembers and self._has_new_exclusions:
            self._run.may_hold_excluded.add(self._node.salt)
        for item, after in inputs:
            if item[2] is not Excluded and any(_key_among(self._todays, one) for one in samples_in(item[1])):
                self._run.may_hold_excluded.add(self._node.salt)
            yield item, after


def _key_among(key_sets: list[KeySet], origin: Origin) -> str | None:
    return next((key for one in key_sets if (key := one.find(origin[0], origin[1])) is not None), None)


def _origin_of(value: object) -> Origin | None:
    """Return what a dict says about the sample that it stems from."""
    is_sample = type(value) is dict and isinstance(value.get("__key__"), str)
    return (str(value.get("__url__")), value["__key__"]) if is_sample else None  # type: ignore[index, attr-defined]
