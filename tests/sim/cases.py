"""Problems that between them use every field that the simulator reads."""

from tilescope.sim import get_machine
from tilescope.spec.masks import BlockSparse
from tilescope.spec.problem import Attention, Matmul, RowOp, Transfer

CPU = get_machine("cpu", threads=4, measure=False)
GQA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
MLA = {"heads": 128, "kv_heads": 1, "head_dim": 576, "latent_dim": 512, "page_size": 128}
PROBLEMS = [
    Matmul(m=1000, n=1500, k=3000, dtype="bf16", bias=True),
    Matmul(m=3, n=7168, k=4000, dtype="w4a16", group=32),
    Matmul(m=33, n=100, k=70, batch=7, dtype="w8a8", layout="nz", accumulate=True),
    Matmul(m=1, n=1, k=1, dtype="f32", transpose_w=True),
    Attention(batch=8, kv_len=4096, **GQA),
    Attention(batch=3, kv_len=(2000, 0, 77), q_len=(2000, 1, 2), window=500, softcap=30, **GQA),
    Attention(batch=5, q_len=2, kv_len=(9000, 130, 4000, 2, 700), layout="nz", rope_dtype="f16", **MLA),
    Attention(batch=4, kv_len=(300, 400, 500, 600), shared_prefix=(128, 128, 0, 256), dtype="int8"),
    Attention(batch=2, top_k=64, q_len=4, dtype="fp8", inactive=(1,)),
    Attention(q_len=700, kv_len=900, chunk=256, dtype="int4", bias=True, cache="contiguous"),
    Attention(batch=2, head_keep=(100, 30), kv_len=90, dtype="f32"),
    Attention(q_len=1100, kv_len=1100, causal=False, sparse=BlockSparse(image_tokens=1024)),
    Attention(q_len=0),
    RowOp(rows=300, width=7168, residual="before", int8_output=True),
    Transfer(kind="scatter", layout="nz"),
]
