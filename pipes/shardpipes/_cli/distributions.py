"""The distributions of labels and of image sizes that `shardpipes inspect` shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardpipes._codecs.images import size_of
from shardpipes._errors import plural

_BAR_WIDTH = 30
_MOST_SIZES = 5
_QUANTILES = {"least": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "most": 1}


def sizes_of(value: Any) -> list[tuple[int, int]]:
    """Return the width and the height of each image file in a field, from its header alone."""
    return [size_of(one) for one in (value if isinstance(value, list) else [value]) if isinstance(one, bytes)]


def summary_of_sizes(sizes: Counter[tuple[int, int]]) -> dict[str, Any]:
    if not sizes:
        return {"images": 0}
    (widths, heights), counts = np.array(list(sizes)).T, list(sizes.values())

    def quantiles(values: Any) -> dict[str, float]:
        order, totals = values.argsort(), np.array(counts)[values.argsort()].cumsum()
        places = totals.searchsorted(np.array(list(_QUANTILES.values())) * totals[-1])
        return dict(zip(_QUANTILES, values[order][places].round(2).tolist(), strict=True))

    return {
        "images": sizes.total(),
        "width": quantiles(widths),
        "height": quantiles(heights),
        "width / height": quantiles(widths / heights),
        "commonest": {
            f"{width}x{height}": count for (width, height), count in sizes.most_common(_MOST_SIZES)
        },
    }


def lines_of_sizes(sizes: Mapping[str, Any]) -> list[str]:
    lines = [f"Sizes of {plural(sizes['images'], 'image')}:"]
    for name in ("width", "height", "width / height") if sizes["images"] else ():
        lines.append(f"  {name}: " + ", ".join(f"{which} {value:g}" for which, value in sizes[name].items()))
    return lines + with_bars(sizes.get("commonest", {}), sizes["images"])


def with_bars(counts: Mapping[str, int], total: int = 0) -> list[str]:
    """Return a line for each count, with its share of the total and a bar."""
    total, largest = total or sum(counts.values()), max(counts.values(), default=0)
    texts = [f"  {name}: {count:,}" for name, count in counts.items()]
    width = min(max(map(len, texts), default=0), 40)
    return [
        f"{text:{width}} {count / total:6.1%} {'#' * max(round(_BAR_WIDTH * count / largest), 1)}"
        for text, count in zip(texts, counts.values(), strict=True)
    ]
