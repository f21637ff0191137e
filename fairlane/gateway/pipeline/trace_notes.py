"""What a trace may say of a request's body: its model and its numbers, and none of its text."""

from fairlane.gateway.observability.request_stats import TraceNotes
from fairlane.gateway.pipeline.request import GenerationRequest

_MAX_MODEL_CHARS = 256
_SAMPLING = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")


def note_model(notes: TraceNotes, name: str) -> None:
    notes.model = name[:_MAX_MODEL_CHARS]


def note_request(notes: TraceNotes, request: GenerationRequest) -> None:
    sampling = request.sampling
    note_model(notes, request.model)
    notes.choices = request.n
    notes.sampling = {name: getattr(sampling, name) for name in _SAMPLING}
    notes.sampling["top_k"] = None if sampling.top_k is None else float(sampling.top_k)  # the conventions' type
