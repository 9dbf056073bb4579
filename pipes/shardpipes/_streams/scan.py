"""`scan`, the stage for a user's function that remembers something between items."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._model import user_state
from shardpipes._model.stream_info import Kind
from shardpipes._streams.stateful import StatefulStage
from shardpipes._transforms.functions import label_with_function


@builtin
def scan(
    pipe: Pipe,
    fn: Callable[..., tuple[Any, Iterable[Any]]],
    init: Any,
    *,
    flush: Callable[[Any], Iterable[Any]] | None = None,
    seed: bool = True,
) -> Pipe:
    """Call `fn(state, item)` on each item in turn. It returns the new state, and any number of items to give.

    The state is saved with the loader's, so a resume goes on from it. Each rank has its own, which starts as
    `init` in every epoch. It may be made of numbers, text, bytes, arrays and tensors, in lists, tuples, dicts
    and sets. It is copied whenever items are given, so keep it small.

    Args:
        flush: A function of the last state, which returns the items to give once the input has ended.
        seed: Whether to seed the global generators before each call, as `map` does.

    >>> list(sp.from_iterable([1, 2, 3]).scan(lambda total, n: (total + n, [total + n]), 0))
    [1, 3, 6]
    """
    try:
        first_state = user_state.to_text(init)
    except (TypeError, ValueError) as error:
        raise GraphError(f"init cannot be used: {error}", stage="scan") from None
    at_end = None if flush is None else checks.function("scan", flush)
    stage = _Scan(checks.function("scan", fn), first_state, at_end, checks.flag("scan", "seed", seed))
    return add_stage(pipe, stage, label_with_function("scan", fn), kind=Kind.UNKNOWN, batched=False)


class _Scan(StatefulStage):
    name = "scan"

    def __init__(
        self, fn: Callable[..., Any], init: str, flush: Callable[..., Any] | None, seed: bool
    ) -> None:
        self._init, self.behaviour = init, self.behaviour._replace(seeds_globals=seed)
        # The functions take the places of the methods, so that their own parameters are seen.
        vars(self).update({"step": fn} if flush is None else {"step": fn, "finish": flush})

    def start(self) -> Any:
        return user_state.from_text(self._init)

    def signature(self) -> dict[str, Any]:
        return {}
