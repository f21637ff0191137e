"""What a request asks its reply to be, as plain data, and what compiling that gives."""

from typing import Literal
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from fairlane.grammar.calls import CallFormat

Thinking = Literal["off", "optional", "open"]  # "open": the prompt has opened the thinking already
EngineName = Literal["xgrammar", "llguidance"]


class Problem(Struct, frozen=True):
    """A keyword that cannot be enforced. `pointer` is the JSON Pointer of the schema that holds it."""

    pointer: str
    keyword: str
    message: str

    def place(self) -> str:
        """As a URI fragment, so it is safe in a header."""
        return "#" + quote(f"{self.pointer}/{self.keyword}" if self.keyword else self.pointer, safe="/$")


class GrammarRefusal(Exception):
    """`param` names the request's field that is at fault."""

    def __init__(self, problems: list[Problem], param: str = "") -> None:
        super().__init__(problems, param)
        self.problems = problems
        self.param = param


class TooLarge(GrammarRefusal):
    """The grammar is well formed, but over a limit."""


def too_large(message: str) -> TooLarge:
    return TooLarge([Problem("", "", message)])


def refusal(message: str, pointer: str = "", keyword: str = "") -> GrammarRefusal:
    return GrammarRefusal([Problem(pointer, keyword, message)])


class Schema(Struct, frozen=True, tag=True):
    param: str
    source: bytes  # JSON
    strict: bool


class Pattern(Struct, frozen=True, tag=True):
    param: str
    source: str


class Choices(Struct, frozen=True, tag=True):
    param: str
    texts: tuple[str, ...]


class Written(Struct, frozen=True, tag=True):
    """A tenant's own grammar, in GBNF or Lark."""

    param: str
    source: str


Answer = Schema | Pattern | Choices | Written


class Tools(Struct, frozen=True):
    format: CallFormat
    schemas: dict[str, Schema]  # by name
    required: bool
    parallel: bool


class Spec(Struct, frozen=True):
    """With neither an answer nor required tools, the reply may be any text."""

    answer: Answer | None = None
    tools: Tools | None = None
    thinking: Thinking = "off"

    @property
    def constrains(self) -> bool:
        return bool(self.answer or self.tools)

    @property
    def lax_schemas(self) -> list[Schema]:
        schemas = [self.answer, *(self.tools.schemas.values() if self.tools else ())]
        return [schema for schema in schemas if isinstance(schema, Schema) and not schema.strict]

    def loosened(self) -> "Spec":
        """With any JSON in place of each schema that is not strict."""
        loose = {schema: replace(schema, source=b"true") for schema in self.lax_schemas}
        tools = self.tools and replace(self.tools, schemas={n: loose.get(s, s) for n, s in self.tools.schemas.items()})
        return replace(
            self,
            answer=loose.get(self.answer, self.answer) if isinstance(self.answer, Schema) else self.answer,
            tools=tools,
        )

    @property
    def param(self) -> str:
        return self.answer.param if self.answer else "tools"


class Source(Struct, frozen=True):
    """A grammar in a form that its engine loads quickly."""

    engine: EngineName
    text: str
    unenforced: tuple[tuple[str, Problem], ...] = ()  # each with the field that holds its schema
