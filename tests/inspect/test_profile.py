"""Each delay here is many times all other work, so that a busy machine gives the same verdict."""

import gc
import json
import time

import pytest

import shardpipes as sp
from support import command, loader, number, ranked, samples

SERVICES = {
    "in process": sp.InProcessReadingService,
    "threads": lambda: sp.ThreadedReadingService(2),
    "processes": lambda: sp.MultiProcessingReadingService(2),
}


@pytest.fixture(autouse=True)
def no_garbage_collection():
    """A full collection of all that the suite has imported can take as long as the delays do."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=SERVICES)
def service(request):
    return SERVICES[request.param]()


def slow(item):
    time.sleep(0.15)
    return item


def slowly(items):
    return map(slow, items)


def test_a_slow_stage_is_named_among_those_fused_with_it(numbered, service):
    pipe = samples(numbered).decode().map(slow).map(number).batch(2).collate()
    found = pipe.profile(reading_service=service)
    assert found["bottleneck"] == "map(slow)"
    assert found["advice"].startswith("map(slow) is the bottleneck")
    stages = {stage["stage"]: stage for stage in found["stages"]}
    assert [stages[name]["items"] for name in ("decode", "map(slow)", "batch", "collate")] == [23, 23, 12, 12]
    assert stages["map(slow)"]["seconds"] >= 23 * 0.15
    assert found["bytes_read"] == sum(len(sample["cls"] + sample["txt"]) for sample in samples(numbered))


def test_a_slow_stage_in_the_planner_is_not_given_more_workers(numbered, service):
    found = samples(numbered).compose(slowly).map(number).profile(reading_service=service)
    assert found["bottleneck"] == "compose(slowly)"
    assert "more workers will not help" in found["advice"]


def test_a_slow_store_is_named(numbered, web, service):
    web.folder, web.fault = numbered, lambda request: time.sleep(1)
    found = samples(f"{web.url}/{{000..004}}.tar").decode().batch(2).profile(reading_service=service)
    assert found["bottleneck"] == "store"
    assert "cache_dir" in found["advice"]
    assert found["bytes_downloaded"] == sum(path.stat().st_size for path in numbered.glob("*.tar"))


def test_retries_are_counted(numbered, web, service):
    web.folder, faults = numbered, [503, 503]
    pipe = samples(f"{web.url}/000.tar").map(number)
    web.fault = lambda request: faults.pop() if faults else None
    found = pipe.profile(reading_service=service)
    assert (found["items"], found["retries"]) == (7, 2)


def test_a_slow_consumer_is_named(numbered, service):
    with sp.DataLoader2(samples(numbered).decode().batch(2), reading_service=service) as running:
        for _ in running:
            time.sleep(0.2)
        assert running.stats()["bottleneck"] == "consumer"


@pytest.mark.parametrize("workers", [0, 2])
def test_items_are_counted_exactly_though_few_are_timed(workers):
    pipe = sp.from_iterable(range(20_001)).detshuffle(9).filter(lambda x: x % 2, seed=False).batch(100)
    with loader(pipe, workers) as running:
        for _ in range(2):
            list(running)
            counts = [stage["items"] for stage in running.stats()["stages"] if stage["stage"][0] != "("]
            assert counts == [20_001, 20_001, 20_001, 100]


def test_skips_and_padding_are_counted_and_all_is_json():
    pipe = sp.from_iterable(range(5)).sharding_filter().with_length(3)
    assert sp.DataLoader2(pipe).stats()["bottleneck"] is None
    padded = ranked(sp.from_iterable(range(5)).sharding_filter(), 1, 2, uneven="pad")
    assert (len(list(padded)), padded.stats()["padding"]) == (3, 1)
    found = sp.from_iterable("1a2").map(int, on_error="skip").profile()
    assert (found["stages"][-1]["stage"], found["stages"][-1]["skipped"]) == ("map(int)", 1)
    assert json.loads(json.dumps(found)) == found


def test_the_command_prints_the_profile(pictures):
    text = command("run", "image_classification", pictures, "--batch-size", 4, "--profile").stdout
    assert "decode_random_crop  " in text
    assert "is the bottleneck" in text


def test_a_profile_of_one_of_several_ranks():
    service = sp.DistributedReadingService(rank=1, world_size=3)
    assert sp.from_iterable(range(12)).sharding_filter().profile(None, reading_service=service)["items"] == 4
