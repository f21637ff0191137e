"""Lets a model ask its own questions: it continues its chat template from where a user's message begins.

The method is Magpie's (Xu et al., 2024). A model with no chat template simply writes on from its start token.
"""

from typing import Final, NamedTuple

from fairlane.errors import StartupError
from fairlane.tokenize.chat_template import ChatTemplateError, Conversation
from fairlane.tokenize.encoder import PromptEncoder

_MARK: Final = "\ue000"  # a private-use character, which no template treats specially


class Frame(NamedTuple):
    """The tokens around a user's message, up to where the reply begins."""

    before: list[int]
    after: list[int]


def read_frame(encoder: PromptEncoder, end_token: int) -> Frame:
    if not encoder.template:
        return Frame(encoder.add_special_tokens([]) or [end_token], [])
    try:
        text = encoder.template.render(Conversation([{"role": "user", "content": _MARK}]))
    except ChatTemplateError as error:
        raise StartupError(f"the chat template refuses a conversation of one user's message: {error}") from error
    before, _, after = (encoder.tokenizer.encode(part, add_special_tokens=False).ids for part in text.partition(_MARK))
    return Frame(before or [end_token], after)
