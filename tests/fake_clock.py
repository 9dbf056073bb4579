"""A clock on which the pauses between tries pass at once."""

import time

from shardpipes._io.remote import retries


class FakeClock:
    """`pauses` lists the pauses so far. A copy that is sent to another process sets itself up there."""

    def __init__(self, patch=setattr):
        self.pauses = []
        patch(retries, "monotonic", lambda: time.monotonic() + self.passed)
        patch(retries, "_sleep", lambda seconds, cancel: self.pauses.append(seconds))
        patch(retries, "_quiet_until", {})

    @property
    def passed(self):
        return sum(self.pauses)

    def __reduce__(self):
        return FakeClock, ()
