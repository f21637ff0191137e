from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.pool import PageOwner, PagePool


def test_only_computed_full_pages_are_hits_and_never_the_last_token():
    manager, owner = KVCacheManager(PagePool(9, 4)), PageOwner()
    manager.allocate(first := manager.new_table(owner, (), list(range(12))))
    second = manager.new_table(owner, (), list(range(12)))
    cached = []
    for tokens in (3, 4, 11, 12):
        manager.set_computed(first, tokens)
        cached.append(manager.cached_tokens(second))
    assert cached == [0, 4, 8, 8]
