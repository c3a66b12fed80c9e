import numpy as np
import pytest
from hypothesis import given

from experiments import attention_experiments, make
from tilescope.check.call import held_slots
from tilescope.run.pages import page_map
from tilescope.run.prepared import prepare


@given(attention_experiments())
def test_counts_match_the_table(experiment):
    pages = page_map(experiment)
    problem, table = pages.problem, pages.table()
    slots = [held_slots(problem, *row) for row in zip(table, problem.kv_lens, problem.q_lens, strict=True)]
    held = np.concatenate(slots)
    held = held[held >= 0]
    assert table.max() < pages.pool_pages
    if not problem.shared_prefix:
        assert len(set(held)) == len(held)
    if problem.q_lens.all():
        assert pages.wasted_slots == pages.used_pages * problem.page_size - len(set(held))


def test_the_run_uses_that_table_and_poisons_the_rest():
    experiment = make(kv_len="100, 37")
    call, pages = prepare(experiment).case.call, page_map(experiment)
    assert (call.block_table == pages.table()).all()
    assert (np.diff(call.block_table[0]) != 1).any()
    k, v = call.cache.read(np.arange(pages.pool_pages * 16))
    assert np.isnan(k).all(axis=(1, 2)).sum() == np.isnan(v).all(axis=(1, 2)).sum() == len(k) - 137


def test_a_huge_pool_is_looked_up_without_its_table():
    pages = page_map(make(batch=65536, kv_len=1 << 20, page_size=16))
    assert (pages.used_pages, pages.wasted_slots) == (1 << 32, 0)
    some = pages.lookup(np.array([[0], [1], [65535]]), np.arange(65537))
    assert (some[:, -1] == -1).all() and len(np.unique(some[:, :-1])) == 3 * 65536
    assert 1 << 31 < some.max() < pages.pool_pages


def test_a_ring_holds_the_window_and_the_new_tokens():
    row = page_map(make(kv_len=100, q_len=3, window=7, page_size=4, cache="ring")).table()[0]
    assert len(set(row)) == 3 and (row[3:] == row[:-3]).all()


@pytest.mark.parametrize("fields", [{}, {"window": 4, "block_table": "-1,900000,4;-1,900000"}])
def test_a_given_table_may_share_pages_and_name_any(fields):
    experiment = make(**{"kv_len": "40, 20", "block_table": "7,900000,4;7,900000"} | fields)
    assert page_map(experiment).lookup(0, 1) == 900000
    assert page_map(experiment).wasted_slots == 8
    prepared = prepare(experiment)
    assert prepared.case.call.cache.nbytes < 1e5
    assert prepared.expected().storage_excess <= 1
