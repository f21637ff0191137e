"""Makes a process's ranks believe in GPUs: each has a fake device, and gloo stands in for NCCL.

A collective on the device is a launch like any other, so a graph holds it, and it blocks its stream until the peers
have reached theirs. NCCL's rule is checked too: a graph's collective must meet the same capture's on every rank.
"""

from types import SimpleNamespace

import torch
from torch import distributed as dist
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fairlane.engine.distributed.process_group import GroupCommunicator
from fairlane.engine.runner import device
from fairlane.engine.startup import auto_settings, gpu, self_check
from tests.support.fake_device import FakeDevice

EAGER = 0
devices = []


class RankDevice(FakeDevice):
    def __init__(self):
        super().__init__()
        self.is_capturing = self.has_graphs = False
        self.captured_collectives = []  # for each graph that has any, their names
        devices.append(self)

    def capture(self, work):
        self.is_capturing = self.has_graphs = True
        self.captured_collectives.append([])
        replay = super().capture(work)
        self.is_capturing = False
        if not self.captured_collectives[-1]:
            self.captured_collectives.pop()
        return replay

    def free_graphs(self):
        self.has_graphs = False


def install(patch=setattr):
    real = SimpleNamespace(**vars(dist))
    recv_order = GroupCommunicator.recv_order

    def on_stream(name):
        def checked(capture, tensor, *arguments, **options):
            if name == "recv":
                real.recv(theirs := torch.zeros(1), *arguments, **options)
            else:
                getattr(real, name)(theirs := torch.tensor([float(capture)]), *arguments, **options)
            assert theirs == capture * (options["group"].size() if name == "all_reduce" else 1)
            getattr(real, name)(tensor, *arguments, **options)

        def launch(*arguments, **options):
            if not (recording := _get_current_dispatch_mode()):
                return getattr(real, name)(*arguments, **options)
            own = devices[-1]
            capture = len(own.captured_collectives) if own.is_capturing else EAGER
            if capture:
                own.captured_collectives[-1].append(name)
            return recording.launches.append((name, checked, (capture, *arguments), options))

        return launch

    def irecv(tensor, *arguments):
        if not (recording := _get_current_dispatch_mode()):
            return real.irecv(tensor, *arguments)
        assert not devices[-1].is_capturing
        theirs, works = torch.empty(1), []

        def wait():
            for work in works:
                work.wait()
            assert theirs == EAGER

        recording.launches.append(
            ("irecv", lambda: works.extend(real.irecv(t, *arguments) for t in (theirs, tensor)), (), {})
        )
        return SimpleNamespace(wait=lambda: _get_current_dispatch_mode().launches.append(("wait", wait, (), {})))

    def drain_and_recv_order(group):
        for own in devices:
            own.record_event()()
        return recv_order(group)

    for name in ("send", "recv", "broadcast", "all_reduce"):
        patch(dist, name, on_stream(name))
    patch(dist, "irecv", irecv)
    patch(dist, "init_process_group", lambda backend, **given: real.init_process_group("gloo", **given))
    patch(dist, "new_group", lambda ranks=None, timeout=None, backend=None: real.new_group(ranks, timeout))
    patch(GroupCommunicator, "recv_order", drain_and_recv_order)
    patch(device, "CudaDevice", RankDevice)
    patch(auto_settings, "why_no_gpu", lambda: None)
    patch(torch.cuda, "device_count", lambda: 8)
    patch(torch.cuda, "set_device", lambda index: None)
    patch(gpu, "check_kernels", lambda *_: None)  # it has no collectives, and is slow under the interpreter
    patch(self_check, "LONG_PROMPT_TOKENS", 8)
    patch(self_check, "_MIN_REPLY_TOKENS", 2)
