from tilescope.run.page_use import Page, pool_use, slots_of, table_window
from tilescope.run.pages import PageMap
from tilescope.spec.problem import Attention

PAGES = PageMap(Attention(batch=2, kv_len=(7, 4), page_size=4), given=((5, 2), (0,)))


def test_a_tile_that_crosses_pages():
    slots = slots_of(PAGES, 0, range(3, 6))
    assert slots.tolist() == [23, 8, 9]
    cells, per_cell = pool_use(PAGES, 0, slots[1:])
    assert per_cell == 1
    assert cells.tolist() == [Page.OTHER, Page.FREE, Page.LOADED, Page.FREE, Page.FREE, Page.OWN]


def test_the_table_shows_what_is_wasted():
    window = table_window(PAGES, 0, 5, range(4, 6))
    assert window.physical.tolist() == [[5, 2], [0, -1]]
    assert window.use.tolist() == [[Page.OWN, Page.LOADED], [Page.OTHER, Page.NONE]]
    assert window.empty_share.tolist() == [[0, 0.25], [0, 0]]


def test_a_huge_cache_gives_small_maps():
    pages = PageMap(Attention(batch=4096, kv_len=1 << 20))
    window = table_window(pages, 4000, 999_999, range(999_999, 1_000_000))
    cells, _ = pool_use(pages, 4000, slots_of(pages, 4000, range(1)))
    assert (window.use == Page.LOADED).sum() == (cells == Page.LOADED).sum() == 1
    assert window.use.size <= 200 and len(cells) <= 1024
