"""The pass that decides where each node runs, and who downloads its samples."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from shardpipes._plan.fuse import then_run
from shardpipes._plan.nodes import DownloadMode, PlanNode, Site
from shardpipes._plan.program import Program


class Target(NamedTuple):
    """What a reading service has to run a plan on."""

    ordering: Site = Site.TRAINER
    """Where the stages that have a state run, one item after another."""
    programs: Site = Site.TRAINER
    workers_download: bool = False
    """Whether the workers can fetch parts of remote shards by themselves."""
    takes_turns: bool = False
    """Whether the plan runs in each worker of another loader, of which each must give a part of the items."""


IN_PROCESS = Target()


def place(root: PlanNode, target: Target) -> PlanNode:
    if target.programs is Site.WORKER and root.gives_references:
        root = then_run(root, Program())  # reading the bytes is work for the workers too
    has_later_stages = bool(root.inputs)

    def placed(node: PlanNode) -> PlanNode:
        if node.program is not None and not node.program.only_joins:
            return replace(node, site=target.programs, download=_download_mode(node, node.program, target))
        return replace(node, site=target.ordering, needs_origins=node.is_whole_graph and has_later_stages)

    return root.transform(placed)


def _download_mode(node: PlanNode, program: Program, target: Target) -> DownloadMode | None:
    if not (node.input.info.remote and node.input.gives_references):
        return None
    if target.workers_download:
        return DownloadMode.BY_WORKERS
    return DownloadMode.ON_DEMAND if program.only_filters else DownloadMode.AHEAD
