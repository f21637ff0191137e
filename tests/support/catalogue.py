"""An admin's and a tenant's view of a server's models."""

from tests.support import wait_until


def statuses(server):
    return {entry["name"]: entry["status"] for entry in server.admin("GET", "/models").json["data"]}


def load(server, model, timeout_s=30, **settings):
    """Returns the entry once it is ready or has failed."""
    reply = server.admin("POST", "/models", {"model": model, **settings})
    assert reply.status == 202, reply.text
    name = reply.json["name"]
    wait_until(lambda: statuses(server)[name] != "loading", timeout_s)
    return server.admin("GET", f"/models/{name}").json


def unload(server, name):
    assert server.admin("DELETE", f"/models/{name}").status == 202
    wait_until(lambda: name not in statuses(server))


def names(server, key=None):
    return [model["id"] for model in server.call("GET", "/v1/models", key=key).json["data"]]


def text_of(reply):
    assert reply.status == 200, reply.text
    (choice,) = reply.json["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]
