"""The markup in which models write tool calls and thinking."""

from typing import Final

from msgspec import Struct

THINK_START: Final = "<think>"
THINK_END: Final = "</think>"
MOST_BREAKS_AFTER_THINKING: Final = 2


class CallFormat(Struct, frozen=True):
    """Calls are: a trigger, its lead, NAME, `before_arguments`, ARGUMENTS, then `between` and a NAME, or `closing`."""

    name: str
    leads: dict[str, str]  # by trigger
    before_arguments: str
    between: str
    closing: str  # no longer than `between`
    after_text: bool = True  # or else a trigger counts only at the start of the answer

    def triggers(self, *, beside_json: bool) -> list[str]:
        """One that begins like a document cannot be told from it in time."""
        return [trigger for trigger in self.leads if not (beside_json and trigger.startswith("{"))]


_NAME: Final = '{"name": "'
_ARGUMENTS: Final = '", "arguments": '
_TAGGED: Final = (
    {"<tool_call>": f"\n{_NAME}"},
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
)

GENERIC: Final = CallFormat("generic", *_TAGGED)
HERMES: Final = CallFormat("hermes", *_TAGGED)
# Granite 3.1 is told to write the second trigger, and writes the first.
GRANITE: Final = CallFormat(
    "granite", dict.fromkeys(("<tool_call>", "<|tool_call|>"), f"[{_NAME}"), _ARGUMENTS, f"}}, {_NAME}", "}]"
)
LLAMA: Final = CallFormat(
    "llama3", {'{"name":': ' "', "<|python_tag|>": _NAME}, '", "parameters": ', f"}}; {_NAME}", "}", after_text=False
)
MISTRAL: Final = CallFormat("mistral", {"[TOOL_CALLS]": f"[{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_SPACED: Final = CallFormat("mistral", {"[TOOL_CALLS]": f" [{_NAME}"}, _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_BARE: Final = CallFormat("mistral", {"[TOOL_CALLS]": ""}, "[ARGS]", "[TOOL_CALLS]", "")

# Special tokens that are spelt out in a reply that is read for calls or thinking.
MARKERS: Final = (
    *(THINK_START, THINK_END, "<tool_call>", "</tool_call>"),
    *("<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
)


def detect_format(template: str) -> CallFormat:
    """From the source of a chat template."""
    if "tools" not in template:
        return GENERIC
    signs = [
        ("[ARGS]", MISTRAL_BARE),
        ("[TOOL_CALLS] [", MISTRAL_SPACED),
        ("[TOOL_CALLS]", MISTRAL),
        ("<|tool_call|>", GRANITE),
        ("<tool_call>", HERMES),
        ("<|start_header_id|>", LLAMA),
    ]
    return next((found for sign, found in signs if sign in template), GENERIC)
