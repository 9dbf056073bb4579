"""Feed PyTorch from WebDataset tar shards, with exact epochs and exact resume."""

from shardpipes import _registered, testing  # noqa: F401
from shardpipes._codecs.audio import Audio
from shardpipes._core.graphs import graph, list_graphs, register_graph
from shardpipes._core.pipe import Pipe
from shardpipes._core.skipping import OnError, Skip
from shardpipes._display.profile import Profile
from shardpipes._display.topology import DryRun
from shardpipes._errors import GraphError, PipeError, SampleError, ShardError, StateError, WorkerError
from shardpipes._loader.loader import DataLoader2
from shardpipes._services.cluster.service import RayReadingService
from shardpipes._services.distributed import DistributedReadingService, SequentialReadingService
from shardpipes._services.inprocess import InProcessReadingService
from shardpipes._services.interface import ReadingServiceInterface
from shardpipes._services.multiprocess import MultiProcessingReadingService
from shardpipes._services.seeds import SeedGenerator
from shardpipes._services.threaded import ThreadedReadingService
from shardpipes._stages.composing import functional_datapipe
from shardpipes._stages.decoding import register_codec
from shardpipes._stages.iterables import from_iterable
from shardpipes._stages.mixing import mix
from shardpipes._stages.shards import list_shards
from shardpipes._writing.shard_writer import ShardWriter
from shardpipes._writing.tar_writer import TarWriter

__all__ = [
    "Audio",
    "DataLoader2",
    "DistributedReadingService",
    "DryRun",
    "GraphError",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "OnError",
    "Pipe",
    "PipeError",
    "Profile",
    "RayReadingService",
    "ReadingServiceInterface",
    "SampleError",
    "SeedGenerator",
    "SequentialReadingService",
    "ShardError",
    "ShardWriter",
    "Skip",
    "StateError",
    "TarWriter",
    "ThreadedReadingService",
    "WorkerError",
    "from_iterable",
    "functional_datapipe",
    "graph",
    "list_graphs",
    "list_shards",
    "mix",
    "register_codec",
    "register_graph",
    "testing",
]

# Tracebacks and pickles name these by their public home, so the private modules are free to move.
for _public in (GraphError, PipeError, SampleError, ShardError, StateError, WorkerError):
    _public.__module__ = __name__
