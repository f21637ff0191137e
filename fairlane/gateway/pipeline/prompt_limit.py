"""`max_prompt_tokens`: the longest prompt that a tenant, or one of its keys, may send."""

from typing import Final, NamedTuple

from fairlane.gateway.errors import GatewayError
from fairlane.tenancy.meter import MAX_PROMPT_TOKENS
from fairlane.tenancy.records import Key, Tenant
from fairlane.tenancy.store_api import MeterStore

# A prompt is counted at least this far, because the encoder also bounds the text that a chat template reads and drops.
_MIN_COUNTED_TOKENS: Final = 4096


class PromptLimit(NamedTuple):
    tokens: int
    is_keys: bool = False

    @property
    def counted_tokens(self) -> int:
        """After which tokenizing may give up."""
        return max(_MIN_COUNTED_TOKENS, 2 * self.tokens)

    def refusal(self, param: str, prompt_tokens: int | None) -> GatewayError:
        """`prompt_tokens` is None if the tokenizer gave up counting."""
        # LiteLLM, LangChain and Claude Code recognise this wording, and read the two numbers.
        size = f"{prompt_tokens} tokens > {self.tokens} maximum" if prompt_tokens else f"over {self.tokens} tokens"
        message = (
            f"The prompt is too long: {size}. The maximum context length of a prompt is {self.tokens:,} tokens for "
            f"this {'API key' if self.is_keys else 'account'} ({MAX_PROMPT_TOKENS}). Shorten {param}."
        )
        title = f"key.{MAX_PROMPT_TOKENS}" if self.is_keys else MAX_PROMPT_TOKENS
        return GatewayError(400, message, param=param, code="context_length_exceeded", limit=title)


async def prompt_limit(meter: MeterStore, tenant: Tenant, key: Key | None) -> PromptLimit | None:
    """The lower of the tenant's and the key's. Only a key with limits of its own needs the store."""
    own = tenant.limits.max_prompt_tokens
    if key and key.budget_id:
        status = meter.recent_status(tenant.id, key.id) or await meter.limit_status(tenant.id, key.id)
        if (lowest := status.max_prompt_tokens) and lowest != own:
            return PromptLimit(lowest, is_keys=lowest != status.scopes[0].limits.max_prompt_tokens)
    return PromptLimit(own) if own else None
