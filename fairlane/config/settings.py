"""Every setting, with its type, range, default and help."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from msgspec import Meta

from fairlane.config.kv_events import KVEventsConfig
from fairlane.engine_api import DEFAULT_MAX_SLOWDOWN, Tier
from fairlane.prices import Price

# A type's title is its placeholder in --help.
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Limit = Annotated[int, Meta(ge=1, le=10**14)]
Port = Annotated[int, Meta(ge=0, le=65535, title="PORT")]
Seconds = Annotated[float, Meta(gt=0, le=86_400, title="SECONDS")]
SecondsOrZero = Annotated[float, Meta(ge=0, le=86_400, title="SECONDS")]
Milliseconds = Annotated[float, Meta(gt=0, le=86_400_000, title="MS")]
Days = Annotated[float, Meta(gt=0, le=3650, title="DAYS")]
Fraction = Annotated[float, Meta(gt=0, le=1, title="FRACTION")]
Size = Annotated[int, Meta(ge=1, title="SIZE")]  # bytes; also written as 512MiB or 2GB
Name = Annotated[str, Meta(min_length=1, title="NAME")]
Address = Annotated[str, Meta(min_length=1, title="ADDRESS")]
Url = Annotated[str, Meta(min_length=1, title="URL")]
FilePath = Annotated[str, Meta(min_length=1, title="FILE")]
FolderPath = Annotated[str, Meta(min_length=1, title="FOLDER")]
Prices = Annotated[dict[Tier, Price], Meta(title="JSON")]
Origins = Annotated[tuple[str, ...], Meta(title="LIST")]  # each as a browser sends it, or "*" alone
Classes = Annotated[tuple[str, ...], Meta(title="LIST")]  # each as module:Class
Models = Annotated[tuple[dict[str, Any], ...], Meta(title="LIST")]  # each as config/models.py returns it
ToolCallParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "gemma4", "glm45", "glm47", "granite", "hermes", "llama3_json", "mistral",
    "openai", "qwen3_coder", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal["auto", "deepseek_r1", "gemma4", "glm45", "granite", "none", "openai_gptoss", "qwen3"]


def _help(text: str) -> Any:
    return Meta(description=text)


NEED_DRAFT_MODEL = ("draft", "eagle", "medusa")  # of --speculative. auto may have one, and the rest take none


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is a flag, a variable and a key of the file. None is off, or chosen at startup."""

    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    host: Annotated[Address, _help("Address on which the API listens.")] = "127.0.0.1"
    port: Annotated[Port, _help("Port on which the API listens; 0 picks a free one.")] = 8000
    admin_host: Annotated[Address, _help("Address on which /admin and /metrics listen, if --admin-port is set.")] = (
        "127.0.0.1"
    )
    admin_port: Annotated[Port | None, _help("Serve /admin and /metrics on this port only. Default: on --port.")] = None
    ssl_certfile: Annotated[
        FilePath | None, _help("Serve HTTPS with this PEM certificate chain. Default: plain HTTP.")
    ] = None
    ssl_keyfile: Annotated[
        FilePath | None, _help("PEM private key for --ssl-certfile, unless that file contains it.")
    ] = None
    allowed_origins: Annotated[
        Origins,
        _help(
            "Comma-separated origins, such as https://app.example.com, whose web pages may call the API (CORS); * "
            "allows all. Default: none."
        ),
    ] = ()
    data_dir: Annotated[FolderPath, _help("Folder for the database of tenants, API keys and usage.")] = (
        platformdirs.user_data_dir("fairlane")
    )
    redis_url: Annotated[
        Url | None,
        _help("Keep tenants, API keys and usage in this Redis instead of --data-dir, so that replicas share them."),
    ] = None
    redis_accept_data_loss: Annotated[
        bool,
        _help(
            "Use a Redis that has lost usage records or key changes, or whose settings would lose them in a crash. "
            "Lost usage is never billed, and a revoked key may work again."
        ),
    ] = False
    ledger_url: Annotated[
        Url | None,
        _help(
            "Move usage records from Redis to this PostgreSQL database, as postgresql://USER:PASSWORD@HOST/DATABASE. "
            "Default: they stay in Redis's memory."
        ),
    ] = None
    ledger_max_backlog: Annotated[
        Limit, _help("Usage records that may wait in Redis for --ledger-url before new requests are refused.")
    ] = 1_000_000
    ledger_accept_data_loss: Annotated[
        bool,
        _help(
            "Use a --ledger-url that lacks usage records which have left Redis. Exports, backups and reports of parts "
            "of an hour then lack them."
        ),
    ] = False
    served_model_name: Annotated[
        Name | None, _help("Model name that the API uses. Default: the model's hub name or folder, as given.")
    ] = None
    extra_models: Annotated[
        Models, _help("Comma-separated hub names or folders of further models to serve. Default: none.")
    ] = ()
    revision: Annotated[Name | None, _help("Branch, tag or commit of a Hugging Face hub model. Default: main.")] = None
    generation_config: Annotated[
        Literal["auto", "ignore"],
        _help(
            "auto takes default sampling parameters from the model's generation_config.json; ignore takes only its "
            "EOS tokens."
        ),
    ] = "auto"
    chat_template: Annotated[FilePath | None, _help("Jinja chat template. Default: the model's own.")] = None
    tool_call_parser: Annotated[
        ToolCallParser, _help("Format of the model's tool calls; auto detects it from the chat template.")
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser, _help("Format of the model's reasoning; auto detects it from the chat template.")
    ] = "auto"
    schema_in_prompt: Annotated[
        bool, _help("In chat, add response_format's JSON schema to the prompt. It is billed as prompt tokens.")
    ] = True
    logits_processors: Annotated[
        Classes,
        _help(
            "Comma-separated logits processors to install, each as module:Class. A request gives their arguments in "
            "vllm_xargs. Default: none."
        ),
    ] = ()

    device: Annotated[
        Literal["auto", "cpu", "cuda"], _help("Device that runs the model; auto is cuda if there is a supported GPU.")
    ] = "auto"
    backend: Annotated[
        Literal["auto", "reference", "cpu", "triton"],
        _help("Kernels that run the model; auto is triton on a GPU, else cpu. reference is plain torch, and slow."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        _help("Data type of the weights; auto keeps the checkpoint's."),
    ] = "auto"
    threads: Annotated[
        Count | None,
        _help(
            "Number of threads for CPU kernels and tokenization. Default: the physical cores that this process may use."
        ),
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"], _help("auto loads the checkpoint; dummy uses random weights, for benchmarks.")
    ] = "auto"

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        _help("Context length: maximum prompt plus output tokens of a sequence. Default: the model's."),
    ] = None
    max_num_seqs: Annotated[
        Count | None, _help("Maximum number of sequences in one engine step. Default: 32, or 256 on a GPU.")
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        _help(
            "Maximum number of tokens in one engine step. Default: measured at startup, to keep time to first token "
            "low."
        ),
    ] = None
    max_slowdown: Annotated[
        Annotated[float, Meta(ge=1.1, le=1000)],
        _help(
            "Factor by which one tenant's load may lengthen the token gap of another's stream. A higher one gives "
            "more throughput."
        ),
    ] = DEFAULT_MAX_SLOWDOWN
    block_size: Annotated[Count, _help("Number of tokens in one page of the KV cache.")] = 16
    kv_cache_memory: Annotated[
        Size | None,
        _help(
            "Size of the KV cache, such as 512MiB. Default: on a CPU, up to 4GiB and a quarter of free memory; on a "
            "GPU, set by --gpu-memory-utilization."
        ),
    ] = None
    state_snapshot_memory: Annotated[
        Size | None,
        _help(
            "The part of the KV cache that keeps snapshots of linear attention's state for later requests, such as "
            "2GiB. Default: an eighth."
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16", "int16", "fp8"],
        _help(
            "Data type of the KV cache. int16 is for CPUs, and more precise than float16. auto is int16 where weights "
            "are multiplied as integers, bfloat16 on a GPU with bfloat16 weights, and else float16."
        ),
    ] = "auto"
    cpu_activations: Annotated[
        Literal["auto", "float32", "int16", "bfloat16", "int8"],
        _help(
            "Data type that the CPU multiplies weights in. int16 is nearly as precise as float16; bfloat16 is coarser, "
            "and uses AMX; int8 is coarser, and is faster for 4-bit integer weights. From AVX2 on, auto is int16, or "
            "int8 with --quantization int4. It is float32 with a float32 KV cache."
        ),
    ] = "auto"
    gpu_memory_utilization: Annotated[
        Fraction | None,
        _help("Fraction of a GPU's memory to use, up to 1, unless --kv-cache-memory is set. Default: 0.9."),
    ] = None
    quantization: Annotated[
        Literal["int8", "fp8", "int4"] | None,
        _help(
            "Quantize the weights at load: int8 on a CPU, fp8 on a GPU, or int4 on either. A checkpoint that is "
            "already quantized needs no flag. Default: off."
        ),
    ] = None
    kv_host_memory: Annotated[
        Size | None, _help("Host memory for offloading evicted KV cache pages, such as 8GiB. Default: off.")
    ] = None
    kv_disk_space: Annotated[
        Size | None,
        _help("Disk space in --data-dir for offloading evicted KV cache pages, such as 50GiB. Default: off."),
    ] = None
    kv_compression: Annotated[
        Literal["off", "snapkv", "h2o"],
        _help(
            "Drop the least attended tokens from long sequences' KV cache, which saves memory and changes replies: "
            "snapkv once after the prompt, h2o throughout."
        ),
    ] = "off"
    kv_compression_tokens: Annotated[
        Annotated[int, Meta(ge=64, le=2**31 - 1)] | None,
        _help("Number of tokens that --kv-compression keeps in a sequence's KV cache. Default: 2048."),
    ] = None
    speculative: Annotated[
        Literal["auto", "off", "ngram", "draft", "eagle", "medusa", "mtp"],
        _help(
            "Speculative decoding: ngram drafts by prompt lookup; draft, eagle and medusa with that kind of "
            "--draft-model; and mtp with the checkpoint's own layer. auto takes whichever is there, and speculates "
            "only while that gains."
        ),
    ] = "auto"
    draft_model: Annotated[
        Name | None,
        _help(
            "Hub name or folder of what drafts for speculative decoding: an EAGLE-3 or Medusa head made for the main "
            "model, or a small model with its tokenizer."
        ),
    ] = None

    max_loras: Annotated[
        Annotated[int, Meta(ge=0, le=4096)] | None,
        _help(
            "Number of LoRA adapters that each model holds in memory at once. Others are read when used, and 0 turns "
            "adapters off. Default: 32, or as many as fit in 3% of a GPU."
        ),
    ] = None
    max_lora_rank: Annotated[Annotated[int, Meta(ge=1, le=512)], _help("Highest rank of a LoRA adapter.")] = 64
    max_adapter_size: Annotated[Size, _help("Maximum size of an uploaded LoRA adapter's weights.")] = 2 << 30
    max_tenant_adapters: Annotated[Count, _help("Maximum number of LoRA adapters that one tenant may store.")] = 2000

    max_body_size: Annotated[Size, _help("Maximum size of a request body.")] = 4 << 20
    max_choices: Annotated[Count, _help("Maximum number of choices in one request: n times the number of prompts.")] = (
        128
    )
    max_queue_depth: Annotated[
        Count,
        _help(
            "Maximum number of waiting sequences, one for each choice. Beyond it, the tenant with the longest queue "
            "for its weight has a request rejected with 429."
        ),
    ] = 4096
    max_tenant_queue_depth: Annotated[
        Count, _help("Maximum number of sequences that one tenant has running or waiting.")
    ] = 1024
    header_timeout: Annotated[Seconds, _help("Seconds that a client has to send a request's headers.")] = 10.0
    body_timeout: Annotated[Seconds, _help("Seconds that a client has to send a request's body.")] = 30.0
    write_timeout: Annotated[
        Seconds, _help("Seconds that a client may go without reading its response before it is disconnected.")
    ] = 60.0
    keep_alive_interval: Annotated[
        Seconds, _help("Seconds between keep-alive comments on a stream that has no tokens to send.")
    ] = 10.0
    park_timeout: Annotated[
        Seconds,
        _help(
            "Seconds that a response may stay paused by its tenant's tokens-per-minute limit before it ends with "
            "finish_reason length."
        ),
    ] = 120.0

    step_timeout: Annotated[Seconds, _help("Seconds after which an engine step counts as hung, and /health fails.")] = (
        120.0
    )
    shutdown_delay: Annotated[
        SecondsOrZero, _help("Seconds after SIGTERM during which new requests are still accepted.")
    ] = 0.0
    shutdown_timeout: Annotated[
        SecondsOrZero, _help("Seconds that open requests have to finish, after SIGTERM and --shutdown-delay.")
    ] = 30.0

    files_dir: Annotated[
        FolderPath | None,
        _help("Folder for tenants' files, batches, adapters and stored responses. Default: files, inside --data-dir."),
    ] = None
    max_file_size: Annotated[Size, _help("Maximum size of one uploaded file.")] = 200 << 20
    max_tenant_file_space: Annotated[
        Size, _help("Maximum total size of one tenant's files, adapters and stored responses.")
    ] = 2 << 30
    file_lifetime_days: Annotated[Days, _help("Days after which files and finished batch jobs are deleted.")] = 30.0
    response_lifetime_days: Annotated[Days, _help("Days after which a stored response of /v1/responses expires.")] = (
        30.0
    )

    request_log: Annotated[bool, _help("Write a JSON line for each request to standard output.")] = True
    otlp_traces_endpoint: Annotated[
        Url | None,
        _help(
            "Send an OpenTelemetry trace of each inference request to this OTLP/HTTP collector, such as "
            "http://localhost:4318. Traces hold no prompt or reply text. Default: off."
        ),
    ] = None
    max_metric_tenants: Annotated[
        Annotated[int, Meta(ge=0)],
        _help("Maximum number of tenants with their own label in metrics; the rest share one."),
    ] = 100
    picker_metrics: Annotated[
        bool,
        _help(
            "Serve vLLM's gauges of load at /metrics/vllm on --port, with no key, for the endpoint picker of a "
            "Kubernetes inference gateway."
        ),
    ] = False
    kv_events_config: Annotated[
        Annotated[KVEventsConfig, Meta(title="JSON")] | None,
        _help(
            'Publish the prefix cache\'s changes over ZeroMQ as vLLM does, with {"enable_kv_cache_events": true} and '
            "optionally endpoint and topic. The events hold tenants' tokens. Default: off."
        ),
    ] = None
    slo_ttft_ms: Annotated[
        Milliseconds,
        _help("Time to first token, in milliseconds, that a request must meet to count in the goodput metric."),
    ] = 2000.0
    slo_tpot_ms: Annotated[
        Milliseconds,
        _help("Time per output token, in milliseconds, that a request must meet to count in the goodput metric."),
    ] = 100.0

    grammar_timeout: Annotated[
        Seconds, _help("Seconds of CPU time allowed for compiling a request's schema or grammar.")
    ] = 5.0
    candidate_pruning: Annotated[bool, _help("When a grammar allows few tokens, compute logits for only those.")] = True
    forced_text: Annotated[
        bool, _help("Jump-forward decoding: append text that a grammar forces, without sampling it.")
    ] = True

    default_requests_per_minute: Annotated[
        Limit | None, _help("Requests per minute that a new tenant may send. Default: no limit.")
    ] = None
    default_tokens_per_minute: Annotated[
        Limit | None, _help("Prompt plus output tokens per minute that a new tenant may use. Default: no limit.")
    ] = None
    default_max_concurrent: Annotated[
        Limit | None, _help("Requests that a new tenant may have open at once. Default: no limit.")
    ] = None
    default_tokens_per_day: Annotated[
        Limit | None, _help("Prompt plus output tokens per UTC day that a new tenant may use. Default: no limit.")
    ] = None
    default_tokens_per_month: Annotated[
        Limit | None, _help("Prompt plus output tokens per billing month that a new tenant may use. Default: no limit.")
    ] = None
    default_max_prompt_tokens: Annotated[
        Limit | None, _help("Tokens in the longest prompt that a new tenant may send. Default: no limit.")
    ] = None
    prices: Annotated[
        Prices | None,
        _help(
            'Prices per million tokens for each priority tier, such as {"default": {"input": 0.1, "output": 0.4}}. '
            "They are stored whenever they differ from the last start's. Default: the stored prices."
        ),
    ] = None
    currency: Annotated[
        Annotated[str, Meta(min_length=1, max_length=16, title="CODE")] | None,
        _help("Currency of all prices and amounts, such as EUR. It is stored. Default: the stored one, at first USD."),
    ] = None

    tensor_parallel_size: Annotated[
        Count, _help("Number of tensor-parallel ranks, which split each layer and its experts.")
    ] = 1
    pipeline_parallel_size: Annotated[
        Count, _help("Number of pipeline-parallel stages, which each run consecutive layers.")
    ] = 1

    role: Annotated[
        Literal["mixed", "prefill", "decode"],
        _help(
            "This replica's part in a fleet: a decode replica hands long prompts to prefill replicas, and a mixed one "
            "computes its own. prefill and decode need --redis-url and FAIRLANE_PEER_KEY."
        ),
    ] = "mixed"
    peer_host: Annotated[
        Address,
        _help(
            "Address on which this replica exchanges KV pages with others, and which it tells them. 0.0.0.0 stands "
            "for the address of this machine's host name."
        ),
    ] = "127.0.0.1"
    peer_port: Annotated[
        Port | None,
        _help(
            "Port on which other replicas ask this one for KV pages; 0 picks a free one. Default: 0, or with --role "
            "mixed no exchange of pages."
        ),
    ] = None
    remote_prefill_tokens: Annotated[
        Count,
        _help("Number of uncached prompt tokens from which other replicas are asked for a prompt's KV pages."),
    ] = 512
    peer_timeout: Annotated[
        Seconds, _help("Seconds that a prompt waits for its next KV pages from another replica, before it runs here.")
    ] = 30.0

    @property
    def has_peers(self) -> bool:
        """Whether it exchanges KV pages with other replicas."""
        return self.role != "mixed" or self.peer_port is not None

    @property
    def peers_flag(self) -> str:
        """The flag that made it so, for errors."""
        return "--peer-port" if self.role == "mixed" else f"--role {self.role}"

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    def models_by_name(self) -> dict[str, dict[str, Any]]:
        return {each["name"]: each for each in ({"name": self.model_name, "model": self.model}, *self.extra_models)}

    @property
    def data_folder(self) -> Path:
        return Path(self.data_dir).expanduser()

    @property
    def files_folder(self) -> Path:
        return Path(self.files_dir).expanduser() if self.files_dir else self.data_folder / "files"

    def alone(self) -> "Settings":
        """For a command that is given a replica's settings, and must neither join its fleet nor speak for it."""
        return msgspec.structs.replace(
            self, files_dir=None, redis_url=None, ledger_url=None, role="mixed", peer_port=None, kv_events_config=None
        )

    def redacted(self) -> "Settings":
        """Fit to be shown: without the URLs, which may hold a password or a token."""
        hidden = {name: "(set)" for name in ("redis_url", "ledger_url", "otlp_traces_endpoint") if getattr(self, name)}
        return msgspec.structs.replace(self, **hidden)
