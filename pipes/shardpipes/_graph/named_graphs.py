"""Named graphs, registered in code or found through the `shardpipes.graphs` entry points."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

from shardpipes._errors import GraphError, suggestion
from shardpipes._graph.pipe import Pipe, as_class, for_evaluation
from shardpipes._graph.registry import definition

F = TypeVar("F", bound=Callable[..., Pipe])

_GROUP = "shardpipes.graphs"
_builders: dict[str, Callable[..., Pipe]] = {}


def register_graph(name: str) -> Callable[[F], F]:
    """Name a function `(urls, **options) -> Pipe`, for `graph` and the command line."""
    if not isinstance(name, str):
        raise GraphError('register_graph needs a name: write @sp.register_graph("name").')

    def decorate(builder: F) -> F:
        owners = [f"{point.module}.{point.attr}" for point in entry_points(group=_GROUP, name=name)]
        owner = definition(_builders[name]) if name in _builders else next(iter(owners), None)
        if owner not in (None, definition(builder)):
            raise GraphError(f"The graph name {name!r} is taken by {owner}. Choose another.")
        _builders[name] = builder
        return builder

    return decorate


def list_graphs() -> list[str]:
    """The names that `graph` knows.

    >>> "image_classification" in sp.list_graphs()
    True
    """
    return sorted({*_builders, *entry_points(group=_GROUP).names})


def graph(name: str, urls: Any, **options: Any) -> Pipe:
    """Build a named graph on these shards. The result is an ordinary pipe."""
    builder, known = find_graph(name), options_of(name)
    takes_any = any(option.kind is option.VAR_KEYWORD for option in known.values())
    unknown = [option for option in options if option not in known and not takes_any]
    problem = unknown and f"it has no option {unknown[0]!r}.{suggestion(unknown[0], known)}"
    try:
        inspect.signature(builder).bind(urls, **options)
    except TypeError as error:
        problem = problem or f"{error}."
    if problem:
        raise GraphError(f"Graph {name!r}: {problem} Its options: {', '.join(known)}.")
    for option, value in options.items():
        if option in known and isinstance(known[option].default, bool) and isinstance(value, str):
            raise GraphError(f"Graph {name!r}: {option} must be True or False, not the text {value!r}.")
    # A ported pipe has torchdata's stages under some of the names that the builder uses.
    pipe = builder(as_class(Pipe, urls) if isinstance(urls, Pipe) else urls, **options)
    if not isinstance(pipe, Pipe):
        raise GraphError(f"Graph {name!r} returned {type(pipe).__name__}, not a pipe.")
    return pipe if options.get("train", True) else for_evaluation(pipe)


def options_of(name: str) -> dict[str, inspect.Parameter]:
    """A graph's options by name. A parameter `**reading` stands for the options of the graph `samples`."""
    own = dict(list(inspect.signature(find_graph(name)).parameters.items())[1:])
    if "reading" in own and own["reading"].kind is inspect.Parameter.VAR_KEYWORD and name != "samples":
        del own["reading"]
        own |= {key: option for key, option in options_of("samples").items() if key not in own}
    return own


def find_graph(name: str) -> Callable[..., Pipe]:
    if name in _builders:
        return _builders[name]
    for point in entry_points(group=_GROUP, name=name):
        return point.load()  # type: ignore[no-any-return]
    known = list_graphs()
    raise GraphError(f"No graph is named {name!r}.{suggestion(name, known)} Known: {', '.join(known)}.")
