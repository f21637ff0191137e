"""Cold pages are offloaded before they are evicted."""

import random

from fairlane.engine.kv_cache.offload.ahead import AheadOffloader
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.kv_cache.pool import PageOwner, PagePool


class Cache:
    """A pool of 64 one-token pages, which records the pages of each copy."""

    page_bytes = 1

    def __init__(self, host_pages=1000):
        self.copies = []
        self.pool = PagePool(64, 1)
        self.store = self.pool.evicted_to = OffloadStore(self, host_pages, None)
        self.ahead = self.pool.watcher = AheadOffloader(self.pool, self.store)
        self.owners = {name: PageOwner(name) for name in "ab"}

    def export(self, pages):
        self.copies += [len(pages)] if pages else []
        return [b"page"] * len(pages)

    def use(self, name, length, tenant="a"):
        """Returns how many pages were hits."""
        hashes = hashes_of(name, length)
        hit = self.pool.find_prefix(hashes)
        pages = self.pool.allocate(self.owners[tenant], hit, length - len(hit))
        for page, block_hash in zip(pages, hashes, strict=True):
            self.pool.cache(page, block_hash)
        self.pool.free(pages)
        return len(hit)

    def idle(self, steps=20):
        for _ in range(steps):
            self.ahead.advance(step_tokens=4)


def hashes_of(name, length):
    return [f"{name} {block}".encode() for block in range(length)]


def test_above_the_watermark_the_coldest_pages_are_copied_in_runs_and_a_long_prompt_then_copies_none():
    cache = Cache()
    cache.use("old", 32)
    cache.idle()
    assert cache.copies == []
    cache.use("new", 32)
    cache.idle()
    assert cache.copies == [4] * 8
    assert all(map(cache.store.has, hashes_of("old", 32)))
    cache.use("long", 32)
    assert cache.copies == [4] * 8
    assert cache.use("new", 32) == 32


def test_the_tenant_that_would_be_evicted_is_the_one_that_is_copied():
    cache = Cache()
    cache.use("quiet", 8, "b")
    cache.use("flood", 56)
    cache.idle()
    assert not any(map(cache.store.has, hashes_of("quiet", 8)))
    assert sum(cache.copies) == 32


def test_second_copies_take_only_a_quarter_of_a_small_store():
    cache = Cache(host_pages=32)
    cache.use("all", 64)
    cache.idle()
    assert sum(cache.copies) == 8


def test_a_deleted_tenants_pages_are_not_copied():
    cache = Cache()
    cache.use("all", 64)
    cache.pool.forget(cache.owners["a"])
    cache.use("other", 60, "b")
    cache.idle()
    assert not any(map(cache.store.has, hashes_of("all", 64)))


def test_under_any_use_it_changes_no_hit_in_the_pool_and_copies_no_page_twice():
    for seed in range(20):
        rng = random.Random(seed)
        plain, ahead = Cache(), Cache()
        for _ in range(100):
            tenant = rng.choice("aab")
            prompt = f"{tenant}{rng.randrange(8)}", rng.randint(1, 30), tenant
            assert ahead.use(*prompt) == plain.use(*prompt), f"seed {seed}"
            ahead.idle(rng.randrange(4))
            ahead.ahead.audit()
        assert sum(ahead.copies) == len(ahead.store._host) >= sum(plain.copies), f"seed {seed}"
