"""A hosted model that generates text."""

from collections.abc import Sequence

from fairlane.config import Settings
from fairlane.engine_api import Capacity, KVFormat
from fairlane.gateway.pipeline.catalogue import HostedModel
from fairlane.gateway.pipeline.logits_processors import LogitsProcessors
from fairlane.gateway.pipeline.preprocess import Preprocessor
from fairlane.gateway.pipeline.request import GenerationRequest
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.pipeline.structured_output import StructuredOutput
from fairlane.grammar.runtime import GrammarRuntime
from fairlane.grammar.service import GrammarService


class GenerativeModel(HostedModel):
    task = "generate"

    def __init__(
        self,
        served: ServedModel,
        settings: Settings,
        capacity: Capacity,
        grammar_runtime: GrammarRuntime | None = None,
        kv_format: KVFormat | None = None,
        processors: LogitsProcessors | None = None,
    ) -> None:
        super().__init__(
            name=served.name, context_tokens=served.context_tokens, capacity=capacity, created_at=served.created_at
        )
        grammars = None
        if grammar_runtime:
            grammars = GrammarService(
                grammar_runtime,
                compile_s=settings.grammar_timeout,
                jump_forward=settings.forced_text,
                cores=settings.threads,
            )
        self.served = served
        self.kv_format = kv_format  # if its KV pages are exchanged with other replicas
        self.structured_output = StructuredOutput(grammars)
        self.preprocessor = Preprocessor(served, self.structured_output, processors or LogitsProcessors(), settings)

    async def tokenize(self, request: GenerationRequest, queue: str) -> Sequence[int]:
        """The tokens that the request's first prompt would be billed for, even if they overflow the context."""
        self.preprocessor.validate(request)
        return await self.preprocessor.tokenize(request, queue)

    def forget(self, tenant_id: str) -> None:
        self.structured_output.forget(tenant_id)

    def close(self) -> None:
        self.structured_output.close()
