import numpy as np
import pytest

import tilescope as ts

K = np.ones((1, 2, 8))
X = np.ones((2, 8))


def cache(**options):
    return ts.KVCache(**{"pages": 3, "page_size": 4, "kv_heads": 2, "head_dim": 8} | options)


def attend(**options):
    usual = {"q": np.ones((1, 4, 8)), "cache": cache(), "block_table": [[2, 0]], "kv_lens": [6]}
    return ts.paged_attention(**usual | options)


def read_only():
    pages = np.zeros((1, 4, 2, 8), np.float32)
    pages.flags.writeable = False
    return ts.KVCache.from_arrays(pages, pages)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend(block_table=[[2, 3]]), r"block_table\[0, 1\] is 3"),
        (lambda: attend(block_table=np.int32([[2, -1]])), r"block_table\[0, 1\] is -1"),
        (lambda: attend(block_table=[[2, 2**32]]), "is 4294967296"),
        (lambda: attend(block_table=[[2.0, 0.0]]), "block_table.*integers"),
        (lambda: attend(block_table=[[2], [0, 1]]), "block_table"),
        (lambda: attend(kv_lens=[9]), "kv_lens.*needs 3 pages"),
        (lambda: attend(kv_lens=[-1]), "kv_lens"),
        (lambda: attend(kv_lens=[1, 1]), "kv_lens has 2"),
        (lambda: attend(q_lens=[2]), "q_lens"),
        (lambda: attend(q=np.ones((7, 4, 8)), q_lens=[7]), "include the new tokens"),
        (lambda: attend(q=np.ones((1, 3, 8))), "3 heads"),
        (lambda: attend(q=np.ones((1, 4, 9))), "head_dim"),
        (lambda: attend(q=np.ones((1, 4, 8), complex)), "q has dtype"),
        (lambda: attend(window=0), "window"),
        (lambda: attend(window=2, causal=False), "window needs causal"),
        (lambda: attend(softcap=-1.0), "softcap"),
        (lambda: attend(scale=np.nan), "scale"),
        (lambda: attend(threads=0), "threads"),
        (lambda: attend(cache=cache(latent_dim=4)), "scale must be given"),
        (lambda: attend(mask=np.ones((1, 5), bool)), "mask has shape"),
        (lambda: attend(mask=np.ones((1, 6))), "as bias"),
        (lambda: attend(indices=[[6]]), r"indices\[0, 0\] is 6"),
        (lambda: attend(indices=[[1, 3, 1]]), "twice"),
        (lambda: attend(shared_prefix=4, window=2), "shared_prefix cannot be combined with window"),
        (lambda: attend(sinks=[1, 2]), "sinks has shape"),
        (lambda: attend(schedule=ts.Schedule(order="rows")), "order"),
        (lambda: ts.Schedule(tile_kv=0), "tile_kv"),
        (lambda: ts.Schedule(tile_vk=1), "did you mean"),
        (lambda: cache(dtype="f8"), "dtype"),
        (lambda: cache(pages=0), "pages"),
        (lambda: cache(pages=2**30, page_size=2**20), "limit"),
        (lambda: cache(k_scale=0.1), "per-channel"),
        (lambda: cache(dtype="int8", k_scale=0), "k_scale must be positive"),
        (lambda: cache().write([12], K, K), "slots holds 12"),
        (lambda: cache().write([-2], K, K), "slots holds -2"),
        (lambda: cache().write([0], K), "v is missing"),
        (lambda: cache().write([0, 1], K, K), "k has shape"),
        (lambda: cache().write([0], K, K * 1e5), "v has values past 65504"),
        (lambda: cache().copy_pages([0], [3]), "target holds 3"),
        (lambda: read_only().write([0], K, K), "read-only"),
        (lambda: ts.KVCache.from_arrays(np.zeros((1, 4, 2, 8)), np.zeros((1, 4, 2, 8))), "float64"),
        (lambda: ts.merge_states([X], [X]), "lses"),
        (lambda: ts.quantize(X, bits=3), "bits"),
        (lambda: ts.quantize(X, group=0), "group"),
        (lambda: ts.quantize(X * np.inf), "NaN or infinity"),
        (lambda: ts.quantize(np.int8([[8]]), bits=4), "outside -8 to 7"),
        (lambda: ts.matmul(X, np.ones((2, 9))), r"\[M, K\] and \[N, K\]"),
        (lambda: ts.matmul(X, X, "int8"), "quantize"),
        (lambda: ts.matmul(X, X, "int4"), "activations"),
        (lambda: ts.matmul(X, X, bias=[1, 2, 3]), "bias"),
    ],
)
def test_one_message_names_the_cause(call, message):
    with pytest.raises(ts.InputError, match=message):
        call()


@pytest.mark.parametrize("options", [{}, {"dtype": "int8", "latent_dim": 4, "rope_dtype": "f16"}])
def test_a_refused_write_stores_nothing(options):
    kept, parts = cache(**options | {"kv_heads": 1}), 1 if options else 2
    kept.write([0, 5], *np.ones((parts, 2, 1, 8)))
    before, rows = kept.read([0, 5]), np.full((parts, 2, 1, 8), 2.0, np.float32)
    rows[-1, -1, 0, -1] = 1e5
    with pytest.raises(ValueError, match="past 65504"):
        kept.write([0, 5], *rows)
    assert all(map(np.array_equal, kept.read([0, 5]), before))
    kept.write([0, -1], *rows)  # a skipped slot may hold anything
    assert (kept.read([0])[0] == 2).all()
