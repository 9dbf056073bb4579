"""Feed PyTorch from WebDataset tar shards, with exact epochs and exact resume."""

from shardpipes import _registered, testing  # noqa: F401
from shardpipes._codecs.audio import Audio
from shardpipes._codecs.images import decode_image
from shardpipes._compat.iterables import from_iterable
from shardpipes._errors import GraphError, PipeError, SampleError, ShardError, StateError, WorkerError
from shardpipes._exec.ray.service import RayReadingService
from shardpipes._exec.services.distributed import DistributedReadingService, SequentialReadingService
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._exec.services.threaded import ThreadedReadingService
from shardpipes._graph.named_graphs import graph, list_graphs, register_graph
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.skip_policy import OnError, Skip
from shardpipes._inspect.describe import describe
from shardpipes._inspect.dry_run_view import DryRun
from shardpipes._loader.dataloader import DataLoader2
from shardpipes._loader.profile_view import Profile
from shardpipes._loader.random_access import open_dataset
from shardpipes._order.schedule import Schedule
from shardpipes._sources.list_shards import list_shards
from shardpipes._sources.mix import mix
from shardpipes._streams.compose import functional_datapipe
from shardpipes._transforms.decode import register_codec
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
    "Schedule",
    "SeedGenerator",
    "SequentialReadingService",
    "ShardError",
    "ShardWriter",
    "Skip",
    "StateError",
    "TarWriter",
    "ThreadedReadingService",
    "WorkerError",
    "decode_image",
    "describe",
    "from_iterable",
    "functional_datapipe",
    "graph",
    "list_graphs",
    "list_shards",
    "mix",
    "open_dataset",
    "register_codec",
    "register_graph",
    "testing",
]

# Tracebacks and pickles name these by their public home, so the private modules are free to move.
for _public in (GraphError, PipeError, SampleError, ShardError, StateError, WorkerError, Profile, Skip):
    _public.__module__ = __name__
