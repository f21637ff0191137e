"""A fake runner for models with sliding windows and recurrent states. Every entry holds the whole context behind it."""

from fairlane.engine.kv_cache.states import kept_inputs
from fairlane.engine.step_plan import NO_PAGE, NO_STATE
from tests.support.fake_runner import FakeAsyncRunner, FakeRunner

TAPS = 3


class GroupedRunner(FakeRunner):
    """Like a real one, it learns a row's pages once, and keeps a state's inputs in a ring."""

    def __init__(self, page_tokens, windows, **script):
        super().__init__(page_tokens, **script)
        self._windows, self._tables, self._states = windows, {}, {}

    def _slots_at(self, chunk, index):
        (block, offset), groups = divmod(index, self._page_tokens), len(self._windows)
        return [(page, offset) for page in self._tables[chunk.row][block * groups :][:groups]]

    def _context(self, chunk):
        table = self._tables[chunk.row] = [] if chunk.new_request else self._tables[chunk.row]
        table += chunk.pages[len(table) :]

        def slot(group, position):
            block, offset = divmod(position, self._page_tokens)
            assert table[block * len(self._windows) + group] != NO_PAGE
            return table[block * len(self._windows) + group], offset

        _, before = self._slots[slot(0, chunk.start - 1)] if chunk.start else (0, ())
        context = (*before, *chunk.tokens)
        assert len(before) == chunk.start
        for group, window in enumerate(self._windows):
            for position in range(max(0, chunk.start + 1 - window) if window else 0, len(context)):
                if position >= chunk.start:
                    self._slots[slot(group, position)] = group, context[: position + 1]
                assert self._slots[slot(group, position)] == (group, context[: position + 1])
        if chunk.state:
            self._recur(context, chunk.start, *chunk.state)
        return list(context)

    def _recur(self, context, start, source, target, position):
        covered, ring = ((), {}) if source == NO_STATE else self._states[source]
        size = kept_inputs(self._page_tokens, TAPS)
        assert covered == context[: len(covered)]
        assert max(len(covered), position) < len(context)
        assert len(covered) <= start
        for replayed in range(max(0, len(covered) + 1 - TAPS), start):
            assert ring[replayed % size] == context[: replayed + 1]
        written = {at % size: context[: at + 1] for at in range(start, len(context))}
        self._states[target] = context[: max(len(covered), position)], ring | written


class GroupedAsyncRunner(FakeAsyncRunner, GroupedRunner):
    pass
