"""Showing the plan of a pipe: as text in a terminal, and as a picture in a notebook."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from shardpipes._errors import plural, printable, shown
from shardpipes._exec.services.in_process import InProcessReadingService
from shardpipes._exec.services.interface import ReadingServiceInterface
from shardpipes._exec.stand_in import StandIn
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.registry import builtin
from shardpipes._inspect.diagram import Box, diagram
from shardpipes._io import urls
from shardpipes._loader.loader import temporary_loader
from shardpipes._markup import clipped, page, tag
from shardpipes._model.stream_info import DeviceStage, Kind
from shardpipes._model.traversal import fold, inputs_first
from shardpipes._plan.exclusions import DropStage
from shardpipes._plan.lanes import LanesStage
from shardpipes._plan.nodes import PlanNode, Site, SplitMethod, nodes_of
from shardpipes._plan.planner import make_plan
from shardpipes._plan.sections import SectionsStage
from shardpipes._plan.split import ResizeStage
from shardpipes._plan.users_objects import NoteObjectsStage
from shardpipes._plan.validate import is_divided
from shardpipes._runtime.meter import READING

_NOTE_WIDTH = 88


@builtin
def explain(pipe: Pipe, reading_service: ReadingServiceInterface | None = None) -> str:
    """Show how a loader with this reading service would run the pipe, without running it.

    The result is text, which a notebook shows as a picture. It has each step with the place where it runs,
    how the ranks divide the data, which stages are fused, and which fast paths apply or why they do not.

    >>> print(sp.from_iterable(range(9)).sharding_filter().map(str).batch(2).explain())
    1. trainer  from_iterable(length=9)
    2. trainer  sharding_filter
                  Split: every rank goes through all items, and they take one each in turn.
    3. trainer  batch(n=2)
    4. trainer  map(str) > batch
                  Fused: the batch was made in the step before, and one task runs all these stages on it.
                  Fast path: whole batches in one task.
    5. trainer  your loop
    """
    with temporary_loader(pipe, reading_service or InProcessReadingService()) as loader:
        plan = make_plan(loader.session.pipe_as_served())
    remarks = [f"{problem.when.value}, stage {problem.stage}: {problem.message}" for problem in plan.problems]
    if not is_divided(nodes_of(pipe)):
        remarks.append("There is no sharding_filter, which a loader needs on several ranks.")
    last = _boxes(plan.root)
    for stage in plan.device_stages:
        last = Box(stage.label, "", Site.TRAINER.value, [last], _wrapped(_device_notes(stage, pipe)))
    root = Box("your loop", "", Site.TRAINER.value, [last])
    explanation = Explanation(printable("\n\n".join([_as_text(root), *remarks])))
    explanation.root, explanation.remarks = root, remarks
    return explanation


class Explanation(str):
    """The text of a plan, which also knows how to draw itself."""

    root: Box
    remarks: list[str]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        remarks = [
            tag("div", remark, style="margin-top:6px;max-width:680px;font-weight:600")
            for remark in self.remarks
        ]
        return page(diagram(self.root, "The pipe's plan"), *remarks)


def _boxes(root: PlanNode) -> Box:
    def box(node: PlanNode, inputs: tuple[Box, ...]) -> Box:
        if isinstance(node.stage, StandIn):
            return _boxes(node.stage.plan.root)
        if isinstance(node.stage, ResizeStage | DropStage | NoteObjectsStage):  # the planner's own
            return inputs[0]
        if isinstance(node.stage, SectionsStage):
            sizes = node.stage.sizes
            detail = f"({sum(map(len, sizes.values())):,} of {plural(len(sizes), 'large file')})"
            return Box(
                "sections", detail, node.site.value, inputs, ["They are shuffled and split as shards are."]
            )
        if isinstance(node.stage, LanesStage):
            note = "The steps up to here run once for each lane. The lanes' items go to the ranks in turn."
            lanes = Box("lanes", f"({node.stage.count})", node.site.value, inputs, [note])
            return lanes if node.stage.count else inputs[0]
        notes = _wrapped(_notes(node))
        only_loads = node.program is not None and node.program.only_loads
        return Box(READING if only_loads else node.title, _options(node), node.site.value, inputs, notes)

    return fold(root, lambda node: node.inputs, box)


def _wrapped(notes: Iterator[str]) -> list[str]:
    return [line for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]


def _options(node: PlanNode) -> str:
    """Enough of a stage's options to tell it from another of the same name."""
    if shards := node.stage.shards:
        return f"({plural(len(shards), 'shard')} from {clipped(urls.split(shown(shards[0].url))[1], 40)!r})"
    options = node.stage.signature() or {}
    numbers = [f"{name}={value}" for name, value in options.items() if type(value) is int and value]
    return f"({', '.join(numbers)})" if numbers else ""


def _notes(node: PlanNode) -> Iterator[str]:
    if node.split is SplitMethod.DEAL_ITEMS:
        yield "Split: every rank goes through all items, and they take one each in turn."
        if node.info.decoded:
            yield "Every rank therefore decodes all of the data. Move the split ahead of the decoding."
    elif node.split is SplitMethod.CUT_SHARDS:
        is_counted = node.info.counted and node.info.kind is Kind.SHARDS
        measure = "their numbers of samples" if is_counted else "their sizes"
        yield f"Split: the shards are laid end to end by {measure}, and each rank reads an equal stretch."
    if node.program is not None and node.program.chunk_size:
        yield f"Fused: these stages run on chunks of {node.program.chunk_size:,} items."
    elif node.program is not None and node.program.only_joins:
        yield "The workers have stacked the items, so this only joins the rows of each batch."
    elif node.fused:
        yield "Fused: the reader gives whole samples, and makes no item of each member."
    elif node.program is not None and node.program.each is not None:
        yield "Fused: the batch was made in the step before, and one task runs all these stages on it."
    elif node.program is not None and len(node.program.steps) > 1:
        yield "Fused: these stages run as one task."
    if node.download is not None:
        yield f"Download: indexed remote samples are fetched {node.download.value}."
    for name, obstacle in node.fast_paths.items():
        yield f"Fast path: {name}." if obstacle is None else f"No fast path ({name}): {obstacle}."


def _device_notes(stage: DeviceStage, pipe: Pipe) -> Iterator[str]:
    yield (
        f"Device: until here {stage.name} has only chosen the crops. The JPEGs are now decoded, cropped and "
        f"resized on {stage.device}. Images of other kinds have been decoded already, on the CPU."
    )
    if not info_of(pipe).batched or info_of(pipe).kind is Kind.BATCHES:
        yield "No fast path (whole batches on the device): the pipe does not end with collated batches."


def _as_text(root: Box) -> str:
    numbers = {box: number for number, box in enumerate(inputs_first(root, lambda box: box.inputs), 1)}
    lines, digits = [], len(str(len(numbers)))
    for box, number in numbers.items():
        sources = f" of steps {', '.join(str(numbers[one]) for one in box.inputs)}" if box.inputs[1:] else ""
        lines.append(f"{number:{digits}}. {box.site}  {box.name}{box.detail}{sources}")
        lines += [" " * (digits + 13) + note for note in box.notes]
    return "\n".join(lines)
