"""Writes docs/api.md from the code. Run it when a public name changes on purpose."""

import importlib
import inspect
import re
from pathlib import Path

import typer

import shardpipes as sp
from shardpipes._cli.app import app
from shardpipes._graph.named_graphs import find_graph

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
GRAPHS = sorted(path.stem for path in PAGE.parent.parent.glob("graphs/shardgraphs/[a-z]*.py"))
ADAPTERS = ["shardpipes.lightning", "shardpipes.huggingface", "shardpipes.trl"]
PORTED = [
    "shardpipes.datapipes",
    "shardpipes.datapipes.iter",
    "shardpipes.datapipes.map",
    "shardpipes.datapipes.utils",
]
MODULES = ["shardpipes.testing", "shardpipes.dataloader2", *ADAPTERS, *PORTED]
MADE_BY_THE_LIBRARY = {"Pipe", "Profile", "DryRun", "DataLoader2Iterator"}
ALIASES = {
    "OnError": '`"raise"`, `"skip"` or a `Skip`.',
    "DataPipe": "A pipe, or one of torch's datapipes.",
    "DataPipeGraph": "By `id`, each datapipe with the graph of its inputs.",
}
HEAD = """# All public names

These names, arguments and flags are the public surface, and keep working in later releases. Anything else is
private, as are the modules of `shardgraphs`. [The Python reference](reference/python/index.rst) explains
each argument.
"""


class Name(str):
    def __repr__(self):
        return str(self)


def with_plain_default(parameter):
    """A function's text has its address in it, so one that is a default is shown by its name."""
    is_function = callable(parameter.default) and parameter.default is not parameter.empty
    return parameter.replace(default=Name(parameter.default.__name__)) if is_function else parameter


def signature(target, skip):
    parameters = list(inspect.signature(target).parameters.values())[skip:]
    parameters = [with_plain_default(one) for one in parameters if not one.name.startswith("_")]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def row(name, target, skip=0, callable=True):
    doc = inspect.getdoc(target)
    assert doc, f"{name} has no docstring"
    summary = re.sub(r"\s+", " ", doc.partition("\n\n")[0])
    return f"| `{name}{signature(target, skip) if callable else ''}` | {summary} |"


def members(owner, prefix):
    """Those that a class of ours defines. A subclass's versions mean what its base's do."""
    inherited = {name for base in owner.__mro__[1:] if base.__name__ != "Writer" for name in vars(base)}
    documented = {name for name, member in vars(owner).items() if member.__doc__ and owner is sp.DataLoader2}
    for name, member in sorted(vars(owner).items()):
        ours = getattr(member, "__module__", "shardpipes").startswith("shardpipes")
        if name[0] != "_" and ours and (name not in inherited or name in documented):
            if isinstance(member, property):
                yield row(f"{prefix}.{name}", member, callable=False)
            elif inspect.isfunction(member) or isinstance(member, classmethod):
                yield row(f"{prefix}.{name}", getattr(member, "__func__", member), skip=1)


def rows(module):
    for name in module.__all__:
        target = getattr(module, name)
        if name in ALIASES:
            yield f"| `{name}` | {ALIASES[name]} |"
        elif inspect.ismodule(target):
            continue
        elif target.__module__.startswith("torch."):
            yield f"| `{name}` | torch's own. |"
        elif module is not sp and getattr(sp, name, None) is target:
            yield f"| `{name}` | As in `shardpipes`. |"
        elif inspect.isclass(target):
            plain = (
                name in MADE_BY_THE_LIBRARY
                or module.__name__ in ADAPTERS + PORTED
                or issubclass(target, Exception)
            )
            yield row(name, target, callable=not plain)
            if target is not sp.Pipe and module.__name__ not in ADAPTERS + PORTED:
                yield from members(target, name)
        else:
            yield row(name, target)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [
            one.name.upper() if one.required else f"[{one.name.upper()}]"
            for one in command.params
            if one.param_type_name == "argument"
        ]
        flags = [
            flag for one in command.params for flag in (*one.opts, *one.secondary_opts) if flag[0] == "-"
        ]
        line = " ".join([name, *arguments])
        yield f"| `{line}` | {' '.join(filter(None, [command.help, *(f'`{flag}`' for flag in flags)]))} |"


def render():
    sections = {
        "shardpipes": rows(sp),
        "Stages and methods of a pipe": members(sp.Pipe, "pipe"),
        "Named graphs": (row(name, find_graph(name)) for name in GRAPHS),
        **{name: rows(importlib.import_module(name)) for name in MODULES},
        "The shardpipes command": commands(),
    }
    tables = [
        "\n".join([f"## {title}\n", "| Name | Meaning |", "|---|---|", *lines, ""])
        for title, lines in sections.items()
    ]
    return "\n".join([HEAD, *tables])


if __name__ == "__main__":
    PAGE.write_text(render())
