"""The order in which waiting sequences are admitted."""

from collections import OrderedDict

from fairlane.engine.sequence import Sequence


class WaitingQueue:
    """Tenants take turns; within a tenant, first come is first served."""

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[str, OrderedDict[Sequence, None]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def push(self, sequence: Sequence) -> None:
        self._by_tenant.setdefault(sequence.request.tenant, OrderedDict())[sequence] = None
        self._length += 1

    def push_front(self, sequence: Sequence) -> None:
        """Makes the sequence the very next one."""
        self.push(sequence)
        tenant = sequence.request.tenant
        self._by_tenant[tenant].move_to_end(sequence, last=False)
        self._by_tenant.move_to_end(tenant, last=False)

    def peek(self) -> Sequence:
        return next(iter(next(iter(self._by_tenant.values()))))

    def pop(self) -> Sequence:
        """Removes the next sequence, and ends its tenant's turn."""
        sequence = self.peek()
        self._by_tenant.move_to_end(sequence.request.tenant)
        self.remove(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        line = self._by_tenant[sequence.request.tenant]
        del line[sequence]
        self._length -= 1
        if not line:
            del self._by_tenant[sequence.request.tenant]
