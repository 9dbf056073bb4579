"""What ported programs gain, and how they work with loaders."""

import copy
import gzip
import hashlib
import importlib
import io
import json
import pickle
import random
import threading
from collections import Counter

import filelock
import pytest
import torch
import torch.utils.data
from torch.utils.data import DataLoader
from torch.utils.data.datapipes import iter as torch_datapipes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from shardpipes import dataloader2
from shardpipes.datapipes import functional_datapipe
from shardpipes.datapipes.iter import (
    FileLister,
    FileOpener,
    HttpReader,
    IterableWrapper,
    IterDataPipe,
    SampleMultiplexer,
    Shuffler,
)
from shardpipes.datapipes.utils import StreamWrapper
from support import ROOT, bulky_members, epochs, loader, ranked, tar_bytes, torchrun, until_error, write_tar

NUMBERS = list(range(40))


def numbers_in(samples):
    return [int(sample[".cls"].read()) for sample in samples]


def samples_of(names):
    return FileOpener(names, mode="b").load_from_tar().webdataset()


@pytest.mark.parametrize("listing", [lambda folder: FileLister(str(folder), "*.tar"), sp.list_shards])
def test_ranks_get_whole_samples_and_each_once(numbered, listing):
    pipe = samples_of(listing(numbered).shuffle().sharding_filter())
    samples = [sample for rank in range(3) for sample in ranked(pipe, rank, 3)]
    assert {tuple(sample) for sample in samples} == {("__key__", ".cls", ".txt")}
    assert sorted(numbers_in(samples)) == list(range(23))


def test_an_epoch_goes_on_with_another_number_of_ranks(numbered):
    pipe = samples_of(FileLister(str(numbered)).shuffle().sharding_filter()).shuffle(buffer_size=3)
    loaders = [ranked(pipe, rank, 2) for rank in range(2)]
    given = [next(iter(one)) for one in loaders]
    for rank in range(3):
        resized = ranked(pipe, rank, 3)
        resized.load_state_dict([one.state_dict() for one in loaders])
        given += resized
    assert sorted(numbers_in(given)) == list(range(23))


def test_tars_behind_a_plain_opener_are_read_by_name(numbered):
    opened = FileLister(str(numbered)).open_files("b")
    assert "open_files" not in opened.shuffle().sharding_filter().load_from_tar().explain()
    assert "open_files" in opened.map(tuple).load_from_tar().explain()


def test_samples_stay_references_until_their_batch(numbered):
    batches = samples_of(FileLister(str(numbered))).shuffle(buffer_size=5).map(len).batch(4)
    plan = batches.explain(sp.MultiProcessingReadingService(1))
    assert plan.index("detshuffle") < plan.index("webdataset > map(len) > batch")


def test_a_run_goes_on_with_another_batch_size_and_excluded_keys(numbered):
    samples = samples_of(sorted(map(str, numbered.glob("*.tar")))).shuffle(buffer_size=5)
    first = sp.DataLoader2(samples.batch(4))
    given = numbers_in(next(iter(first)))
    resumed = sp.DataLoader2(samples.exclude(["00022"]).batch(3), on_change="continue")
    resumed.load_state_dict(first.state_dict())
    assert sorted(given + [number for batch in resumed for number in numbers_in(batch)]) == list(range(22))


def test_a_filter_of_paths_reads_no_member(numbered):
    members = FileLister(str(numbered)).open_files("b").load_from_tar()
    assert "filtering of unread samples" in members.filter(lambda member: "cls" in member[0]).explain()
    even = members.filter(bool).webdataset().filter(lambda sample: int(sample[".cls"].read()) % 2 == 0)
    assert numbers_in(even) == list(range(0, 23, 2))


def test_a_large_download_is_retried_and_resumed(web):
    write_tar(web.folder / "a.tar", bulky_members(range(200)))
    faults = iter([503, "drop"])
    web.fault = lambda request: next(faults, None) if request.method == "GET" else None
    pipe = HttpReader(IterableWrapper([f"{web.url}/a.tar"])).load_from_tar().webdataset()
    with loader(pipe.shuffle(buffer_size=20), 2) as running:
        assert sorted(numbers_in(running)) == list(range(200))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_truncated_tar_raises_after_its_whole_members(tmp_path, compress):
    content = tar_bytes([("0.cls", b"0"), ("1.cls", b"1" * 2000)])
    (tmp_path / "a.tar").write_bytes(compress(content[:2000]))
    members, error = until_error(FileLister(str(tmp_path)).open_files("b").load_from_tar())
    assert [stream.read() for _, stream in members] == [b"0"]
    assert (error.stage, error.url) == ("load_from_tar", str(tmp_path / "a.tar"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("route", ["a stream", "a stream that cannot seek", "decompress"])
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda tar: tar[:1024], "header at byte 1024"),
        (lambda tar: tar[:1100], "header at byte 1024"),
        (lambda tar: tar[:1024] + b"?" + tar[1025:], "header at byte 1024"),
        (lambda tar: tar[:1024] + bytes(1024) + tar, "goes on after the end"),
    ],
    ids=["cut ahead of a header", "cut within a header", "a wrong checksum", "a second archive"],
)
def test_a_damaged_tar_from_any_stream_raises(tmp_path, compress, route, damage, problem):
    def without_seek(pair):
        stream = io.BytesIO(pair[1].read())
        stream.seekable = lambda: False
        return pair[0], stream

    opened = FileLister(str(tmp_path)).open_files("b")
    streams = {
        "a stream": opened.map(tuple),
        "a stream that cannot seek": opened.map(without_seek),
        "decompress": opened.decompress(),
    }
    pipe, content = streams[route].load_from_tar(), tar_bytes([("0.cls", b"0"), ("1.txt", b"")])
    (tmp_path / "a.tar").write_bytes(compress(content))
    assert [stream.read() for _, stream in pipe] == [b"0", b""]

    (tmp_path / "a.tar").write_bytes(compress(damage(content)))
    members, error = until_error(pipe)
    assert [stream.read() for _, stream in members] == [b"0"]
    assert (error.stage, error.url) == ("load_from_tar", str(tmp_path / "a.tar"))
    assert problem in str(error)


@pytest.mark.parametrize("mode", ["a", "ab", "x", "r+"])
def test_a_mode_that_would_keep_a_files_content_is_refused(mode):
    pairs = IterableWrapper([("a.txt", "text")])
    with pytest.raises(sp.GraphError, match="stage save_to_disk: it always replaces a whole file"):
        pairs.save_to_disk(mode)
    with pytest.raises(sp.GraphError, match="stage save_by_fsspec: it always replaces a whole file"):
        pairs.save_by_fsspec(mode)
    with pytest.raises(sp.GraphError, match="stage end_caching: it always replaces a whole file"):
        pairs.on_disk_cache().end_caching(mode)


def test_a_resume_notices_other_files_and_other_lines(tmp_path):
    (tmp_path / "b.txt").write_text("1\n2\n3\n")
    running = sp.DataLoader2(FileLister(str(tmp_path)).open_files().readlines())
    next(iter(running))
    state = running.state_dict()
    (tmp_path / "b.txt").write_text("0\n1\n2\n3\n")
    running.load_state_dict(state)
    with pytest.raises(sp.StateError, match="stage readlines"):
        list(running)


def test_a_stream_keeps_its_position_in_another_process(tmp_path):
    (tmp_path / "a").write_bytes(b"headbody")
    pipe = FileLister(str(tmp_path)).open_files("b").map(lambda pair: (pair[1].read(4), pair[1]))
    [[(head, stream)]] = epochs(pipe, 1, workers=1)
    assert (head, stream.read()) == (b"head", b"body")
    assert isinstance(stream, StreamWrapper)


def test_branches_of_a_fork_get_the_same_random_values():
    one, other = IterableWrapper(NUMBERS).shuffle().map(lambda n: n + random.random()).fork(2)
    pairs = list(one.zip(other))
    assert [first for first, _ in pairs] == [second for _, second in pairs]
    assert sorted(int(first) for first, _ in pairs) == NUMBERS


def test_a_random_demux_sends_each_item_one_way():
    heads, tails = IterableWrapper(NUMBERS).demux(2, lambda _: random.randrange(2))
    assert sorted(heads.concat(tails)) == sorted([*heads, *tails]) == NUMBERS


@pytest.mark.parametrize("read", [iter, sp.DataLoader2, lambda pipe: DataLoader(pipe, batch_size=None)])
def test_branches_that_are_read_side_by_side_agree_in_every_epoch(read):
    images, others = IterableWrapper([(n, (n, n)) for n in NUMBERS]).shuffle().unzip(2)
    branches = [images, *others.unzip(2)]
    loaders = branches if read is iter else [read(branch) for branch in branches]
    first, second = (list(zip(*loaders, strict=True)) for _ in range(2))
    assert sorted(first) == sorted(second) == [(n, n, n) for n in NUMBERS]
    assert first != second


def test_two_ranks_under_torchrun(tmp_path):
    result = torchrun(2, ROOT / "tests/compat/jobs/ported.py", tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["seed"] == second["seed"] == 2**63 + 5
    assert (first["with a loader"], second["with a loader"]) == ([0, 2, 4], [1, 3, 5])
    assert (first["bare"], second["bare"]) == ([0, 2, 4], [1, 3, 5])
    for epoch in range(3):  # the last one has had no set_epoch
        assert sorted(first["epochs"][epoch] + second["epochs"][epoch]) == NUMBERS
    assert len(set(map(tuple, first["epochs"]))) == 3


def test_sample_multiplexer_keeps_the_proportions():
    mixed = SampleMultiplexer({IterableWrapper("a").cycle(): 0.75, IterableWrapper("b").cycle(): 0.25})
    assert Counter(mixed.header(100)) == {"a": 75, "b": 25}


def test_threadpool_map_runs_its_calls_side_by_side():
    barrier = threading.Barrier(3, timeout=60)
    assert sorted(IterableWrapper("abc").threadpool_map(lambda _: barrier.wait(), max_workers=3)) == [0, 1, 2]


def test_a_split_after_a_shuffle_is_refused():
    with pytest.raises(sp.GraphError, match="overlap"):
        list(IterableWrapper(NUMBERS).shuffle().random_split({"a": 1, "b": 1}, 0)[0])


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda pipe: pipe.readlines(), "stage readlines.*Put an opener"),
        (lambda pipe: pipe.webdataset(), "stage webdataset.*Put an opener"),
        (lambda pipe: pipe.open_files(), "names of files, but gets int"),
        (lambda pipe: pipe.add_index(), "works on dicts"),
        (lambda pipe: pipe.unbatch(), "unbatch_level"),
        (lambda pipe: pipe.demux(2, abs)[0], "has returned 2, not a number below 2"),
        (lambda pipe: pipe.random_split({"a": 1}, 0, 2, "a"), "more items than total_length"),
        (lambda pipe: pipe.zip_with_iter(IterableWrapper([0]), abs), "no item with the key 1"),
        (lambda pipe: pipe.zip_with_map({0: 0}, abs), "no item with the key 1"),
        (lambda pipe: pipe.on_disk_cache(), "needs .end_caching"),
        (lambda pipe: pipe.end_caching(), "needs .on_disk_cache"),
        (lambda pipe: pipe.map(abs, output_col=1), "needs an input_col"),
        (lambda pipe: pipe.groupby(abs, group_size=5, buffer_size=2), "sizes must satisfy"),
        (lambda pipe: pipe.map(lambda n: ("a", b"")).check_hash({"a": "0"}), "hash_dict says 0"),
        (lambda pipe: pipe.map(lambda n: "/no/such/folder").list_files(), "No such file"),
    ],
)
@pytest.mark.filterwarnings("ignore:/no/such/folder")
def test_bad_input_gets_a_clear_error(stage, message):
    with pytest.raises(sp.PipeError, match=message):
        list(stage(IterableWrapper(range(3))))


class TestOnDiskCache:
    def cached(self, web, folder, **options):
        (web.folder / "a.txt").write_bytes(b"content")
        urls = IterableWrapper([f"{web.url}/a.txt"]).on_disk_cache(lambda _: f"{folder}/a.txt", **options)
        return urls.read_from_http().end_caching(same_filepath_fn=True)

    def test_a_file_is_downloaded_once_and_again_if_it_is_damaged(self, web, tmp_path):
        path = tmp_path / "cache" / "a.txt"
        pipe = self.cached(web, path.parent, hash_dict={str(path): hashlib.sha256(b"content").hexdigest()})
        assert epochs(pipe) == [[str(path)]] * 2
        assert (len(web.requests), list(path.parent.iterdir())) == (1, [path])
        path.write_bytes(b"damaged")
        assert (list(pipe), path.read_bytes()) == ([str(path)], b"content")

    def test_a_download_that_breaks_off_leaves_no_file(self, web, tmp_path):
        pipe, web.fault = self.cached(web, tmp_path / "cache"), lambda request: "drop"
        with pytest.raises(sp.SampleError, match="end_caching"):
            list(pipe)
        assert not (tmp_path / "cache" / "a.txt").exists()

    def test_a_folder_that_was_left_half_filled_is_filled_again(self, tmp_path):
        failures = [OSError("the disk is full")]

        def contents(name):
            if name == "b" and failures:
                raise failures.pop()
            return f"{tmp_path}/out/{name}", name

        pipe = IterableWrapper(["ab"]).on_disk_cache(lambda _: f"{tmp_path}/out").flatmap().map(contents)
        with pytest.raises(sp.SampleError, match="the disk is full"):
            list(pipe.end_caching("wt"))
        assert epochs(pipe.end_caching("wt")) == [[f"{tmp_path}/out/a", f"{tmp_path}/out/b"]] * 2

    def test_cache_timeout_limits_the_wait_for_another_process(self, web, tmp_path):
        pipe = self.cached(web, tmp_path / "cache").map(str)
        with (
            filelock.FileLock(tmp_path / "cache" / ".a.txt.lock"),
            pytest.raises(sp.SampleError, match="0.01 s"),
        ):
            list(sp.DataLoader2(pipe, dataloader2.CacheTimeout(0.01)))


class TestOtherLoops:
    def test_each_bare_pass_is_shuffled_anew_by_torchs_seed(self):
        pipe = IterableWrapper(NUMBERS).shuffle()
        torch.manual_seed(1)
        first, second = list(pipe), list(pipe)
        torch.manual_seed(1)
        assert list(pipe) == first != second
        assert list(pipe.set_seed(7).map(abs)) == list(pipe.set_seed(7)) != list(pipe)

    @pytest.mark.parametrize(
        "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
    )
    @pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: Doubled(pipe)], ids=["ported", "own"])
    def test_torchs_loader_shuffles_each_epoch_and_gives_each_item_once(self, options, wrap):
        pipe = wrap(IterableWrapper(NUMBERS).shuffle().sharding_filter())
        running = DataLoader(pipe, batch_size=None, shuffle=True, **options)
        first, second = list(running), list(running)
        assert first != second
        assert sorted(first) == sorted(second) == sorted(pipe)
        assert len(set(first)) == len(NUMBERS)

    def test_shuffles_are_turned_off_and_on(self):
        pipe = Shuffler(IterableWrapper(NUMBERS)).set_shuffle(False).batch(8).in_batch_shuffle().unbatch()
        assert list(sp.DataLoader2(pipe, dataloader2.Shuffle(False))) == NUMBERS
        assert sorted(list(sp.DataLoader2(pipe))[:8]) == NUMBERS[:8]
        assert sorted(list(sp.DataLoader2(pipe, dataloader2.Shuffle(True)))[:8]) != NUMBERS[:8]
        assert list(DataLoader(pipe, batch_size=None, shuffle=False)) == NUMBERS
        with pytest.warns(UserWarning, match="one is added"):
            assert list(sp.DataLoader2(IterableWrapper(NUMBERS), dataloader2.Shuffle())) != NUMBERS

    def test_one_of_torchs_datapipes_may_read_a_ported_pipe(self):
        pipe = torch_datapipes.Mapper(IterableWrapper(NUMBERS).shuffle().sharding_filter(), abs)
        given = [number for rank in range(2) for number in ranked(pipe, rank, 2, workers=2)]
        assert sorted(given) == NUMBERS

    def test_the_stateful_loader_is_refused(self):
        with pytest.raises(sp.GraphError, match="would resume this datapipe in another order"):
            iter(StatefulDataLoader(IterableWrapper(NUMBERS).shuffle()))

    def test_fullsync_ends_all_ranks_with_the_shortest(self):
        pipe = IterableWrapper(range(7)).sharding_filter().fullsync()
        assert [list(ranked(pipe, rank, 2, uneven="pad")) for rank in range(2)] == [[0, 2, 4], [1, 3, 5]]

    @pytest.mark.parametrize("read", [iter, sp.DataLoader2])
    def test_pin_memory_asks_the_loader_to_pin(self, read):
        pipe = IterableWrapper([torch.ones(2)]).pin_memory()
        if torch.accelerator.is_available():
            assert [batch.is_pinned() for batch in read(pipe)] == [True]
        else:
            with pytest.warns(UserWarning, match="there is no accelerator"):
                assert [batch.tolist() for batch in read(pipe)] == [[1, 1]]


@functional_datapipe("doubled_numbers")
class Doubled(IterDataPipe):
    def __init__(self, source):
        self.source = source
        self.held = []

    def __iter__(self):
        for number in self.source:
            self.held.append(number)
            yield 2 * self.held.pop()


@torch.utils.data.functional_datapipe("halved_numbers")
class Halved(torch.utils.data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (number // 2 for number in self.source)


class TestOwnDatapipes:
    def test_they_are_part_of_the_graph(self):
        pipe = Doubled(Doubled(IterableWrapper(NUMBERS).shuffle().sharding_filter())).halved_numbers()
        assert sorted(number for rank in range(2) for number in ranked(pipe, rank, 2, 2)) == list(
            range(0, 80, 2)
        )
        sp.testing.assert_resumable(pipe)

    def test_a_loader_takes_one_as_it_is(self):
        pipe = Doubled(IterableWrapper(NUMBERS).shuffle())
        assert epochs(pipe, workers=2) == epochs(pipe) == epochs(pipe.map(abs))

    def test_both_branches_of_a_fork_can_read_one(self):
        one, other = IterableWrapper(range(3)).doubled_numbers().fork(2)
        assert list(pickle.loads(pickle.dumps(one.zip(other)))) == [(0, 0), (2, 2), (4, 4)]

    def test_one_that_splits_itself_among_workers_loses_nothing(self):
        class ByWorker(IterDataPipe):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                yield from NUMBERS if worker is None else NUMBERS[worker.id :: worker.num_workers]

        assert list(DataLoader(ByWorker().map(abs), batch_size=None, num_workers=2)) == NUMBERS

    def test_a_name_cannot_be_taken_twice(self):
        for name in ("map", "doubled_numbers"):
            with pytest.raises(sp.GraphError, match="is taken"):
                functional_datapipe(name)(Halved)


def test_ported_and_plain_stages_mix(pictures):
    names = FileLister(str(pictures))
    assert list(names.load_tar().group_by_key().decode().to_tuple("cls").enumerate().header(1)) == [(0, (0,))]
    images, labels = next(iter(sp.graph("image_classification", names, batch_size=4, image_size=8)))
    assert (images.shape, labels.shape) == ((4, 3, 8, 8), (4,))


@pytest.mark.parametrize(
    ("with_keywords", "plain"),
    [
        (lambda pipe: pipe.batch(batch_size=2, drop_last=True), lambda pipe: pipe.batch(2, True)),
        (lambda pipe: pipe.collate(collate_fn=sum), lambda pipe: pipe.collate(sum)),
        (lambda pipe: pipe.filter(filter_fn=all), lambda pipe: pipe.filter(all)),
        (lambda pipe: pipe.filter(bool, input_col=0), lambda pipe: pipe.filter(all)),
        (lambda pipe: pipe.map(str, input_col=0), lambda pipe: pipe.map(lambda row: [str(row[0]), row[1]])),
        (lambda pipe: pipe.flatmap(range, input_col=0), lambda pipe: pipe.flatmap(lambda row: range(row[0]))),
        (lambda pipe: pipe.header(limit=2), lambda pipe: pipe.header(2)),
        (lambda pipe: pipe.map_batches(list, batch_size=2), lambda pipe: pipe.map_batches(list, 2)),
        (lambda pipe: pipe.unbatch(unbatch_level=1), lambda pipe: pipe.unbatch()),
        (lambda pipe: pipe.shuffle(3, unbatch_level=1), lambda pipe: pipe.unbatch().shuffle(3)),
        (lambda pipe: pipe.sharding_filter(sharding_group_filter=None), lambda pipe: pipe.sharding_filter()),
        (lambda pipe: pipe.in_memory_cache(size=None), lambda pipe: pipe.in_memory_cache()),
    ],
)
def test_plain_pipes_take_torchdatas_keywords(with_keywords, plain):
    pipe = sp.from_iterable([[n, n + 1] for n in range(5)])
    assert type(with_keywords(pipe)) is sp.Pipe
    assert list(with_keywords(pipe)) == list(plain(pipe))


def test_a_plain_pipe_says_how_to_get_a_ported_stage():
    with pytest.raises(AttributeError, match=r"IterableWrapper\(pipe\).enumerate"):
        sp.from_iterable([]).enumerate()


class TestDataloader2Names:
    def test_a_graph_is_seeded_alike_up_to_its_split(self):
        def orders(rank):
            before = torch_datapipes.IterableWrapper(NUMBERS).shuffle()
            after = before.sharding_filter().shuffle()
            seeds = dataloader2.SeedGenerator(3).spawn(rank)
            for pipe in (before, after):
                dataloader2.set_graph_random_seed(after, copy.copy(seeds))
                yield list(pipe)

        (first_before, first_after), (second_before, second_after) = orders(0), orders(1)
        assert first_before == second_before != NUMBERS
        assert first_after != second_after

    @pytest.mark.parametrize(
        ("module", "name"), [("adapter", "Shuffle"), ("graph", "find_dps"), ("random", "SeedGenerator")]
    )
    def test_torchdatas_modules_are_there(self, module, name):
        assert getattr(importlib.import_module(f"shardpipes.dataloader2.{module}"), name) is getattr(
            dataloader2, name
        )

    def test_a_ported_pipe_is_seeded(self):
        pipe = IterableWrapper(NUMBERS).shuffle()
        orders = [
            list(dataloader2.set_graph_random_seed(pipe, dataloader2.SeedGenerator(n))) for n in (1, 1, 2)
        ]
        assert orders[0] == orders[1] != orders[2]

    def test_stages_are_found_by_their_class_names(self):
        shuffled = IterableWrapper(NUMBERS).shuffle()
        graph = dataloader2.traverse_dps(shuffled.enumerate())
        assert dataloader2.find_dps(graph, Shuffler) == [shuffled]
        [(without, _)] = dataloader2.remove_dp(graph, shuffled).values()
        assert list(without.header(2)) == [(0, 0), (1, 1)]

    def test_the_attributes_of_a_service_take_effect(self):
        service, calls = dataloader2.MultiProcessingReadingService(0, "spawn", 3, 4), []
        assert (service.multiprocessing_context, service.worker_prefetch_cnt, service.main_prefetch_cnt) == (
            "spawn",
            3,
            4,
        )
        service.worker_init_fn = lambda pipe, worker: calls.append("init") or pipe
        service.worker_reset_fn = lambda pipe, worker, seeds: calls.append("reset") or pipe
        adapter = dataloader2.Shuffle(None)
        running = sp.DataLoader2(IterableWrapper([1]), adapter, service)
        assert (list(running), calls, running.datapipe_adapter_fns) == ([1], ["init", "reset"], [adapter])


def test_the_order_follows_torchs_seed_unless_the_loader_has_one():
    def order(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return list(sp.DataLoader2(IterableWrapper(NUMBERS).shuffle(), **options))

    assert order(1) == order(1) != order(2)
    assert order(1, seed=5) == order(2, seed=5)


def test_each_pass_gets_copies_of_the_wrapped_items():
    pipe = IterableWrapper([io.StringIO("text")]).map(lambda stream: stream.read())
    assert list(pipe) == list(pipe) == ["text"]


@pytest.mark.parametrize(
    "lose",
    [
        lambda: list(IterableWrapper([{"question": {"text": "q"}, "answer": {"text": "a"}}]).flatten()),
        lambda: list(IterableWrapper([(1, 2)]).slice([0, 5])),
        lambda: IterableWrapper([("a", 1), ("a", 2)]).to_map_datapipe()["a"],
    ],
)
def test_what_torchdata_loses_with_a_warning_is_an_error(lose):
    with pytest.raises(sp.PipeError):
        lose()
