"""Messages of any length between two ranks, over gloo, for which the sender does not wait.

gloo sends nothing until the receiver has asked for it, and that handshake takes milliseconds while every core is busy.
So an inbox keeps some receives posted ahead. gloo lets a message be shorter than the buffer that receives it.
"""

from collections import deque
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed as dist

PIECE_BYTES = 1 << 20
_POSTED_PIECES: Final = 4
_MAX_UNCONFIRMED_PIECES: Final = 16
_LENGTH_BYTES: Final = 8


class Outbox:
    def __init__(self, rank: int, group: Any) -> None:
        self._rank = rank
        self._group = group
        self._unconfirmed: deque[Any] = deque()  # gloo needs a send kept until it has been waited for

    def put(self, data: bytes) -> None:
        """It waits only if the receiver is far behind."""
        message = np.frombuffer(bytearray(len(data).to_bytes(_LENGTH_BYTES)) + data, np.uint8)
        for first in range(0, len(message), PIECE_BYTES):
            piece = torch.from_numpy(message[first : first + PIECE_BYTES])
            self._unconfirmed.append(dist.isend(piece, self._rank, self._group))
            if len(self._unconfirmed) > _MAX_UNCONFIRMED_PIECES:
                self._unconfirmed.popleft().wait()


class Inbox:
    def __init__(self, rank: int, group: Any) -> None:
        self._rank = rank
        self._group = group
        self._posted: deque[tuple[NDArray[np.uint8], Any]] = deque()
        for _ in range(_POSTED_PIECES):
            self._post(np.empty(PIECE_BYTES, np.uint8))

    def get(self) -> bytearray:
        message = bytearray()
        end = None
        while len(message) != end:
            piece, work = self._posted.popleft()
            work.wait()
            end = end or _LENGTH_BYTES + int.from_bytes(piece[:_LENGTH_BYTES].data)
            message += piece[: end - len(message)].data
            self._post(piece)
        del message[:_LENGTH_BYTES]
        return message

    def _post(self, piece: NDArray[np.uint8]) -> None:
        self._posted.append((piece, dist.irecv(torch.from_numpy(piece), self._rank, self._group)))
