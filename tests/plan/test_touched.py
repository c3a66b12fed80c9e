import numpy as np
import pytest

from tilescope.kernels.cache import KVCache
from tilescope.plan.touched import Byte, address_of, byte_map, load_of
from tilescope.spec.layouts import CacheSpec


@pytest.mark.parametrize("layout", ["nd", "nz"])
def test_the_address_is_where_the_kernel_stores_the_element(layout):
    """A 4-bit row that is 0 but for one 30 has the code 15 there, and a scale of 2."""
    cache = KVCache(pages=4, page_size=8, kv_heads=2, head_dim=128, dtype="int4", layout=layout)
    k = np.zeros((1, 2, 128), np.float32)
    k[0, 1, 77] = 30
    cache.write([21], k, 0 * k)
    address = address_of(cache.spec.planes[0], 21, 1, 77)
    plane = cache.planes["k"]
    data = plane.blocks.reshape(-1).view(np.uint8)
    assert (address.page, address.row, address.half) == (2, 5, "high")
    assert np.flatnonzero(data).tolist() == [address.byte] and data[address.byte] == 0xF0
    assert plane.token_terms.reshape(-1)[address.scale_byte // 4] == 2


@pytest.mark.parametrize("layout", ["nd", "nz"])
@pytest.mark.parametrize("slots", [range(18, 23), range(16, 32), [*range(60, 64), *range(3)]])
def test_a_load_is_the_set_of_its_elements_bytes(layout, slots):
    plane = CacheSpec(head_dim=64, dtype="int8", layout=layout).planes[0]
    touched = np.sort(plane.byte_offset(np.array(slots)[:, None], 1, np.arange(64)), axis=None)
    load = load_of(plane, np.array(slots), 1)
    assert (load.data_bytes, load.runs) == (len(touched), 1 + (np.diff(touched) > 1).sum())
    assert load.scale_bytes == 4 * len(slots)

    page = slots[0] // 16
    found = byte_map(plane, slots[0], 1, 5, np.array(slots), filled=16)
    marked = page * plane.page_bytes + found.first_byte + np.flatnonzero(found.cells >= Byte.LOADED)
    assert marked.tolist() == touched[touched // plane.page_bytes == page].tolist()
    assert (found.cells == Byte.TOKEN).sum() == 63
