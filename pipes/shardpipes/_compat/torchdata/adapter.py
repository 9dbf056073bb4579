"""Running the built-in services under torchdata's `DataLoader2`, which knows no epochs, ranks or positions.

Importing this module also fills in `Datapipes`, through which the lower layers handle torch datapipes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardpipes._compat.torchdata.datapipe_graph import checked_datapipe, refuse_unsplit, shard_by_rank
from shardpipes._compat.torchdata.datapipes import datapipe_as_pipe
from shardpipes._compat.torchdata.exported import exported
from shardpipes._errors import GraphError
from shardpipes._exec.services.base import BuiltInService
from shardpipes._exec.services.datapipe_support import Datapipes
from shardpipes._exec.services.interface import Graph
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._graph.pipe import Pipe
from shardpipes._loader.loader import Loader
from shardpipes._loader.position import LoaderPosition
from shardpipes._loader.schedule import PassSchedule
from shardpipes._loader.service_session import ServiceSession, as_pipe, checked_graph


class _HostedSession(ServiceSession):
    """A session that leaves the service's public methods alone, because torchdata's loader calls them."""

    def begin(self, start: object) -> Pipe:
        if self._served is None:
            self._served = as_pipe(self._initialize())
        return self._served  # type: ignore[no-any-return]

    def end(self) -> None:
        pass

    def _serve(self, graph: Graph) -> Graph:
        assert isinstance(self.service, BuiltInService)
        return self.service._serve(graph)


class TorchdataAdapter:
    """What a built-in service gives torchdata's loader to iterate, with a loader of ours inside.

    Each pass is epoch 0 of a seed that is drawn from the seed generator of torchdata's loader.
    """

    def __init__(self, service: BuiltInService, graph: Graph) -> None:
        if isinstance(graph, TorchdataAdapter):
            raise GraphError(
                "Combine shardpipes' services with sp.SequentialReadingService, not torchdata's."
            )
        session = _HostedSession(checked_graph(graph, "The reading service was given"), service)
        self._loader = Loader(session, PassSchedule(0))
        self._resuming = False
        session.begin(None)

    def begin(self, seed_generator: SeedGenerator) -> None:
        """Choose the seed of the next pass, unless that pass continues from a restored state."""
        schedule, ranks = self._loader.schedule, self._loader.session.ranks
        self._loader.end_pass("the loader has made a newer one")
        if self._resuming:  # the generator has been restored too, and has drawn this pass's seed
            self._resuming = False
            return
        seeds = [seed_generator.generate_shared_seed()]
        if ranks.group is not None:  # a loader that was not seeded has another generator on each rank
            dist.broadcast_object_list(seeds, dist.get_global_rank(ranks.group, 0), ranks.group)
        schedule.restore(LoaderPosition(seeds[0], 0))

    def checkpoint(self) -> bytes:
        return json.dumps(self._loader.save()).encode()

    def restore(self, state: bytes) -> None:
        saved = json.loads(state)
        self._loader.load(saved)
        self._resuming = not saved["finished"]

    def __iter__(self) -> Iterator[Any]:
        return self._loader.new_pass()


Datapipes.checked = checked_datapipe
Datapipes.to_pipe = datapipe_as_pipe
Datapipes.from_pipe = exported
Datapipes.shard_by_rank = shard_by_rank
Datapipes.refuse_unsplit = refuse_unsplit
Datapipes.make_adapter = TorchdataAdapter
