"""KV offload with several ranks. Rank 0 keeps whole pages, so that a page is offloaded for every rank or for none."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from fairlane.engine.distributed.plan_codec import PageExport, PageLoad, PageSize, encode
from fairlane.engine.kv_cache.offload.store import Page, PageCopier

if TYPE_CHECKING:
    from fairlane.engine.distributed.process_group import GroupCommunicator


class RankCopier:
    """A page's bytes are each rank's in turn. Copies are ordered between the plans, as every rank follows both.

    An export therefore waits for the steps in flight. A load does not.
    """

    def __init__(self, own: PageCopier, group: "GroupCommunicator") -> None:
        self._own = own
        self._group = group
        group.broadcast(encode(PageSize()))
        self._sizes = {rank: int.from_bytes(group.recv_reply(rank, PageSize.REPLY_BYTES)) for rank in group.outboxes}
        offsets = list(accumulate([0, own.page_bytes, *self._sizes.values()]))
        self._spans = [slice(*ends) for ends in pairwise(offsets)]  # by rank
        self.page_bytes = offsets[-1]

    def export(self, pages: Sequence[int]) -> list[bytes]:
        if not pages:
            return []
        with self._group.collective():
            self._group.broadcast(encode(PageExport(list(pages))))
            own = self._own.export(pages)
            replies = [(self._group.recv_reply(rank, size * len(pages)), size) for rank, size in self._sizes.items()]
        return [
            b"".join([first, *(reply[index * size : (index + 1) * size] for reply, size in replies)])
            for index, first in enumerate(own)
        ]

    def load(self, pages: Sequence[int], contents: Sequence[Page]) -> None:
        parts = [[memoryview(content)[span] for content in contents] for span in self._spans]
        with self._group.collective():
            for rank, outbox in self._group.outboxes.items():
                outbox.put(encode(PageLoad(list(pages), parts[rank])))
            self._own.load(pages, parts[0])
