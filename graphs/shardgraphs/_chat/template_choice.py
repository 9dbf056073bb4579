"""Choosing the chat templates from a model's own and from the options of a graph."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

import shardpipes as sp
from shardgraphs._chat.template import Template


def chosen_templates(
    processor: Any,
    chat_template: str | None,
    chat_template_kwargs: Mapping[str, Any] | None,
    date: datetime.date | str,
    image_token: str | None,
) -> tuple[Template, Template]:
    """Return the templates for conversations without tools and with them, which few models set apart."""
    if not isinstance(variables := chat_template_kwargs or {}, Mapping):
        raise sp.GraphError(f"chat_template_kwargs must be a dict, not {variables!r:.40}.")
    plain, for_tools = _template_sources(processor, chat_template, "tools" in variables)
    if unread := [name for name in variables if name not in plain + for_tools]:
        raise sp.GraphError(
            f"The chat template has no variable {unread[0]!r}, which chat_template_kwargs sets."
        )
    try:
        day = date if isinstance(date, datetime.date) else datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise sp.GraphError(f'date must be a date, or text such as "2024-07-26", not {date!r}.') from None
    tokenizer = getattr(processor, "tokenizer", processor)
    templates = {
        source: Template(tokenizer, source, variables, day, image_token) for source in {plain, for_tools}
    }
    return templates[plain], templates[for_tools]


def _template_sources(processor: Any, given: str | None, has_tools: bool) -> tuple[str, str]:
    own = processor.chat_template or getattr(processor, "tokenizer", processor).chat_template or {}
    named: Mapping[str, str] = own if isinstance(own, Mapping) else {"default": own}
    if given is not None:
        if given not in named and "{" not in str(given):
            raise sp.GraphError(
                f"chat_template must be the text of a template, not a name or a path: {given!r}."
            )
        return named.get(given, given), named.get(given, given)
    if "default" not in named:
        raise sp.GraphError(
            "The tokenizer has no chat template. Use an instruction model's, or pass chat_template."
        )
    for_tools = named.get("tool_use", named["default"])
    return for_tools if has_tools else named["default"], for_tools
