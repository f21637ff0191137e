"""The process of a rank other than 0: it loads its shard, and then runs the plans that rank 0 broadcasts."""

import logging
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import msgspec
import torch
from torch import distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from fairlane.config import Settings
from fairlane.engine.distributed import plan_codec
from fairlane.engine.distributed.launcher import ARRIVED
from fairlane.engine.distributed.plan_codec import PageExport, PageLoad, PageSize, SlotChange
from fairlane.engine.distributed.process_group import GroupCommunicator
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.offload.copier import PoolCopier
from fairlane.engine.lora.ranks import Follower
from fairlane.engine.machine import host_memory
from fairlane.engine.models.features import Taps
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.build import AnyRunner, start_runners
from fairlane.engine.startup.drafts import tapped
from fairlane.engine.startup.memory_plan import fit_host_memory
from fairlane.engine.startup.runners import open_model
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.engine.step_plan import RunnerLost, StepPlan
from fairlane.errors import StartupError
from fairlane.model_folder import find_model

logger = logging.getLogger(__name__)

_ERROR_REPORT_S = 0.3  # time for the main thread to log the error, if this rank is the one that failed


def run_worker(shard: Shard, device: str, gpu_index: int, store: FileStore | None = None) -> NoReturn:
    """Exits when rank 0 shuts down or a rank is lost. A worker has no state to save, so it exits without unwinding."""
    try:
        if device == "cuda":
            torch.cuda.set_device(gpu_index)
        memory = host_memory()  # before any rank loads its weights
        group = GroupCommunicator(shard, on_gpu=device == "cuda", store=store)
        threading.Thread(target=_exit_with_group, args=(group,), daemon=True).start()
        with group.collective():
            settings, taps = msgspec.json.decode(group.recv_order(), type=tuple[Settings, Taps])
        if Shard.of(settings, shard.rank) != shard or settings.device != device:
            raise StartupError(
                "its parallel sizes or its device differ from rank 0's; give every machine the same flags"
            )
        folder = find_model(settings.model, settings.revision, weights=settings.load_format != "dummy")
        config = tapped(read_config(folder).served_with(settings), taps)
        if not gpu_index:  # the first rank on a machine other than rank 0's
            fit_host_memory(settings, config, (), memory)
        runner, _, _ = start_runners(settings, [open_model(settings, folder, config, group)], SharedDevice())
        for stop_signal in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and needs this rank to drain
            signal.signal(stop_signal, signal.SIG_IGN)
        group.wait_until_loaded()
        _follow_orders(runner, group)
    except RunnerLost as error:
        if group.failure_reason and not _is_peer_failure(error.__cause__):
            logger.exception("Rank %d failed", shard.rank)
            os._exit(1)
        _exit_with_group(group)
    except StartupError as error:
        logger.error("Rank %d cannot start: %s", shard.rank, error)
    except Exception:
        logger.exception("Rank %d failed", shard.rank)
    os._exit(1)


def _follow_orders(runner: AnyRunner, group: GroupCommunicator) -> NoReturn:
    copier = PoolCopier(runner.model.cache.pools, runner.synchronize)
    with group.collective():
        follower = runner.adapter_store and Follower(runner.adapter_store, group)
    while True:
        with group.collective():
            order = plan_codec.decode(group.recv_order())
        match order:
            case StepPlan():
                runner.forward(order)
            case SlotChange() if follower:
                follower.apply(order)
            case PageSize():
                group.reply(copier.page_bytes.to_bytes(PageSize.REPLY_BYTES))
            case PageExport():
                group.reply(b"".join(copier.export(order.pages)))
            case PageLoad():
                copier.load(order.pages, order.contents)


def _is_peer_failure(fault: BaseException | None) -> bool:
    return fault is None or isinstance(fault, dist.DistError) or "gloo" in str(fault).lower()


def _exit_with_group(group: GroupCommunicator) -> NoReturn:
    group.ended.wait()
    if group.failure_reason:
        time.sleep(_ERROR_REPORT_S)
        logger.error("Rank %d stops, as another rank was lost: %s", group.shard.rank, group.failure_reason)
    os._exit(os.EX_UNAVAILABLE if group.failure_reason else 0)


def _exit_with_parent() -> NoReturn:
    os.read(0, 1)  # a pipe to which nothing is written
    os._exit(os.EX_UNAVAILABLE)


def _main(path: str, device: str, *numbers: str) -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    shard = Shard(*map(int, numbers))
    (store := FileStore(path, shard.ranks)).add(ARRIVED, 1)
    run_worker(shard, device, shard.rank, store)


if __name__ == "__main__":
    _main(*sys.argv[1:])
