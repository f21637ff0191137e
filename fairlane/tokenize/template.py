"""A model's own chat template, run in a sandboxed Jinja with the functions that such templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fairlane.errors import StartupError
from fairlane.files import read_json, read_text

Message = Mapping[str, str]


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now(UTC).strftime(pattern),
            "tools": None,
            "documents": None,
            **named_tokens,
        }
        try:
            self._template = environment.from_string(source)
            self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy for each rendering
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template has an error on line {error.lineno}: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusal(str(error)) from error


def read_named_tokens(folder: Path) -> dict[str, str]:
    """bos_token, eos_token and their like."""
    config = read_json(folder / "special_tokens_map.json", optional=True)
    config |= read_json(folder / "tokenizer_config.json", optional=True)
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


def read_template(folder: Path) -> ChatTemplate | None:
    if (path := folder / "chat_template.jinja").exists():
        source = read_text(path)
    else:
        source = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template", "")
    if isinstance(source, list):
        source = next((e.get("template") for e in source if isinstance(e, dict) and e.get("name") == "default"), "")
    if source and not isinstance(source, str):
        raise StartupError(f"{folder / 'tokenizer_config.json'}: chat_template must be text, or a list of named ones")
    return ChatTemplate(source, read_named_tokens(folder)) if source else None
