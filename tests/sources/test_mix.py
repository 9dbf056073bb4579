import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from support import epochs, number, numbered_shards, ranked

STORY = """\
datasets:
- shard_path: '{root}charts/'
- shard_path: '{root}icons/'
  choose: 13        # this many samples an epoch
- shard_path: '{root}science/'
  repeat: 2           # every sample twice an epoch
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    for name, sizes in {
        "charts": [30, 0, 10],
        "icons": [25, 25, 10],
        "science": [7, 3],
        "empty": [0],
    }.items():
        numbered_shards(root / name, sizes)
    return root


def tagged(shards, buffer=1):
    samples = shards.detshuffle().sharding_filter().load_tar().group_by_key().detshuffle(buffer)
    return samples.map(lambda sample: (sample["__source__"], number(sample)))


def from_text(root, text, encoding="utf-8", **options):
    (root / "mix.yaml").write_bytes(text.encode(encoding))
    return sp.mix(root / "mix.yaml", **options)


def by_source(pairs):
    return {source: sorted(n for name, n in pairs if name == source) for source, _ in pairs}


@pytest.mark.parametrize("store", ["beside the file", "s3", "file on s3"])
def test_a_yaml_mixture(root, s3, store):
    prefix = f"{s3.upload(root)}/" if store == "s3" else ""
    shards = from_text(root, STORY.format(root=prefix))
    if store == "file on s3":
        shards = sp.mix(f"{s3.upload(root)}/mix.yaml")
    first, second = map(by_source, epochs(tagged(shards), workers=1))
    assert len(tagged(shards)) == 40 + 13 + 20
    for epoch in (first, second):
        assert epoch[f"{prefix}charts/"] == list(range(40))
        assert epoch[f"{prefix}science/"] == sorted([*range(10)] * 2)
        assert len(epoch[f"{prefix}icons/"]) == len(set(epoch[f"{prefix}icons/"])) == 13
    assert first[f"{prefix}icons/"] != second[f"{prefix}icons/"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(root, encoding):
    text = STORY.format(root="./")
    assert list(tagged(from_text(root, text.replace("\n", "\r\n"), encoding))) == list(
        tagged(from_text(root, text))
    )


def test_yaml_does_not_reinterpret_names_and_numbers(root):
    shutil.copytree(root / "science", root / "010")
    text = "epoch_size: 1e2\ndatasets:\n- &a {shard_path: 010, proportion: 3, name: no}\n"
    text += "- {<<: *a, name: b, proportion: '1'}"
    assert Counter(source for source, _ in tagged(from_text(root, text))) == {"no": 75, "b": 25}


@settings(max_examples=40)
@given(st.integers(0, 150), st.sampled_from([0, 0.25, 1, 2.5]), st.integers(1, 12), st.integers(0, 99))
def test_ranks_share_every_source_evenly_and_exactly(root, choose, repeat, world_size, seed):
    entries = [
        {"name": "a", "shard_path": root / "icons", "choose": choose},
        {"name": "c", "shard_path": root / "science"},
    ]
    pipe = tagged(sp.mix([*entries, {"name": "b", "shard_path": root / "charts", "repeat": repeat}]))
    shares = [list(ranked(pipe, rank, world_size, seed=seed)) for rank in range(world_size)]
    assert sorted(sum(shares, [])) == sorted(epochs(pipe, 1, seed=seed)[0])
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for source, (wanted, has) in {"a": (choose, 60), "b": (40 * repeat, 40), "c": (10, 10)}.items():
        times = Counter(n for share in shares for name, n in share if name == source)
        assert times.total() == wanted
        assert {times[n] for n in range(has)} <= {wanted // has, -(-wanted // has)}
        counts = [sum(name == source for name, _ in share) for share in shares]
        assert max(counts) - min(counts) <= 1
        for share, count in zip(shares, counts, strict=True):  # no stretch of an epoch is far from its share
            so_far = [sum(name == source for name, _ in share[:end]) for end in range(len(share))]
            assert all(abs(seen - count * end / len(share)) <= 2 for end, seen in enumerate(so_far))


def test_every_sample_is_as_likely_to_be_chosen(root):
    pipe = tagged(sp.mix([{"shard_path": root / "icons", "choose": 7}]))
    times = Counter(n for epoch in epochs(pipe, 300) for _, n in epoch)
    # Chi-squared with 59 degrees of freedom passes 99 once in a thousand times.
    assert sum((times[n] - 35) ** 2 / 35 for n in range(60)) < 99


def test_proportions_add_up_to_the_epoch_size_and_a_path_may_appear_twice(root):
    path = str(root / "science")
    shards = sp.mix([{"shard_path": path, "proportion": share} for share in (0.5, 0.25, 0.25)], epoch_size=27)
    assert Counter(source for source, _ in tagged(shards)) == {path: 13, f"{path}#2": 7, f"{path}#3": 7}


def test_a_mixture_resumes_at_every_step_and_names_a_changed_entry(root):
    def pipe(choose):
        return tagged(
            sp.mix(
                [
                    {"shard_path": root / "icons", "choose": choose},
                    {"shard_path": root / "science", "repeat": 1.5},
                ]
            ),
            3,
        )

    sp.testing.assert_resumable(pipe(9), resume_service=sp.MultiProcessingReadingService(2))
    with pytest.raises(sp.StateError, match="mix's entry 1 changed from '9 of 60 samples"):
        sp.DataLoader2(pipe(8)).load_state_dict(sp.DataLoader2(pipe(9)).state_dict())


def test_named_graphs_take_a_mixture(pictures, tmp_path):
    shards = from_text(tmp_path, f"- shard_path: {pictures}/1.tar\n  repeat: 2")
    for urls in (shards, tmp_path / "mix.yaml"):
        [(_, labels)] = sp.graph("image_classification", urls, image_size=8)
        assert sorted(labels.tolist()) == sorted([*range(13, 17)] * 2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "{shard_path: icons, chose: 1}",
            r"entry 2 \('icons'\): there is no key 'chose'. Did you mean 'choose'",
        ),
        ("{shard_path: icons, choose: 1, repeat: 2}", "entry 2 .* choose and repeat contradict"),
        ("{shard_path: icons, choose: 1, choose: 2}", "line 3: 'choose' is given twice"),
        ("{shard_path: icons, choose: 1.5}", "entry 2 .* choose must be a whole number"),
        ("{shard_path: icons, choose: '1,365'}", "entry 2 .* choose must be a whole number"),
        ("{shard_path: icons, choose: }", "entry 2 .* choose must be a whole number"),
        ("{shard_path: icons, repeat: yes}", "entry 2 .* repeat must be a number"),
        ("{shard_path: icons, repeat: -1}", "entry 2 .* not negative"),
        ("{shard_path: icons, repeat: 1e12}", "entry 2 .* readings of a shard"),
        ("{shard_path: icons, proportion: 1}", "entry 2 .* needs an epoch_size"),
        ("{shard_path: icons, name: charts}", "entry 2 .* 'charts' is taken"),
        ("{repeat: 2}", "entry 2: it needs a shard_path"),
        ("icons", "entry 2: expected keys"),
        ("{shard_path: empty}", "entry 2 .* hold no sample"),
        ("{shard_path: nowhere}", "entry 2 .* No such file"),
        ("{shard_path: icons}\nepoch_size: 5", "entry 1 .* has no proportion"),
        ("{shard_path: icons}\nepoch: 5", "top level: there is no key 'epoch'"),
        ("shard_path: icons\n\trepeat: 2", "line 4: it is not valid YAML"),
    ],
)
def test_a_wrong_entry_is_named(root, entry, message):
    with pytest.raises(sp.PipeError, match=message):
        from_text(root, f"datasets:\n- shard_path: charts\n- {entry}\n")


@pytest.mark.parametrize("path", ["pipe:touch RAN; cat SHARD", "SHARD::pipe:touch RAN; cat SHARD"])
def test_a_files_commands_run_only_if_allowed(root, tmp_path, spool, path):
    text = "- shard_path: " + path.replace("RAN", str(tmp_path / "ran")).replace(
        "SHARD", f"{root}/science/001.tar"
    )
    with pytest.raises(sp.GraphError, match="allow_commands=True"):
        from_text(tmp_path, text)
    assert not (tmp_path / "ran").exists()
    assert {n for _, n in tagged(from_text(tmp_path, text, allow_commands=True))} == {7, 8, 9}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("- shard_path: icons\n\xa0\xa0repeat: 2", r"U\+00A0 \(no-break space\) in line 4"),
        ("- shard_path:\u202ficons", r"narrow no-break space\) in line 3"),
        ("- shard_path: icons\n  \u200brepeat: 2", r"zero width space\) in line 4"),
        ("```", "line 3: .* Markdown"),
        ("– shard_path: icons", r"en dash\) in line 3"),
        ("- shard_path：icons", r"fullwidth colon\) in line 3"),
        ("- shard_path: icons\n  repeat: “2”", r"left double quotation mark\) in line 4"),
        ("- shard_path: ‘icons’", "shard_path holds .*left single quotation mark"),
        ("- shard_path: icons\u200b", "shard_path holds .*zero width space"),
        ("- shard_path: science/{000…001}.tar", "shard_path holds .*horizontal ellipsis"),
    ],
)
def test_a_character_from_a_web_page_is_named(root, entry, message):
    with pytest.raises(sp.PipeError, match=message):
        from_text(root, f"datasets: # a\xa0comment\n- shard_path: charts\n{entry}\n")


@pytest.mark.filterwarnings("error")
def test_typography_within_a_name_is_kept_and_around_it_warns(root):
    shards = from_text(root, "- shard_path: charts # “all”\n  name: 2020–2024")
    assert {source for source, _ in tagged(shards)} == {"2020–2024"}
    with pytest.warns(UserWarning, match="entry 1 .* starts or ends with .*quotation mark"):
        from_text(root, "- shard_path: charts\n  name: “charts”")
