"""What a state knows of the keys that were excluded when it was saved."""

from __future__ import annotations

from typing import NamedTuple

MOST_KEYS_SAVED = 1000


class Exclusions(NamedTuple):
    digest: int = 0
    """A number that stands for the keys, and is 0 if there are none."""
    keys: tuple[str, ...] | None = ()
    """The keys themselves, or `None` if they are too many to save."""

    def adds_to(self, earlier: Exclusions) -> bool:
        """Whether any of these keys may be one that was not excluded earlier."""
        if self.keys is None or earlier.keys is None:
            return self.digest not in (0, earlier.digest)
        return not set(self.keys) <= set(earlier.keys)

    def stand_in(self, today: Exclusions) -> frozenset[str] | None:
        """Return the keys under which to read as it was then, or `None` to use today's."""
        return None if self.keys is None or self.digest == today.digest else frozenset(self.keys)


NO_EXCLUSIONS = Exclusions()
