"""`fairlane`, as a replica that fails on cue at a stage of a remote prefill.

The file `cue` in its folder says what to do and where, such as `kill offered 3`, which dies when it has offered its
third run. The file `finished` gets a line for each request that leaves its engine.
"""

import json
import os
import signal
from collections import Counter
from pathlib import Path

from fairlane.cli import main
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.step_plan import StepPlan
from fairlane.gateway.peers.channel import Channel
from fairlane.gateway.peers.messages import Holding, Next, Probe, Pull, Run, Taken
from fairlane.gateway.peers.transfer import Transfer

STAGES = {Probe: "probed", Holding: "answered", Pull: "asked", Next: "awaited", Run: "offered", Taken: "taken"}
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
reached = Counter()


def cue():
    return Path("cue").read_text().split() or ["", "", "0"]


def reach(stage):
    """The action that is due, if the process lives on."""
    if stage == "probed":
        reached.clear()
    reached[stage] += 1
    action, cued_stage, count = cue()
    if (stage, reached[stage]) != (cued_stage, int(count)):
        return None
    if action in SIGNALS:
        os.kill(os.getpid(), SIGNALS[action])
    return action


def wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))

    return install


@wrap(Channel, "send")
def send(original, channel, message):
    original(channel, message)
    reach(STAGES.get(type(message)))


@wrap(Channel, "receive")
async def receive(original, channel):
    message = await original(channel)
    reach(STAGES[type(message)])
    return message


@wrap(Transfer, "_write")
def write(original, transfer, offset, pages):
    if reach("staged") == "damage":
        pages = [*pages[:-1], bytes([pages[-1][0] ^ 1]) + pages[-1][1:]]
    original(transfer, offset, pages)


@wrap(Scheduler, "schedule")
def schedule(original, scheduler, **options):
    """`hold computed N` computes nothing more once a running prompt has N tokens."""
    action, _, tokens = cue()
    if action == "hold" and max([0, *(s.kv.computed_tokens for s in scheduler._running.values())]) >= int(tokens):
        return StepPlan([])
    return original(scheduler, **options)


@wrap(Scheduler, "_finish")
def finish(original, scheduler, sequence, reason, *arguments):
    request = sequence.request
    fields = {"tenant": request.tenant, "tier": request.tier, "weight": request.weight, "reason": reason}
    with Path("finished").open("a") as file:
        print(json.dumps(fields | {"has_deadline": request.deadline_s is not None}), file=file)
    return original(scheduler, sequence, reason, *arguments)


if __name__ == "__main__":
    main()
