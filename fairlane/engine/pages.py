"""KV page bookkeeping: reference counts, names for the prefix cache, and eviction."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def root_name(namespace: Iterable[str]) -> bytes:
    """The parent of a namespace's first pages. Lengths are hashed too, so no two namespaces run together."""
    digest = hashlib.sha256(b"namespace")
    for part in map(str.encode, namespace):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


def page_name(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by all that its keys and values depend on. Cryptographic, as tenants choose the input."""
    return hashlib.sha256(b"page" + parent + array("q", tokens).tobytes()).digest()


class PagePool:
    """Every page is held (it has references), cached (none, but it has a name) or blank."""

    def __init__(self, page_count: int, page_tokens: int) -> None:
        self.page_count = page_count
        self.page_tokens = page_tokens
        self._references = [0] * page_count
        self._blank = list(reversed(range(page_count)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_name: dict[bytes, int] = {}
        self._name_by_page: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def find_prefix(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `names`, from the first, that the pool has."""
        pages = []
        for name in names:
            if (page := self._page_by_name.get(name)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """Takes the `shared` pages and `fresh` more, or, if they are not all to be had, nothing."""
        if fresh + sum(page in self._cached for page in shared) > self.free_pages:
            return None
        for page in shared:
            self._cached.pop(page, None)
        pages = [*shared, *(self._take_free() for _ in range(fresh))]
        for page in pages:
            self._references[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a tail is useless without its head, so it should be evicted sooner.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._name_by_page:
                self._cached[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, name: bytes) -> None:
        """Offers a full, computed page to the prefix cache. A second page with the same content stays private."""
        if name not in self._page_by_name:
            self._page_by_name[name] = page
            self._name_by_page[page] = name

    def audit(self, page_tables: Iterable[Sequence[int]]) -> None:
        """Raises unless the pool's counts are exactly what these page tables account for."""
        held = Counter(page for table in page_tables for page in table)
        checks = {
            "reference counts differ from the page tables": all(
                count == held[page] for page, count in enumerate(self._references)
            ),
            "a page is lost or listed twice": sorted([*held, *self._blank, *self._cached])
            == list(range(self.page_count)),
            "a blank page has a name": self._name_by_page.keys().isdisjoint(self._blank),
            "a cached page has no name": self._cached.keys() <= self._name_by_page.keys(),
            "the name indexes disagree": self._page_by_name == {n: page for page, n in self._name_by_page.items()},
        }
        if faults := [fault for fault, passed in checks.items() if not passed]:
            raise RuntimeError(f"page audit failed: {'; '.join(faults)}")

    def _take_free(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._cached.popitem(last=False)
        del self._page_by_name[self._name_by_page.pop(page)]
        return page
