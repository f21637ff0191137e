"""Adapters as the real peft saves them, and the form that uploads one."""

import json
import warnings
from copy import deepcopy
from typing import NamedTuple

import safetensors.torch
import torch

BOUNDARY = "a-boundary-of-the-tests"
FORM_HEADERS = {"content-type": f"multipart/form-data; boundary={BOUNDARY}"}


class PeftFiles(NamedTuple):
    config: bytes
    weights: bytes

    def with_options(self, **options):
        return self._replace(config=json.dumps(json.loads(self.config) | options).encode())

    def with_tensors(self, changes):
        """None removes a tensor."""
        tensors = {name: each for name, each in (self.tensors() | changes).items() if each is not None}
        return self._replace(weights=safetensors.torch.save(tensors))

    def tensors(self):
        return safetensors.torch.load(self.weights)


def targets_of(model):
    linear = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return {name: tuple(module.weight.shape) for name, module in linear if name != "lm_head"}


def save_adapter(model, folder, *, seed=0, std=0.1, dtype=None, **options):
    """Returns its files, and a copy of the model into which peft has loaded them. Random values stand for training."""
    import peft  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 4} | options)
        trained = peft.get_peft_model(deepcopy(model), config)
        for name, parameter in trained.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                parameter.data = torch.randn(parameter.shape).mul(std).to(dtype or parameter.dtype)
        trained.save_pretrained(folder)
        loaded = peft.PeftModel.from_pretrained(deepcopy(model), folder).eval()
    config, weights = ((folder / name).read_bytes() for name in ("adapter_config.json", "adapter_model.safetensors"))
    return PeftFiles(config, weights), loaded


def form(**parts):
    """Bytes are sent as files."""
    body = b""
    for name, value in parts.items():
        filename = f'; filename="{name}"' if isinstance(value, bytes) else ""
        body += f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"{filename}\r\n\r\n'.encode()
        body += (value if filename else value.encode()) + b"\r\n"
    return body + f"--{BOUNDARY}--\r\n".encode()


def upload(server, name, files, *, key=None, model=None):
    body = form(name=name, model=model or server.model, **files._asdict())
    return server.call("POST", "/v1/adapters", body, key=key, headers=FORM_HEADERS)


SMALL_TARGETS = {f"model.layers.{layer}.self_attn.{kind}_proj": (12, 20) for layer in range(2) for kind in "qv"}


def marked_adapter(mark=1, rank=4, targets=SMALL_TARGETS):
    """For a scripted model. Every value is `mark`, by which a test tells adapters apart."""
    tensors = {
        f"base_model.model.{module}.{matrix}.weight": torch.full(shape, float(mark))
        for module, (outputs, inputs) in targets.items()
        for matrix, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)))
    }
    config = {"peft_type": "LORA", "r": rank, "target_modules": ["q_proj", "v_proj"]}
    return PeftFiles(json.dumps(config).encode(), safetensors.torch.save(tensors))


def adapters_key(server, tenant, **fields):
    """Of a new tenant."""
    server.new_tenant(tenant, **fields)
    return server.admin("POST", f"/tenants/{tenant}/keys", {}).json["key"]
