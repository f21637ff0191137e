"""Adapters put straight into a files folder, with any bytes as their weights."""

import hashlib

from fairlane.batches.adapters import StoredAdapter


def put_adapter(folder, name, weights, *, tenant="acme", max_count=100):
    folder.create(tenant)
    adapter = StoredAdapter(name, "model", 1, 4, len(weights), hashlib.sha256(weights).hexdigest(), "")
    folder.append_scratch(path := folder.scratch_path(), weights)
    folder.add_adapter(tenant, adapter, path, max_count)
    return adapter


def weights_in(root):
    return sorted(path.read_bytes() for path in root.rglob("*.safetensors"))
