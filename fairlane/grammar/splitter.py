"""Parts a reply's text, as it comes, into thinking, content and tool calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from fairlane.grammar.calls import MOST_BREAKS_AFTER_THINKING, THINK_END, THINK_START
from fairlane.grammar.spec import Spec
from fairlane.tokenize.detokenizer import partial_match

_STRUCTURE: Final = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass
class ToolCall:
    name: str
    arguments: str = ""


@dataclass
class Parts:
    """What is new. A call's first piece has its name, and the later ones have none."""

    reasoning: str = ""
    calls: dict[int, ToolCall] = field(default_factory=dict)  # by index

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.calls)

    def extend(self, later: "Parts") -> None:
        self.reasoning += later.reasoning
        for index, piece in later.calls.items():
            self.calls.setdefault(index, ToolCall(piece.name)).arguments += piece.arguments


class Splitter:
    """The parts do not depend on where the text was cut. From a call's trigger on, the grammar fixes the markup."""

    def __init__(self, spec: Spec) -> None:
        self.calls: list[ToolCall] = []
        self._tools = spec.tools
        self._triggers = spec.tools.format.triggers(beside_json=spec.answer is not None) if spec.tools else []
        self._calls_after_text = bool(spec.tools and spec.tools.format.after_text and spec.answer is None)
        self._new = Parts()
        self._held = self._content = ""
        self._depth, self._in_string = 0, False
        # A state reads what it can of the held text, and says whether the next state should go on at once.
        states = {"off": self._answer_start, "optional": self._maybe_thinking, "open": self._thinking}
        self._state: Callable[[], bool] = states[spec.thinking]

    def feed(self, text: str) -> str:
        """Returns the new content. The rest waits for `take`."""
        self._held += text
        while self._state():
            pass
        content, self._content = self._content, ""
        return content

    def flush(self, *, cut_short: bool) -> str:
        """The content that was held back. In a reply that was cut short, what may be the start of markup is dropped."""
        held, self._held = self._held, ""
        if self._state == self._after_thinking or (cut_short and held.strip()):
            return ""
        if self._state == self._thinking:
            self._new.reasoning += held
        return held if self._state in (self._maybe_thinking, self._answer_start, self._text) else ""

    def take(self) -> Parts:
        new, self._new = self._new, Parts()
        return new

    def _go(self, state: Callable[[], bool], skipped_chars: int = 0) -> bool:
        self._state, self._held = state, self._held[skipped_chars:]
        return True

    def _maybe_thinking(self) -> bool:
        if self._held.startswith(THINK_START):
            return self._go(self._thinking, len(THINK_START))
        return not THINK_START.startswith(self._held) and self._go(self._answer_start)

    def _thinking(self) -> bool:
        end = self._held.find(THINK_END)
        cut = end if end >= 0 else partial_match(self._held, THINK_END)
        self._new.reasoning += self._held[:cut]
        self._held = self._held[cut:]
        return end >= 0 and self._go(self._after_thinking, len(THINK_END))

    def _after_thinking(self) -> bool:
        start = self._held[:MOST_BREAKS_AFTER_THINKING]
        breaks = len(start) - len(start.lstrip("\n"))
        return (breaks < len(start) or breaks == MOST_BREAKS_AFTER_THINKING) and self._go(self._answer_start, breaks)

    def _answer_start(self) -> bool:
        if trigger := next(filter(self._held.startswith, self._triggers), None):
            return self._begin_calls(trigger, 0)
        return not any(trigger.startswith(self._held) for trigger in self._triggers) and self._go(self._text)

    def _text(self) -> bool:
        triggers: Sequence[str] = self._triggers if self._calls_after_text else ()
        found = min(((at, trigger) for trigger in triggers if (at := self._held.find(trigger)) >= 0), default=None)
        cut = found[0] if found else min((partial_match(self._held, t) for t in triggers), default=len(self._held))
        text = self._held[:cut].rstrip() if triggers else self._held  # blanks before a call are not content
        self._content += text
        if found:
            return self._begin_calls(found[1], cut)
        self._held = self._held[len(text) :]
        return False

    def _begin_calls(self, trigger: str, at: int) -> bool:
        assert self._tools
        self._before_name = self._tools.format.leads[trigger]
        return self._go(self._name, at + len(trigger))

    def _name(self) -> bool:
        assert self._tools
        ending = self._tools.format.before_arguments
        if (end := self._held.find(ending, len(self._before_name))) < 0:
            return False
        name = self._held[len(self._before_name) : end]
        self._new.calls[len(self.calls)] = ToolCall(name)
        self.calls.append(ToolCall(name))
        self._before_name = self._tools.format.between
        return self._go(self._arguments, end + len(ending))

    def _arguments(self) -> bool:
        end = len(self._held)
        for mark in _STRUCTURE.finditer(self._held):
            if mark[0] == "\\":  # what it escapes is still to come
                end = mark.start()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self._add_arguments(mark.end())
                    return self._go(self._name)
        self._add_arguments(end)
        return False

    def _add_arguments(self, count: int) -> None:
        if count:
            self._new.calls.setdefault(len(self.calls) - 1, ToolCall("")).arguments += self._held[:count]
            self.calls[-1].arguments += self._held[:count]
            self._held = self._held[count:]
