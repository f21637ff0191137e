"""What each of the soak's tenants does now and then beside its requests, and what an admin does."""

import asyncio
import json
from typing import Any

import aiohttp

from fairlane.bench.soak.caller import Caller, Kind, Models, expect
from fairlane.bench.soak.clients import CHAT, EMBEDDINGS, RERANK, RESPONSES, TEXT, body_for

_BATCH_LINES = 12
_SCRATCH_ADAPTER = "scratch"
_ACCOUNT_PAGES = (
    *("/v1/account", "/v1/usage?group_by=model,tier", "/v1/usage?group_by=user&format=csv", "/v1/invoice?format=html"),
    *("/v1/credits", "/v1/keys", "/v1/models", "/v1/adapters", "/v1/files", "/v1/batches", "/portal"),
    *("/version", "/openapi.json", "/health"),
)
_ADMIN_PAGES = (
    *("status", "history", "tenants?used=true", "usage?group_by=model", "audit?order=desc&limit=50", "batches"),
    *("ledger?order=desc&limit=50&format=csv", "prices", "plans", "models", "aliases", "webhooks", "keys", "ui"),
)
_ADMIN_PAGES_OF_A_TENANT = ("usage?group_by=hour", "invoice", "prices", "credits", "keys", "adapters", "prefixes")


async def batch(caller: Caller) -> None:
    """Runs a batch to its end, through any restarts. Each of its lines must then have one result."""
    models = caller.models
    pooling = [path for path, model in ((EMBEDDINGS, models.embed), (RERANK, models.rerank)) if model]
    path = caller.rng.choice([TEXT, CHAT, RESPONSES, *pooling])
    bodies = [body_for(caller, path, max_tokens=8) for _ in range(caller.rng.randint(1, _BATCH_LINES))]
    lines = ({"custom_id": str(n), "method": "POST", "url": path, "body": body} for n, body in enumerate(bodies))
    async with caller.observed.no_kill:  # or the batch's id could be lost
        file_id = await _upload(caller, "\n".join(map(json.dumps, lines)))
        order = {"input_file_id": file_id, "endpoint": path, "completion_window": "24h"}
        job = await caller.call("POST", "/v1/batches", order)
    job_path = f"/v1/batches/{job['id']}"
    while job["status"] in ("validating", "in_progress", "finalizing"):
        await asyncio.sleep(0.5)
        job = await caller.despite_kills(lambda: caller.call("GET", job_path))
    expect(job["status"] == "completed", f"a batch was {job['status']}, with {job['request_counts']}")
    answered = await _results(caller, job.get("output_file_id"))
    refused = await _results(caller, job.get("error_file_id"))
    for result in answered:
        response = result["response"]
        caller.note(response["request_id"], bodies[int(result["custom_id"])], response["body"]["usage"])
    caller.observed.batch_lines += len(answered)
    numbers = sorted(int(result["custom_id"]) for result in (*answered, *refused))
    expect(numbers == list(range(len(bodies))), "a batch's results differ from its lines")
    for error in (result["response"]["body"]["error"] for result in refused):
        expect(caller.account.limit and error["code"] == "insufficient_quota", f"a line failed: {error['message']}")
    for each in filter(None, (file_id, job.get("output_file_id"), job.get("error_file_id"))):
        await caller.call("DELETE", f"/v1/files/{each}")


async def files(caller: Caller) -> None:
    content = json.dumps({"text": caller.words()})
    path = f"/v1/files/{await _upload(caller, content)}"
    expect(await caller.read("GET", f"{path}/content") == content.encode(), "a file differs from its upload")
    await caller.call("DELETE", path)
    await caller.read("GET", path, statuses=[404])


async def adapters(caller: Caller) -> None:
    """Replaces an adapter that other clients are using. Then uploads, uses and deletes another."""
    for name in (caller.rng.choice(caller.models.adapters), _SCRATCH_ADAPTER):
        await upload_adapter(caller, name)
    await caller.complete(TEXT, body_for(caller, TEXT, max_tokens=8) | {"model": _SCRATCH_ADAPTER})
    await caller.call("DELETE", f"/v1/adapters/{_SCRATCH_ADAPTER}")


async def keys(caller: Caller) -> None:
    made = await caller.call("POST", "/v1/keys", {"name": "soak"})
    rotated = await caller.call("POST", f"/v1/keys/{made['id']}/rotate", {"grace_seconds": 0})
    headers = {"authorization": f"Bearer {rotated['key']}"}
    await caller.read("GET", "/v1/models", headers=headers)
    await caller.call("DELETE", f"/v1/keys/{rotated['id']}")
    await caller.read("GET", "/v1/models", headers=headers, statuses=[401])


async def account_reads(caller: Caller) -> None:
    for path in _ACCOUNT_PAGES:
        await caller.read("GET", path)
    for record in (await caller.call("GET", "/v1/requests?order=desc&limit=1"))["data"]:
        await caller.read("GET", f"/v1/requests/{record['request_id']}")


async def admin_reads(caller: Caller) -> None:
    for page in (*_ADMIN_PAGES, *(f"tenants/{caller.account.id}/{page}" for page in _ADMIN_PAGES_OF_A_TENANT)):
        await caller.read("GET", f"/admin/{page}")


async def upload_adapter(caller: Caller, name: str) -> None:
    await caller.read("POST", "/v1/adapters", data=caller.models.upload_form(name, caller.rng.randrange(1 << 16)))


async def _upload(caller: Caller, content: str) -> str:
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", content, filename="in.jsonl")
    file_id: str = json.loads(await caller.read("POST", "/v1/files", data=form))["id"]
    return file_id


async def _results(caller: Caller, file_id: str | None) -> list[Any]:
    if not file_id:
        return []
    content = await caller.despite_kills(lambda: caller.read("GET", f"/v1/files/{file_id}/content"))
    return [json.loads(line) for line in content.splitlines()]


def deck(models: Models) -> list[Kind]:
    """Batches have a loop of their own, as one may wait for minutes."""
    return [files, keys, account_reads, admin_reads, *([adapters] if models.adapters else [])]
