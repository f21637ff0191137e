import random

import pytest

from fairlane.engine.pages import Owner, PagePool, page_name, root_name


def test_namespaces_that_join_to_the_same_text_get_different_names():
    assert len({root_name(parts) for parts in [("ab", "c"), ("a", "bc"), ("abc", ""), ("abc",)]}) == 4


def test_a_name_depends_on_the_parent_and_every_token():
    assert len({page_name(b"a", [1, 2]), page_name(b"b", [1, 2]), page_name(b"a", [2, 1])}) == 3


def test_blank_pages_go_before_cached_ones_and_tails_before_heads():
    pool, owner = PagePool(4, 2), Owner()
    pages = pool.acquire(owner, (), 3)
    for page, name in zip(pages, [b"head", b"middle", b"tail"], strict=True):
        pool.publish(page, name)
    pool.release(pages)
    pool.acquire(owner, (), 2)
    assert pool.find_prefix([b"head", b"middle", b"tail"]) == pages[:2]


def test_a_cached_page_is_not_counted_as_both_shared_and_fresh():
    pool, owner = PagePool(2, 2), Owner()
    (page,) = pool.acquire(owner, (), 1)
    pool.publish(page, b"name")
    pool.release([page])
    assert pool.acquire(owner, [page], 2) is None
    assert sorted(pool.acquire(owner, [page], 1)) == [0, 1]


def test_the_audit_finds_a_leak():
    pool, owner = PagePool(2, 2), Owner()
    pool.acquire(owner, (), 1)
    with pytest.raises(RuntimeError, match="reference counts"):
        pool.audit([])


@pytest.mark.parametrize("seed", range(20))
def test_the_audit_balances_under_any_mix_of_calls(seed):
    rng, pool, tables = random.Random(seed), PagePool(12, 2), []
    owners = [Owner() for _ in range(3)]
    for _ in range(300):
        if rng.random() < 0.02:
            pool.forget(rng.choice(owners))
        elif tables and rng.random() < 0.45:
            pool.release(tables.pop(rng.randrange(len(tables))))
        else:
            chain = rng.randrange(4)
            names = [bytes([chain, depth]) for depth in range(rng.randint(1, 5))]
            hits, free = pool.find_prefix(names), pool.free_pages
            if (table := pool.acquire(rng.choice(owners), hits, len(names) - len(hits))) is None:
                assert pool.free_pages == free
                continue
            assert not set(table[len(hits) :]) & {page for other in tables for page in other}
            for page, name in zip(table[: rng.randint(0, len(table))], names, strict=False):
                pool.publish(page, name)
            tables.append(table)
        pool.audit(tables)


@pytest.mark.parametrize(("weight", "kept"), [(1, 5), (4, 8)])
def test_a_flood_evicts_another_owners_cache_only_down_to_its_share(weight, kept):
    pool, quiet, flood = PagePool(10, 2), Owner(), Owner()
    quiet.weight = weight

    def cache(owner, names):
        pages = pool.acquire(owner, (), len(names))
        for page, name in zip(pages, names, strict=True):
            pool.publish(page, name)
        pool.release(pages)

    cache(quiet, names := [bytes([0, depth]) for depth in range(9)])
    for number in range(200):
        cache(flood, [bytes([1, number])])
    assert len(pool.find_prefix(names)) == kept
