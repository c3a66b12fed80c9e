from playwright.sync_api import expect


def test_the_row_tile_moves_the_padding(bench):
    bench.set(op="experts", tile_m=4)
    assert bench.finish() == "correct"
    expect(bench["expert_rows"]).to_be_visible()
    small = bench.figure("padding")
    bench.set(tile_m=64)
    assert int(bench.figure("padding")[:-1]) > int(small[:-1])


def test_chunks_hide_the_links_and_a_bad_split_is_refused(bench):
    bench.set(op="devices", scheme="matmul_all_reduce")
    assert bench.figure("hidden_share") == "0%"
    bench.set(chunks=4)
    assert bench.finish() == "correct" and bench.figure("hidden_share") != "0%"
    expect(bench["links"]).to_be_visible()
    bench.set(devices=3)
    expect(bench.page.get_by_text("devices may be 1, 2, 4")).to_be_visible()
