import pytest

import shardpipes as sp
from support import loader


def inverse(x):
    return 1 / x


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_items_are_counted_and_logged_in_the_trainer(workers, caplog):
    with loader(sp.from_iterable([1, 0, 2, 0, 4]).map(inverse, on_error="skip").batch(2), workers) as running:
        assert list(running) == [[1, 0.5], [0.25]]
        assert running.stats()["skipped"] == {"map(inverse)": 2}
    assert [("key '1'" in line, "ZeroDivisionError" in line) for line in caplog.messages] == [
        (True, True),
        (False, True),
    ]


def test_too_many_failures_raise_after_all():
    values = [1, 0] * 100
    with pytest.raises(sp.SampleError, match="21 of 42 have failed, more than the 10%"):
        list(sp.from_iterable(values).map(inverse, on_error="skip"))
    assert list(sp.from_iterable(values).map(inverse, on_error=sp.Skip(share=0.5))) == [1] * 100


def test_a_pass_in_which_everything_fails_raises():
    with pytest.raises(sp.SampleError, match="nothing is left"):
        list(sp.from_iterable([0, 0]).map(inverse, on_error="skip"))


def test_a_missing_module_is_never_skipped():
    pipe = sp.from_iterable(["os", "no_such_module"]).map(__import__, on_error="skip")
    with pytest.raises(sp.SampleError, match="no_such_module"):
        list(pipe)


def test_an_endless_stream_that_drops_everything_raises():
    with pytest.raises(sp.SampleError, match="nothing passed"):
        sp.from_iterable(range(5)).cycle().filter(lambda x: False, seed=False).peek()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batched", [False, True])
def test_a_sample_that_cannot_be_decoded_says_what_to_do(workers, batched):
    pipe = sp.from_iterable([{"cls": b"1"}, {"cls": b"one"}]).decode()
    with pytest.raises(sp.SampleError, match='on_error="skip" drops them'):
        list(loader(pipe.batch(2) if batched else pipe, workers))


def test_a_missing_field_is_the_errors_field():
    with pytest.raises(sp.SampleError, match=r"Its fields are \['txt'\]") as caught:
        list(sp.from_iterable([{"txt": "a"}]).to_tuple("cls"))
    assert caught.value.field == "cls"
