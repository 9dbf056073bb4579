"""`decode` and `register_codec`, and what the stages that decode a single field share."""

from __future__ import annotations

import codecs
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from shardpipes._codecs import audio, table, video
from shardpipes._codecs.files import StoredFile, decode_each, decode_file, holds_files
from shardpipes._codecs.images import FORMS, decode_image
from shardpipes._errors import GraphError, SampleError, ShardError, suggestion, summary
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError, skip_policy
from shardpipes._model.columns import Columns, Values, as_columns
from shardpipes._model.field_paths import outer_fields
from shardpipes._model.stream_info import Kind
from shardpipes._transforms.fields import alternatives, find_field

F = TypeVar("F", bound=table.Codec)

_MOST_CACHED_FIELDS = 4096


@builtin
def decode(
    pipe: Pipe,
    images: str | None = "pil",
    *,
    fields: Mapping[str, str | Callable[[bytes], Any]] | None = None,
    only: str | Sequence[str] | None = None,
    encoding: str = "utf-8",
    allow_pickle: bool = False,
    exif_rotate: bool = False,
    on_error: OnError = "raise",
) -> Pipe:
    """Decode each field by its extension. A field with no known extension stays `bytes`.

    Args:
        images: The form of images: `pil`, `rgb8`, `rgb`, `torchrgb8`, `torchrgb`, or the same with `l` or
            `rgba`, or with `native` to keep each file's mode, depth and pages. `None` leaves them encoded.
            All but `native` give one picture of 8 bits, and `l` and `rgb` lay transparency on white.
        fields: How to decode particular fields. Each value is a function of the field's bytes, or the name of
            a codec: an extension, an image form, `"audio"`, `"video"`, `"pt"` or `"bytes"`. A `.gz` field is
            unpacked for a named codec, but a function and `"bytes"` get it as it is stored.
        only: Decode these fields and no others. For a path such as `"json.label"`, that is `json`.
        encoding: The encoding of text that has no byte-order mark.
        allow_pickle: Whether to load pickles, which can run code.
        exif_rotate: Whether to rotate images as their EXIF tag says.

    >>> list(sp.from_iterable([{"json": b"[1]", "label": b"7"}]).decode(fields={"label": "cls"}))
    [{'json': [1], 'label': 7}]
    """
    if images is not None and images not in FORMS:
        raise GraphError(f"images must be one of {', '.join(FORMS)} or None, not {images!r}.", stage="decode")
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise GraphError(f"{encoding!r} is not a known encoding.", stage="decode") from None
    options: dict[str, Any] = {
        "encoding": encoding,
        "allow_pickle": checks.flag("decode", "allow_pickle", allow_pickle),
        "exif_rotate": checks.flag("decode", "exif_rotate", exif_rotate),
    }
    by_name = table.codecs(images or "pil", **options)
    by_name |= {form: partial(decode_image, form=form, exif_rotate=exif_rotate) for form in FORMS}
    by_name |= {"bytes": bytes, "audio": audio.decode_audio, "video": video.decode_video}
    # "pt" names a codec but is no known extension, because a field `pt` may also be Portuguese text.
    by_name.setdefault("pt", by_name["pth"])
    chosen = {
        name: _named_codec(name, codec, by_name)
        for names, codec in (fields or {}).items()
        for name in alternatives("decode", names)
    }
    by_extension = table.codecs(images, **options)
    of_files = partial(decode_file, by_extension)
    mentioned = list(fields or ())
    if only is not None:
        only = [only] if isinstance(only, str) else list(only)
        mentioned += only
        wanted = [name for names in only for name in alternatives("decode", names)]
        chosen = {
            name: chosen.get(name) or table.for_field(name, by_extension) or of_files for name in wanted
        }
    decoder = _Decoder(dict(chosen), *((by_extension, of_files) if only is None else (None, None)))
    for name in chosen if only is not None else ():
        for outer in outer_fields(name):
            if outer not in chosen and table.has_parts(outer):
                decoder.holders.setdefault(outer, (table.for_field(outer, by_extension), []))[1].append(name)
    # A user's own codec may draw random numbers, which must not depend on the worker that runs it.
    seeded = bool(table.registered) or any(callable(codec) for codec in (fields or {}).values())
    skip = skip_policy("decode", on_error)
    named = tuple(alternatives("decode", names) for names in mentioned)
    stage = ItemStage("decode", decoder, skip=skip, seeded=seeded, on_all=decoder.on_all, named_fields=named)
    return _add_decoder(pipe, stage)


def _add_decoder(pipe: Pipe, stage: ItemStage, **changes: Any) -> Pipe:
    if info_of(pipe).kind is Kind.BATCHES and info_of(pipe).decodes_each:
        stage = replace(stage, on_each=True, on_all=None, named_fields=())
    else:
        checks.needs_samples(stage.name, pipe)
    return add_stage(pipe, stage, decoded=True, **changes)


def register_codec(*extensions: str) -> Callable[[F], F]:
    """Make a function of bytes the codec for these extensions, in graphs that are built from now on.

    >>> @sp.register_codec("csv")
    ... def cells(data):
    ...     return data.decode().split(",")
    >>> list(sp.from_iterable([{"csv": b"a,b"}]).decode())
    [{'csv': ['a', 'b']}]
    """
    are_valid = all(isinstance(name, str) and re.fullmatch(r"\.?\w+", name) for name in extensions)
    if not extensions or not are_valid:
        raise GraphError('register_codec needs extensions with no dot within, as in register_codec("csv").')

    def decorate(codec: F) -> F:
        names = [name.lstrip(".").lower() for name in extensions]
        table.registered.update(dict.fromkeys(names, checks.function("register_codec", codec)))
        return codec

    return decorate


DecodedField: TypeAlias = tuple[Any, dict[str, Any]]
"""The value of a field, and any other fields to add to the sample."""
FieldCodec: TypeAlias = Callable[[bytes, int], DecodedField]
"""A function that decodes one field, given its bytes and the item's seed."""


def add_field_decoder(
    pipe: Pipe, name: str, field: str, codec: FieldCodec, on_error: OnError, **changes: Any
) -> Pipe:
    """Add a stage that decodes one field of each sample. `field` may list alternatives, as in "jpg;png".

    `changes` are as for `add_stage`.
    """
    fn = partial(_decode_field, codec, alternatives(name, field))
    stage = ItemStage(name, fn, skip=skip_policy(name, on_error), takes_seed=True)
    return _add_decoder(pipe, stage, **changes)


def _decode_field(codec: FieldCodec, names: tuple[str, ...], sample: Any, seed: int) -> dict[str, Any]:
    field = find_field(sample, names)
    if sample[field] is None or isinstance(sample[field], str | Mapping):
        problem = (
            f"it holds {sample[field]!r:.60}, and not the bytes of a file. A map ahead of this can read one."
        )
        raise SampleError(problem, field=field)
    if not isinstance(sample[field], bytes):
        problem = "it is already decoded. Leave it to this stage: decode(None) does that for images."
        raise SampleError(problem, field=field)
    try:
        value, added = codec(table.gunzipped(field, sample[field]), seed)
    except Exception as error:
        raise _decode_error(error, field) from error
    return {**sample, field: value, **added}


def _decode_error(error: Exception, field: str) -> SampleError:
    failure = SampleError(summary(error), field=field)
    if not isinstance(error, MemoryError | ImportError):
        # The advice is a note, so it is shown when the error ends a run but not when a skip is logged.
        failure.add_note('`shardpipes check` lists damaged samples, and on_error="skip" drops them.')
    return failure


def _named_codec(field: str, codec: str | table.Codec, by_name: dict[str, table.Codec]) -> table.Codec:
    """Return the codec that an entry of `decode(fields=...)` stands for."""
    found = table.for_field(codec, by_name) if isinstance(codec, str) else checks.function("decode", codec)
    if found is None:
        raise GraphError(f"no codec is named {codec!r}.{suggestion(str(codec), by_name)}", stage="decode")
    takes_stored_bytes = not isinstance(codec, str) or codec == "bytes" or codec.endswith("gz")
    return found if takes_stored_bytes else table.behind_gunzip(field, found)


@dataclass(eq=False)
class _Decoder:
    """The function of the `decode` stage, which decodes every `bytes` field of a sample that has a codec."""

    by_field: dict[str, table.Codec | None]
    """The codecs that the user has chosen, and those already looked up. `None` leaves a field as it is."""
    by_extension: dict[str, table.Codec] | None
    """The codecs for all other fields, or `None` if `only` was given."""
    of_files: table.Codec | None
    """The codec for the files in any other column of a Parquet file, or `None` if `only` was given."""
    holders: dict[str, tuple[table.Codec | None, list[str]]] = dataclasses.field(default_factory=dict)
    """The codec of each field into which some names in `only` may be paths, with those names."""

    def __call__(self, sample: Any) -> dict[str, Any]:
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise SampleError(f"expected a sample (a dict), not {type(sample).__name__}.")
        decoded = dict(sample)
        for field, value in sample.items():
            is_file = type(value) is not bytes and holds_files(value)
            if not is_file and not isinstance(value, bytes):
                continue
            if (
                codec := self.by_field.get(field)
                or self._find_codec(field, sample)
                or (is_file and self.of_files)
            ):
                try:
                    decoded[field] = decode_each(codec, value) if is_file else codec(value)
                except ShardError:
                    raise  # a function could not get the bytes that the field names, which is never skipped
                except Exception as error:
                    raise _decode_error(error, field) from error
        return decoded

    def on_all(self, samples: Values) -> Columns | None:
        """Decode many samples at once, field by field, which is quicker than one by one.

        Return `None` if the samples differ in their fields, or if some field cannot be decoded in that way.
        """
        if (columns := as_columns(samples)) is None or columns.are_tuples:
            return None
        decoded, converters = dict(columns.fields), {}
        for field, column in columns.fields.items():
            kinds = set(map(type, column)) if type(column) is list else set()
            if (StoredFile in kinds or list in kinds) and any(map(holds_files, column)):
                return None
            codec = self.by_field.get(field) or self._find_codec(field, columns.fields)
            if codec and any(issubclass(kind, bytes) for kind in kinds):
                if kinds != {bytes} or (convert := table.for_columns(codec)) is None:
                    return None
                converters[field] = convert
        for field, convert in converters.items():
            if (values := convert(decoded[field])) is None:
                return None
            decoded[field] = values
        return Columns(decoded)

    def _find_codec(self, field: str, sample: Mapping[str, Any]) -> table.Codec | None:
        """Look up a field's codec by its extension, and remember the answer."""
        if field in self.holders:
            codec, paths = self.holders[field]
            return None if all(path in sample for path in paths) else codec
        if self.by_extension is None or field in self.by_field:
            return None
        codec = table.for_field(str(field), self.by_extension)
        if len(self.by_field) < _MOST_CACHED_FIELDS:
            self.by_field[field] = codec
        return codec
