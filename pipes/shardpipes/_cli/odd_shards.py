"""Finding the shards whose fields or shapes differ from those of the rest, for `shardpipes check`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardpipes._codecs import images

_MOST_SHAPES = 3
_IMAGE = "an image"


@dataclass
class Layout:
    """What the samples of one shard have. Images count as one field, whatever their formats."""

    samples: int = 0
    fields: Counter[str] = field(default_factory=Counter)
    shapes: dict[str, set[str]] = field(default_factory=dict)
    """For each field that holds arrays or images, this has some of their types and shapes."""

    def add(self, decoded: Mapping[str, Any]) -> None:
        self.samples += 1
        self.fields.update({_common_name(name) for name in decoded})
        for name, value in decoded.items():
            shapes = self.shapes.setdefault(_common_name(name), set())
            if hasattr(value, "shape") and len(shapes) < _MOST_SHAPES:
                is_image = name.rpartition(".")[2] in images.EXTENSIONS  # grey and colour often mix
                shapes.add(f"{value.shape[:2]}" if is_image else f"{value.dtype} {tuple(value.shape)}")


def _common_name(name: str) -> str:
    return _IMAGE if name in images.EXTENSIONS else repr(name)


def differences(layouts: Mapping[str, Layout]) -> Iterator[tuple[str, str]]:
    """Give each shard that differs from most others, with a sentence. In a tie, the first is the rule."""
    layouts = {url: layout for url, layout in layouts.items() if layout.samples}
    for name in sorted({name for layout in layouts.values() for name in layout.fields}):
        in_all = {url: layout.fields[name] == layout.samples for url, layout in layouts.items()}
        in_any = {url: name in layout.fields for url, layout in layouts.items()}
        shapes = {
            url: frozenset(layout.shapes.get(name, ())) for url, layout in layouts.items() if in_any[url]
        }
        is_required, is_known, usual_shapes = _usual(in_all), _usual(in_any), _usual(shapes)
        for url, layout in layouts.items():
            if (is_required and not in_all[url]) or (is_known and not in_any[url]):
                lacking = layout.samples - layout.fields[name]
                yield (
                    url,
                    f"{lacking:,} of its {layout.samples:,} samples lack {name}, which other shards have.",
                )
            elif in_any[url] and not is_known:
                yield url, f"it has {name}, which other shards lack."
            elif len(usual_shapes) == 1 and shapes.get(url) and shapes[url] != usual_shapes:
                found, usual = " or ".join(sorted(shapes[url])), min(usual_shapes)
                yield url, f"{name} is {found}, but {usual} in other shards."


def _usual(by_shard: Mapping[str, Any]) -> Any:
    value, count = Counter(by_shard.values()).most_common(1)[0]
    return value if 2 * count >= len(by_shard) else frozenset()
