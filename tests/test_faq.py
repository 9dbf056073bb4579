"""The code in each answer of the FAQ is public, and is the code that the answer's tests run.

The tests themselves show that it does what the answer says.
"""

import ast
import builtins
import contextlib
import functools
import re
import textwrap
from dataclasses import dataclass, field

import pytest

from support import ROOT

TESTS = ROOT / "tests"
OF_PYTHON = {name for name in vars(builtins) if name.endswith("Error")} | {"len"}


def answers():
    lines = (ROOT / "docs" / "faq.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    return [
        pytest.param(answer, links, id=question) for question, answer, links in rows if answer != "Answer"
    ]


def reference(start):
    """The rows of the API reference that start like this. Another test keeps it equal to the code."""
    return re.findall(rf"^\| `{start}.*", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)


@dataclass
class Usage:
    """What a piece of code mentions."""

    names: set = field(default_factory=set)
    strings: set = field(default_factory=set)
    arguments: set = field(default_factory=set)
    """Each keyword argument, with its value if that is a literal and with `...` in any case."""

    def add(self, tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Name | ast.Attribute):
                self.names.add(node.id if isinstance(node, ast.Name) else node.attr)
            elif isinstance(node, ast.keyword):
                self.arguments |= {(node.arg, ...), (node.arg, literal(node.value))}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.strings.add(node.value)
                if "import " in node.value:  # a script for another interpreter
                    with contextlib.suppress(SyntaxError):
                        self.add(ast.parse(textwrap.dedent(node.value)))


def literal(node):
    try:
        return repr(ast.literal_eval(node))
    except ValueError:
        return ...


@functools.cache
def definitions(path):
    """A module's functions, classes and constants by name, with those that it imports from the tests."""
    found = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found |= {target.id: node for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.ImportFrom):
            helper = TESTS / f"{node.module.replace('.', '/')}.py"
            if helper.exists():
                found = definitions(helper) | found
    return found


def usage_of(links):
    """Of these tests, with the helpers, fixtures and torchrun jobs that they reach."""
    usage = Usage()
    for path, name in re.findall(r'\]\(\.\./tests/(\S+) "(test_\w+)"\)', links):
        known, own = definitions(TESTS / path), Usage({name})
        assert name in known, f"{path} has no {name}"
        reached = set()
        while waiting := (own.names & known.keys()) - reached:
            reached |= waiting
            for one in waiting:
                own.add(known[one])
                usage.add(known[one])
        for text in own.strings:
            if text.endswith("job.py"):
                usage.add(ast.parse((ROOT / text).read_text()))
            elif text.isidentifier() and (job := TESTS / f"compat/jobs/with_{text}.py").exists():
                usage.add(ast.parse(job.read_text()))
    assert usage.names, "the answer links to no test"
    return usage


def check_command(line, usage):
    _, command, *words = line.split()
    [row] = reference(rf"{command}(?: [A-Z\[\] ]+)?` ")
    for word in (command, *(word for word in words if not word.isupper())):
        assert word in usage.strings, f"no test passes {word}"
        assert not word.startswith("-") or f"`{word}`" in row, f"{command} has no option {word}"


def check_python(code, usage):
    """It is a name, a call, or a keyword argument. Plain names among a call's arguments are placeholders."""
    is_argument = re.match(r"\w+=", code)
    node = ast.parse(f"f({code})" if is_argument else code, mode="eval").body
    call = node if isinstance(node, ast.Call) else None
    name = ast.unparse(call.func if call else node).removeprefix("sp.").removeprefix("pipe.")
    if is_argument:
        rows = reference("")
    else:
        rows = reference(rf"(?:pipe\.)?{re.escape(name)}[(`]")
        assert rows or name in OF_PYTHON, f"{name} is not public"
        is_graph = (ROOT / "graphs" / "shardgraphs" / f"{name}.py").exists()
        assert name in (usage.strings if is_graph else usage.names), f"no test uses {name}"
    for keyword in call.keywords if call else ():
        assert any(re.search(rf"[( ]{keyword.arg}[=,)]", row.split("`")[1]) for row in rows), (
            f"there is no argument {keyword.arg}"
        )
        assert (keyword.arg, literal(keyword.value)) in usage.arguments, (
            f"no test passes {ast.unparse(keyword)}"
        )


def check(answer, links):
    usage = usage_of(links)
    for code in re.findall(r"`([^`]+)`", answer):
        (check_command if code.startswith("shardpipes ") else check_python)(code, usage)


@pytest.mark.parametrize(("answer", "links"), answers())
def test_an_answer_shows_public_code_that_its_tests_run(answer, links):
    check(answer, links)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ("`in_memory_cached()`", "is not public"),
        ("`with_epoch(n)`", "no test uses with_epoch"),
        ("`DataLoader2(mark_pads=True)`", "no argument mark_pads"),
        ("`train=True`", "no test passes train=True"),
        ("`shardpipes inspect URLS`", "no test passes inspect"),
    ],
)
def test_a_wrong_answer_is_noticed(answer, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(answer, '[test](../tests/test_stories.py "test_a_small_validation_set")')


def test_the_answers_are_found():
    assert len(answers()) > 20
