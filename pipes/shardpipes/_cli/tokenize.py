"""`shardpipes tokenize`: write the tokens of text files in Megatron's format."""

from __future__ import annotations

import glob
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Annotated, Any

import typer

import shardpipes as sp
from shardgraphs._tokens import end_token_of, usable
from shardpipes._cli.arguments import AsJson, Shards, Split, Workers
from shardpipes._cli.terminal import finish, progress_bar
from shardpipes._errors import plural, shown
from shardpipes._io import listing, urls
from shardpipes._loader.loader import temporary_loader
from shardpipes._model.keyed_random import digest
from shardpipes._writing.each_shard import EachShard, output_names
from shardpipes._writing.token_writer import dtype_for, joined, write_tokens

_DOCUMENTS_IN_A_PART = 128
_PROBE = "Tried ONCE:\n  naïve 12345 文字."
"""With the vocabulary, the tokens of this text tell one tokenizer from another."""


def tokenize(
    source: Shards,
    out: Annotated[str, typer.Argument(help="A folder or URL for a .bin and an .idx for each input file.")],
    tokenizer: Annotated[str, typer.Option(help="A model's name or folder, or a tokenizer.json.")],
    eos_id: Annotated[
        int | None, typer.Option(min=0, help="The token that ends each document. Default: the model's own.")
    ] = None,
    no_eos: Annotated[bool, typer.Option("--no-eos", help="Add no token to the documents.")] = False,
    text_field: Annotated[str, typer.Option(help="The field or column that has the text.")] = "txt;text",
    encoding: Annotated[str, typer.Option(help="The encoding of the text.")] = "utf-8",
    split: Split = None,
    workers: Workers = None,
    skip: Annotated[bool, typer.Option("--skip", help="Leave out what is damaged, and log it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write finished files again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tokenize documents into Megatron's format. A stopped run continues, and torchrun divides the files."""
    loaded = usable(tokenizer)
    vocabulary = sorted(loaded.get_vocab().items())
    largest = max(number for _, number in vocabulary)
    eos_id = _end_token(tokenizer, loaded, eos_id, largest, is_wanted=not no_eos)
    options: dict[str, Any] = {"eos_id": eos_id, "text_field": text_field, "encoding": encoding}
    recipe = f"{digest(vocabulary, loaded.encode(_PROBE).ids, options):016x}"
    options |= {"tokenizer": loaded, "split": split, "on_error": "skip" if skip else "raise"}
    dtype = dtype_for(largest)
    pipe = sp.graph("tokenized", source, train=False, **options)
    if sp.describe(pipe).has_token_files:
        raise sp.GraphError("The source has token files, which are tokenized already.")
    pipe = pipe.batch(_DOCUMENTS_IN_A_PART).map(partial(joined, dtype), seed=False)
    outputs = output_names(pipe, urls.join(urls.absolute(out), "{shard}.bin"), "tokenize")
    _refuse_other_token_files(urls.absolute(out), outputs)
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    service = sp.SequentialReadingService(
        sp.DistributedReadingService(rank=rank, world_size=world_size),
        sp.MultiProcessingReadingService("auto" if workers is None else workers),
    )
    documents = tokens = 0
    with temporary_loader(pipe, service, 0) as loader, progress_bar() as bar:
        job = EachShard(loader, outputs, None, overwrite=overwrite, recipe=recipe)
        task, last_drawn = bar.add_task("files", total=len(job.targets), note=""), 0.0
        with closing(job.missing()) as missing, _without_tracebacks():
            for done, (output, parts) in enumerate(missing, len(job.kept)):
                for part, lengths in write_tokens(output, dtype, parts):
                    documents, tokens = documents + len(lengths), tokens + len(part)
                    if time.monotonic() - last_drawn > 0.1:
                        note = f"{done:,} of {len(job.targets):,}, {tokens:,} tokens"
                        bar.update(task, completed=done, note=note, refresh=True)
                        last_drawn = time.monotonic()
    written = len(job.targets) - len(job.kept)
    found = f"{plural(tokens, 'token')} of {plural(documents, 'document')}"
    ending = "" if eos_id is None else f" Each ends in the token {eos_id}."
    lines = [f"Wrote {found} to {plural(written, 'file')}.{ending}"] * (written > 0 or not job.kept)
    lines += [f"Kept {plural(len(job.kept), 'file')} from before."] * bool(job.kept)
    lines += [f"That is the share of rank {rank} of {world_size}."] * (world_size > 1)
    report = {"files": [shown(one.url) for one in job.targets.values()], "kept": len(job.kept)}
    finish(report | {"documents": documents, "tokens": tokens, "eos_id": eos_id}, lines, [], as_json)


def _refuse_other_token_files(folder: str, outputs: list[str]) -> None:
    """Whoever trains on the folder would read them too, such as those of an input that was renamed."""
    found: list[urls.Shard] = []
    with suppress(sp.ShardError):  # nothing matches
        pattern = urls.join(folder if urls.protocol(folder) else glob.escape(folder), "**/*.bin")
        found = listing.find_files([(pattern, pattern)], None, lambda _, names: names)
    if others := {shard.url for shard in found}.difference(outputs):
        raise sp.ShardError(
            f"it is one of {plural(len(others), 'token file')} in the folder that this command would not "
            "write, and its documents may come twice. Delete such files, or choose another folder.",
            url=min(others),
        )


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    try:
        yield
    except (sp.SampleError, sp.ShardError) as error:
        error.__notes__ = ["The files that were finished are kept. --skip leaves out damaged input."]
        raise


def _end_token(name: str, tokenizer: Any, given: int | None, largest: int, *, is_wanted: bool) -> int | None:
    if given is not None and (given > largest or not is_wanted):
        raise sp.GraphError(f"--eos-id must be a token up to {largest}, and cannot go with --no-eos.")
    if given is None and is_wanted and (given := end_token_of(name, tokenizer)) is None:
        raise sp.GraphError("The tokenizer does not say which token ends a text. Pass --eos-id or --no-eos.")
    return given
