"""Draws docs/performance.svg from the latest run of `make bench BENCHMARKS="jpeg records"`."""

import json
import statistics
from pathlib import Path

import harness

PANELS = {
    ("jpeg", "JPEG batches, images/s"): {
        "shardpipes": "shardpipes",
        "shardpipes_skip": "shardpipes, skipping",
        "floor": "plain loop",
        "litdata_tuned": "litdata, tuned",
        "webdataset_tuned": "webdataset, tuned",
        "webdataset_pil": "webdataset, usual",
        "energon_tuned": "Energon, tuned",
        "mosaic_tuned": "MosaicML, tuned",
        "spdl_tuned": "SPDL, tuned",
    },
    ("records", "Small records, samples/s"): {
        "shardpipes": "shardpipes",
        "shardpipes_unindexed": "shardpipes, no index",
        "skip": "shardpipes, skipping",
        "filter": "shardpipes, filtering",
        "litdata": "litdata",
        "spdl": "SPDL",
        "mosaic": "MosaicML",
        "webdataset": "webdataset",
        "energon": "Energon",
    },
}
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW_HEIGHT = 430, 146, 210, 22


def panel(left, benchmark, title, labels):
    rates = json.loads(harness.rates_file(benchmark).read_text())
    bars = sorted(((statistics.median(rates[side]), label) for side, label in labels.items()), reverse=True)
    yield f'<text x="{left + 10}" y="22" font-weight="bold">{title}</text>'
    for row, (rate, label) in enumerate(bars):
        x, y, width = left + LABEL_WIDTH, 32 + row * ROW_HEIGHT, round(LONGEST_BAR * rate / bars[0][0])
        colour = "#3b82f6" if label.startswith("shardpipes") else "#b8bec8"
        yield f'<text x="{x - 6}" y="{y + 13}" text-anchor="end">{label}</text>'
        yield f'<rect x="{x}" y="{y}" width="{width}" height="17" fill="{colour}"/>'
        yield f'<text x="{x + width + 5}" y="{y + 13}">{rate:,.0f}</text>'


def main():
    size = f'width="{PANEL_WIDTH * len(PANELS)}" height="{40 + ROW_HEIGHT * max(map(len, PANELS.values()))}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        "<title>Rates of shardpipes and its peers</title>",
        f'<rect {size} fill="#fff"/>',
    ]
    for number, (names, labels) in enumerate(PANELS.items()):
        lines += panel(number * PANEL_WIDTH, *names, labels)
    (Path(__file__).parents[2] / "docs" / "performance.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
