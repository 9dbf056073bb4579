"""Each pass of the planner, by the plan that it produces."""

import dataclasses

import pytest

import shardpipes as sp
from shardpipes._exec.processes.job import IN_PROCESSES
from shardpipes._plan import choose
from shardpipes._plan.nodes import DownloadMode, Site, SplitMethod
from shardpipes._plan.place import IN_PROCESS, Target
from shardpipes._plan.planner import make_plan
from shardpipes._plan.validate import When
from support import samples

NUMBERS = sp.from_iterable(range(8))
ON_THREADS = Target(Site.TRAINER, Site.WORKER)
ON_RAY = Target(Site.TRAINER, Site.WORKER, workers_download=True)


def nodes(pipe, target=IN_PROCESSES):
    return list(make_plan(pipe, target).root.walk())


def steps(pipe, target=IN_PROCESS):
    return [node.title or node.stage.name for node in nodes(pipe, target)]


def step(pipe, start, target=IN_PROCESSES):
    [found] = [node for node in nodes(pipe, target) if node.title.startswith(start)]
    return found


def test_a_plan_cannot_be_changed_and_planning_leaves_the_pipe_alone():
    doubled = NUMBERS.map(abs)
    [program] = make_plan(doubled.filter(bool).batch(2)).programs
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.steps = ()
    with pytest.raises(dataclasses.FrozenInstanceError):
        make_plan(doubled).root.site = Site.WORKER
    assert steps(doubled) == ["from_iterable", "resize", "lanes", "map(abs)"]


# Validate


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (NUMBERS.sharding_filter().concat(NUMBERS.sharding_filter()), []),
        (NUMBERS.concat(NUMBERS).sharding_filter(), []),
        (NUMBERS.sharding_filter().zip(NUMBERS.cycle().replicate()), []),
        (NUMBERS.sharding_filter().zip(NUMBERS.cycle()), [(When.ON_SEVERAL_RANKS, "zip", sp.GraphError)]),
        (NUMBERS.sharding_filter().mux(NUMBERS).batch(2), [(When.ON_SEVERAL_RANKS, "mux", sp.GraphError)]),
        (NUMBERS.resample(4).concat(NUMBERS.resample(4)), []),
        (NUMBERS.resample(4).concat(NUMBERS.resample(4, seed=1)), []),
    ],
)
def test_problems_are_found_without_running_anything(pipe, expected):
    assert [(problem.when, problem.stage, problem.error) for problem in make_plan(pipe).problems] == expected


def test_stages_that_a_service_adds_are_validated_with_the_graph_that_they_follow():
    served = sp.ThreadedReadingService(1)._serve(NUMBERS.sharding_filter().mux(NUMBERS))
    assert [problem.stage for problem in make_plan(served.map(abs)).problems] == ["mux"]
    problems = [(one.when, one.stage, one.error) for one in make_plan(served.batch(2).map(len)).problems]
    assert problems == [
        (When.AFTER_A_RESIZE, "batch", sp.StateError),
        (When.ON_SEVERAL_RANKS, "mux", sp.GraphError),
    ]


# Split


@pytest.mark.parametrize(
    ("graph", "method"),
    [
        (lambda shards: shards.sharding_filter().load_tar(), SplitMethod.CUT_SHARDS),
        (lambda shards: shards.map(str).sharding_filter().cycle().load_tar(), SplitMethod.CUT_SHARDS),
        (lambda shards: shards.sharding_filter(), SplitMethod.DEAL_ITEMS),
        (lambda shards: shards.cycle().sharding_filter().load_tar(), SplitMethod.DEAL_ITEMS),
        (lambda shards: shards.sharding_filter().batch(2).unbatch().load_tar(), SplitMethod.DEAL_ITEMS),
        (lambda shards: shards.sharding_filter().compose(iter).load_tar(), SplitMethod.DEAL_ITEMS),
        (lambda shards: shards.load_tar().group_by_key().sharding_filter(), SplitMethod.DEAL_ITEMS),
    ],
)
def test_only_a_list_of_shards_on_its_way_to_a_reader_is_cut(numbered, graph, method):
    assert step(graph(sp.list_shards(numbered)), "sharding_filter").split is method


def test_a_resize_deals_ahead_of_the_last_stages_that_have_no_state():
    pipe = NUMBERS.detshuffle(2).map(abs).batch(2).batch(3).with_length(2)
    assert steps(pipe)[:5] == ["from_iterable", "detshuffle", "resize", "lanes", "batch"]
    assert nodes(pipe)[2].stage.batch_sizes == (3, 2)
    assert steps(NUMBERS.batch(2).unbatch())[-3:] == ["unbatch", "resize", "lanes"]


def test_lanes_are_dealt_after_the_last_stage_that_drops_items_and_ahead_of_one_that_counts_steps():
    assert steps(NUMBERS.filter(bool).batch(2))[1:] == ["resize", "filter(bool)", "lanes", "batch"]
    lanes = NUMBERS.sharding_filter(lanes=2)
    assert steps(lanes.header(3).batch(2).header(1))[2:] == ["header", "lanes", "batch", "header"]
    assert steps(lanes.batch(2).cycle().header(9))[2:] == ["cycle", "lanes", "batch", "header"]


def test_copies_in_another_loaders_workers_take_turns_ahead_of_the_work():
    assert steps(NUMBERS.map(abs).batch(2), Target(takes_turns=True))[2:] == [
        "batch",
        "turns",
        "map(abs) > batch",
    ]


# Fuse


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (NUMBERS.map(abs).map(str), ["map(abs) > map(str)"]),
        (NUMBERS.map(abs).batch(2).collate(), ["batch", "map(abs) > batch > collate"]),
        (NUMBERS.filter(bool).filter(abs).map(str), ["filter(bool) > filter(abs)", "map(str)"]),
        (NUMBERS.map(abs).filter(bool).batch(2), ["map(abs) > filter(bool)", "batch"]),
        (NUMBERS.map(abs, on_error="skip").batch(2).collate(), ["map(abs)", "batch", "collate"]),
        (NUMBERS.flatmap(range).batch(2), ["flatmap(range)", "batch"]),
        (NUMBERS.map_batches(list, 4).flatmap(range), ["map_batches(list)", "flatmap(range)"]),
        (NUMBERS.map(abs).header(2).map(str), ["map(abs)", "header", "map(str)"]),
    ],
)
def test_item_stages_are_fused_and_batch_moves_ahead_of_those_that_drop_nothing(pipe, expected):
    assert [title for title in steps(pipe)[1:] if title not in ("resize", "lanes")] == expected


def test_the_reader_is_fused_with_a_grouping_that_follows_it_directly(numbered):
    members = sp.list_shards(numbered).load_tar()
    assert steps(members.group_by_key())[1:-2] == ["load_tar, group_by_key"]
    assert steps(members.filter(bool).group_by_key())[1:-2] == ["load_tar", "filter(bool)", "group_by_key"]


# Place


@pytest.mark.parametrize(
    ("target", "ordering", "programs"),
    [
        (IN_PROCESS, Site.TRAINER, Site.TRAINER),
        (ON_THREADS, Site.TRAINER, Site.WORKER),
        (IN_PROCESSES, Site.PLANNER, Site.WORKER),
    ],
)
def test_programs_go_to_the_workers_and_all_else_stays_in_order(target, ordering, programs):
    sites = [node.site for node in nodes(NUMBERS.map(abs).detshuffle(2).map(str), target)]
    assert sites == [ordering, programs, ordering, ordering, ordering, programs]


def test_chunks_are_joined_by_the_planner_unless_more_work_follows():
    collated = NUMBERS.map(abs, on_error="skip").batch(2).collate()
    assert [step(pipe, "collate").site for pipe in (collated, collated.map(len))] == [
        Site.PLANNER,
        Site.WORKER,
    ]


def test_workers_also_load_the_references_that_reach_the_output(numbered):
    assert [program.only_loads for program in make_plan(samples(numbered), IN_PROCESSES).programs] == [True]
    assert make_plan(samples(numbered)).programs == make_plan(NUMBERS, IN_PROCESSES).programs == []


def test_remote_samples_are_downloaded_as_late_as_they_can_be(numbered, web):
    web.folder = numbered
    pipe = samples(f"{web.url}/000.tar").filter(bool).decode().detshuffle(2).map(len)

    def modes(pipe, target):
        return [node.download for node in nodes(pipe, target) if node.program]

    assert modes(pipe, IN_PROCESSES) == [DownloadMode.ON_DEMAND, DownloadMode.AHEAD, None]
    assert modes(pipe, ON_RAY) == [DownloadMode.BY_WORKERS, DownloadMode.BY_WORKERS, None]
    assert modes(samples(numbered).decode(), ON_RAY) == [None]


def test_workers_say_where_items_came_from_only_if_a_service_adds_stages():
    served = sp.ThreadedReadingService(1)._serve(NUMBERS)
    assert [nodes(pipe, IN_PROCESS)[0].needs_origins for pipe in (served, served.map(abs))] == [False, True]


# Choose


def test_an_index_and_the_vectorised_scan_need_the_usual_grouping(numbered):
    def chosen(index, key):
        reader = step(sp.list_shards(numbered, index=index).load_tar().group_by_key(key), "load_tar,")
        return reader.uses(choose.INDEXED), reader.uses("vectorised header scan")

    assert chosen(True, "first_dot") == (True, False)
    assert chosen(False, "first_dot") == (False, True)
    assert chosen(True, "last_dot") == (False, False)


def test_the_stage_that_keeps_a_batch_from_being_one_task_is_named(numbered):
    def obstacle(pipe):
        return step(pipe, "decode").fast_paths[choose.WHOLE_BATCHES]

    decoded = samples(numbered).decode()
    assert obstacle(decoded.map(len).batch(2)) is None
    assert obstacle(decoded.map(len, on_error="skip").batch(2)) is None
    assert obstacle(decoded.flatmap(list).batch(2)) == "flatmap(list) may give several items for one"
    assert obstacle(decoded.detshuffle(2).batch(2)) == "batch does not follow directly"


def test_only_a_filter_ahead_of_decoding_sees_unread_samples(numbered):
    assert step(samples(numbered).filter(bool).decode(), "filter").uses(choose.FILTERED_REFERENCES)
    assert not step(samples(numbered).decode().filter(bool), "decode").uses(choose.FILTERED_REFERENCES)


def test_shards_are_listed_lazily_unless_they_are_mixed_or_pass_through_a_function(numbered):
    shards = sp.list_shards(numbered)
    sources = [shards.cycle(9), shards.map(str), sp.mix([{"shard_path": str(numbered)}]).cycle(9)]
    splits = [step(source.sharding_filter().load_tar(), "sharding_filter") for source in sources]
    assert [split.uses(choose.LAZY_LISTING) for split in splits] == [True, False, False]
