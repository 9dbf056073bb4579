"""Keeps the secrets in the names of shards, and in what other programs say about them, out of sight.

Secrets take too many forms to be listed. So `shown` keeps only those parts of a name that are known to say
where the shard is, and `scrubbed` takes all the other parts out of any text that quotes them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

MASK = "***"

# A login with no password is a token for HTTP, but for Azure it is the name of a container.
_LOGIN = r"(https?://)(?:[^/\s]+|{user}{password})(?=@)|(://{user}){password}(?=@)"
_USER = r"[^/\s:\[]*:(?!\d+/)"
# In other URLs than those of HTTP, a question mark with no `=` after it is part of a glob.
_QUERY = r"""(https?://[^\s'"?]+\?|\?(?=[^\s'"]*=))"""
_PRIVATE_IN_URL = [
    re.compile(_LOGIN.format(user=_USER, password=r"[^@]*(?:@[^/@]*)*")),
    re.compile(rf"(?s){_QUERY}.+"),
]
_PRIVATE_IN_TEXT = [
    re.compile(_LOGIN.format(user=_USER, password=r"[^@\s]*(?:@[^/@\s]*)*")),
    re.compile(rf"""{_QUERY}[^\s'"]+"""),
]
_URL = re.compile(r"(\w+::)*[\w+]+://")

_SHELL_WORD = re.compile(r"""(?s)((?:\\.|'[^']*'?|"(?:\\.|[^"\\])*"?|[^\s|&;()<>'"])+)""")
_SETTING = re.compile(r"--[a-z-]+=|[A-Z][A-Z\d_]*=(?!=|$)")
_OPTION = re.compile(r"-[A-Za-z]{1,4}|--[a-z-]+")
_DATA_FILE = r"[\w.,{}*%-]+\.(?i:tar|t[gx]z|tbz2?|tzst|gz|bz2|xz|zstd?|jsonl?|ndjson|parquet|txt)"
_ALWAYS_SHOWN = re.compile(
    rf"-|{_OPTION.pattern}|\$\w+|\$\{{\w+\}}|(?:\w+:)?(?:[\w./,{{}}*%~$-]*/)?{_DATA_FILE}"
)
_SHOWN_AS_ARGUMENT = re.compile(r"\S{1,3}|0*\d{1,4}|(?:\.{0,2}|~|\$\w+|\$\{\w+\})/[\w./,{}*~$-]*")
"""Words that are too short to be secret, numbers of shards, and paths. An option's value never counts."""
_PROGRAM = re.compile(r"[\w./~$-]+")

_PUBLIC_OPTIONS = {"endpoint_url", "endpoint", "region_name", "profile", "account_name", "project", "host"}
_PART_OF_A_SECRET = re.compile(r"""[^\s'"=:;&,?@]{5,}""")

_USUAL_SECRETS = re.compile(
    r"""(?ix)
      (https?://)[^/\s]+(?=@) | (://[^/\s:]*:)[^/\s]+(?=@)
    | (https?://[^\s'"?]+\?)[^\s'"]+
    | ((?:authorization|cookie|[\w-]*(?:token|api-?key)):\s*)[^'"\n]+
    | (\bbearer\s+ | (?:secret|token|password|credential|signature|access_?key|api_?key)\w*=['"]?)[^\s'"&]+
    | (\s(?:-u|--user|--[\w-]*(?:password|token|secret|key))[=\s]\s*['"]?)[^\s'"]+
    """
)


def redact(text: str) -> str:
    """Mask the usual forms of passwords, tokens and signatures. This misses others, so prefer `shown`.

    A state holds digests of commands, and of the default names of a mixture's entries, in this form. It
    thus still fits when a token has been renewed, and the patterns are part of the stored format.
    """
    return _masked(_USUAL_SECRETS, text)


def shown(name: str) -> str:
    """Return a shard's name as samples, errors and logs show it.

    A path stays as it is, and a URL loses its password and its query. A command keeps its programs, the names
    of its options and variables, and the words that name files.
    """
    if ":" not in name:
        return name
    if command := re.search(r"(?s)(?:^|(?<=::))pipe:(.*)", name):
        parts = "".join(public for _, public, _ in _command_parts(command[1]))
        return f"{shown(name[: command.start()])}pipe:{parts}"
    if "://" not in name:
        return name
    for pattern in _PRIVATE_IN_URL if _URL.match(name) else _PRIVATE_IN_TEXT:
        name = _masked(pattern, name)
    return name


def scrubbed(text: str, name: str, options: Mapping[str, object] | None) -> str:
    """Return what a store, a client or a command has said about a shard, without secrets.

    Those are the parts of the name that `shown` hides, the `storage_options`, and the values of the variables
    that a command names. Credentials that a client has found by itself are recognised by their form.
    """
    for pattern in (*_PRIVATE_IN_TEXT, _USUAL_SECRETS):
        text = _masked(pattern, text)
    if name.startswith("pipe:"):
        parts = _command_parts(name.removeprefix("pipe:"))
        private = [word for word, _, may_be_secret in parts if may_be_secret]
        private += variables_of(name).values()
    else:
        private = [name, *_texts_in(options)]
    public = shown(name)
    found = {part for one in private for part in _PART_OF_A_SECRET.findall(f"{one} {unquote(one)}")}
    for part in sorted(found, key=len, reverse=True):
        text = text if part in public else text.replace(part, MASK)
    return text


def variables_of(command: str) -> dict[str, str]:
    """Return the environment variables that a shell command names, with their values."""
    return {name: os.environ[name] for name in re.findall(r"\$\{?(\w+)", command) if name in os.environ}


def _masked(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match with the group that it starts with, and the mask."""
    return pattern.sub(lambda match: match[match.lastindex or 0] + MASK, text)


def _command_parts(command: str) -> Iterator[tuple[str, str, bool]]:
    """Give each part of a command as it was typed and as it is shown, and say if it may hold a secret.

    An argument of plain letters is not shown, but may stay in a message, which it often is a word of.
    """
    *pieces, end = _SHELL_WORD.split(command)
    is_program, is_value = True, False
    for gap, word in zip(pieces[::2], pieces[1::2], strict=True):
        is_program = is_program or bool(re.search(r"[|;(]|(?<![<>])&", gap))
        setting = _SETTING.match(word)
        if setting:
            public = setting[0] + _shown_word(word[setting.end() :], None)
        else:
            public = _shown_word(word, _PROGRAM if is_program else None if is_value else _SHOWN_AS_ARGUMENT)
        is_prose = not is_value and re.fullmatch(r"""[A-Za-z\s'".,!-]+""", word) and word[0] != "-"
        yield gap + word, gap + public, public != word and not is_prose
        is_program, is_value = is_program and bool(setting), bool(_OPTION.fullmatch(word))
    yield end, end, False


def _shown_word(word: str, also_shown: re.Pattern[str] | None) -> str:
    text = re.sub("['\"]", "", word)
    if _ALWAYS_SHOWN.fullmatch(text) or (also_shown and also_shown.fullmatch(text)):
        return word
    if _URL.match(text) and not re.search(r"\s", text):
        return word if shown(text) == text else shown(text)
    files = re.findall(rf"(?<=[/\s=]){_DATA_FILE}(?=[\s?]|$)", text)
    return f"{MASK}/{files[-1]}" if files else MASK


def _texts_in(value: object) -> Iterator[str]:
    """Give the strings at any depth of some options, except those that say where the store is."""
    if isinstance(value, Mapping):
        value = [part for name, part in value.items() if name not in _PUBLIC_OPTIONS]
    if isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part)
    elif isinstance(value, str | bytes):
        yield os.fsdecode(value)
