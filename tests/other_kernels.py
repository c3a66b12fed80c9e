"""Kernels as other people write them. They share no code with the walk, and `bug` switches one slip on."""

import ml_dtypes
import numpy as np

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def rotate(x, cos, sin, interleaved):
    x, n = x.copy(), cos.shape[1]
    a = x.shape[-1] - 2 * n + (2 * np.arange(n) if interleaved else np.arange(n))
    b = a + (1 if interleaved else n)
    c, s = cos[:, None], sin[:, None]
    x[..., a], x[..., b] = x[..., a] * c - x[..., b] * s, x[..., b] * c + x[..., a] * s
    return x


def flash(bug="", block_m=16, block_n=32, dtype="f32", split=None, splits=None, skip=True, with_lse=False):
    """In the manner of a Triton kernel: blocks of tokens, exp2, masked loads, a second pass over splits."""

    def low(x):
        return x.astype(TYPES[dtype]).astype(np.float32)

    def block(q, pos, fetch, lo, hi, n, scale, causal, window, softcap):
        minus = {"floor": -5e4, "floor-both": -1e4, "floor-0": 0.0}.get(bug, -np.inf)
        m = np.full(q.shape[:2], minus, np.float32)
        total, acc = (
            np.zeros_like(m),
            np.zeros((*m.shape, fetch(np.arange(1), True)[1].shape[-1]), np.float32),
        )
        for start in range(lo, hi, block_n):
            j = start + np.arange(block_n)
            k, v = fetch(j, bug != "poison")
            dots = np.einsum("thd,jhd->thj", q, k)
            s = (low(dots) if bug == "half-dots" else dots) * np.float32(scale)
            ok = np.broadcast_to((j < min(n - (bug == "drops-last"), hi)), (len(q), block_n))
            ok = ok & (j <= pos[:, None]) if causal else ok
            if window:
                ok = ok & (pos[:, None] - j < window + {"wide": 1, "narrow": -1, "wide-by-3": 3}.get(bug, 0))
            if softcap and bug != "cap-late":
                s = softcap * np.tanh(s / softcap)
            s = np.where(ok[:, None], s, np.float32(-1e4 if bug in ("floor-both", "mask-1e4") else -np.inf))
            if softcap and bug == "cap-late":
                s = softcap * np.tanh(s / softcap)
            new = np.maximum(m, s.max(-1))
            safe = new if bug == "no-guard" else np.where(np.isinf(new), 0, new)
            p, keep = np.exp2((s - safe[..., None]) * np.float32(1.44269504)), np.exp(m - safe)
            total = total * keep + p.sum(-1)
            acc = acc * (1 if bug == "no-rescale" else keep[..., None]) + np.einsum("thj,jhd->thd", low(p), v)
            m = new
        bare = bug == "split-0/0" or (bug == "empty-0/0" and n == 0)
        return acc / (total if bare else np.where(total == 0, 1, total))[..., None], m + np.log(total)

    def borders(lo, hi, longest):
        if split:
            return [(a, min(a + split, hi)) for a in range(0, max(longest, 1), split)]
        if splits:
            size = -(-max(hi - lo, 1) // (splits * block_n)) * block_n
            return [(lo + i * size, min(lo + (i + 1) * size, hi)) for i in range(splits)]
        return [(lo, hi)]

    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale, causal=True, window=None,
               softcap=None, latent_dim=None, k_scale=1.0, v_scale=1.0):  # fmt: skip
        keys = k_cache.astype(np.float32) * k_scale
        values = keys[..., :latent_dim] if latent_dim else v_cache.astype(np.float32) * v_scale
        size, group = keys.shape[1], q.shape[1] // keys.shape[2]
        share = (
            np.arange(q.shape[1]) % keys.shape[2] if bug == "heads-modulo" else np.arange(q.shape[1]) // group
        )
        if bug == "hadamard":
            h = np.ones((1, 1), np.float32)
            while len(h) < values.shape[-1]:
                h = np.block([[h, h], [h, -h]]) / np.float32(2**0.5)
            values = values @ h
        scale = {"cache-width": q.shape[-1] ** -0.5, "no-yarn": 24**-0.5, "scale-10%": 1.1 * scale}.get(
            bug, scale
        )
        window = 128 if bug == "stray" else window
        outs, lses, first = [], [], 0
        for row, n, new in zip(block_table, kv_lens.tolist(), q_lens.tolist(), strict=True):

            def fetch(j, masked, row=row, n=n, new=new):
                slot = row[np.minimum(j // size, len(row) - 1)] * size + j % size
                if bug == "counts-on" and n:
                    slot = np.where(
                        j >= n - new, row[(n - new) // size] * size + (n - new) % size + j - n + new, slot
                    )
                if bug == "wrong-page":
                    slot = np.where(j // size == 2, row[0] * size + j % size, slot)
                page, offset = np.divmod(slot % (len(keys) * size), size)
                k, v = keys[page, offset][:, share], values[page, offset][:, share]
                if bug in ("int8", "zero-scale"):
                    steps = [
                        np.abs(x).max(-1, keepdims=True) / 127 + (1e-20 if bug == "int8" else 0)
                        for x in (k, v)
                    ]
                    k, v = (np.rint(x / step) * step for x, step in zip((k, v), steps, strict=True))
                inside = (j < n)[:, None, None]
                return np.where(inside, k, 0), np.where(inside, v, 0) if masked else v

            for t in range(0, new, block_m):
                pos = np.arange(t, min(t + block_m, new)) + (0 if bug == "top-left" else n - new)
                hi = min(n, pos[-1] + 1) if causal else n
                lo = max(0, pos[0] - window - 3) // block_n * block_n if window and skip else 0
                rows, options = low(q[first + t : first + t + len(pos)]), (n, scale, causal, window, softcap)
                parts = [
                    block(rows, pos, fetch, max(a, lo), b, *options)
                    for a, b in borders(lo, hi, kv_lens.max())
                ]
                out, lse = parts[0]
                for other, other_lse in parts[1:]:
                    unit = np.float32({"base-2": 1 / np.log(2), "exp2-merge": np.log(2)}.get(bug, 1))
                    joint = np.logaddexp(lse * unit, other_lse * unit)
                    safe = joint if bug == "merge-nan" else np.where(np.isinf(joint), 0, joint)
                    out = (
                        out * np.exp(lse * unit - safe)[..., None]
                        + other * np.exp(other_lse * unit - safe)[..., None]
                    )
                    lse = joint / unit
                outs.append(low(out))
                lses.append(lse)
            first += new
        out, lse = np.concatenate(outs), np.concatenate(lses)
        if bug == "nan-head":
            out[:, 1] = np.nan
        if bug == "all-nan":
            out[:] = np.nan
        lse = {
            "lse-2": lse / np.log(2),
            "lse-inf": np.abs(lse) * np.where(np.isinf(lse), 1, np.sign(lse)),
        }.get(bug, lse)
        return (out, lse) if with_lse else out

    return kernel


def appending(bug=""):
    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale, k_new, v_new, slot_mapping):
        slots, at = slot_mapping.copy(), 0
        for new in q_lens[kv_lens > 0] if bug == "counts-on" else ():
            slots[at : at + new], at = slots[at] + np.arange(new), at + new
        keep = np.full(len(slots), True) if bug == "wraps" else slots >= 0
        for pool, rows in ((k_cache, k_new), (v_cache, v_new)):
            pool.reshape(-1, *pool.shape[2:])[slots[keep]] = rows[keep]
        return flash()(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale)

    return kernel


def rotating(interleaved, **options):
    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale, latent_dim, cos, sin):
        turned = rotate(q, cos, sin, interleaved)
        return flash(**options)(
            turned, k_cache, v_cache, block_table, kv_lens, q_lens, scale, latent_dim=latent_dim
        )

    return kernel


def sdpa(torch, dtype):
    def kernel(q, k, v, scale, window=None):
        i, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
        q, k, v = (torch.from_numpy(x).to(dtype).transpose(0, 1)[None] for x in (q, k, v))
        mask = (j <= i) & (i - j < (window or 1 << 30))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)

    return kernel


def textbook(bug="", dtype="f32", parts=3, pad_to=24):
    """A token and a head at a time, with an additive mask, and splits counted over the keys that it sees."""

    def attend(score, v):
        top = max(score.max(initial=-np.inf), -65504 if bug == "half-min" else -np.inf)
        if (score == -np.inf).all():
            return np.zeros(v.shape[1]), -np.inf
        p = np.exp(score - (0 if bug == "no-max" else top))
        return p @ v / p.sum(), top + np.log(p.sum())

    def kernel(q, k_cache, v_cache, block_table, kv_lens, q_lens, scale, window, softcap, bias, sinks):
        out, size, token = np.zeros((*q.shape[:2], v_cache.shape[-1])), k_cache.shape[1], 0
        for row, n, new in zip(block_table, kv_lens, q_lens, strict=True):
            pages = row[0] + np.arange(-(-n // size)) if bug == "no-table" else row[: -(-n // size)]
            k, v = (pool[pages].reshape(-1, *pool.shape[2:]).astype(float) for pool in (k_cache, v_cache))
            if bug != "whole-pages":
                k, v = (np.pad(x[:n], ((0, -n % pad_to), (0, 0), (0, 0))) for x in (k, v))
            for i in range(new):
                j, at = np.arange(len(k)), i if bug == "tril" else n - new + i
                seen = (j <= at + (bug == "sees-next")) & (j < n)
                seen &= j >= at - window + (bug != "left-size") if window else True
                for head in range(q.shape[1]):
                    kv = head * k.shape[1] // q.shape[1]
                    score = (k[:, kv] @ q[token, head] * scale).astype(np.float32)
                    score = softcap * np.tanh(score / softcap) if softcap and bug != "cap-last" else score
                    score += np.where(seen, 0, -1e9 if bug == "minus-1e9" else -np.inf)
                    if bias is not None:
                        score[:n] += bias[token, :n].clip(-1e9 if bug == "minus-1e9" else -np.inf)
                    score = softcap * np.tanh(score / softcap) if softcap and bug == "cap-last" else score
                    cuts = np.array_split(j[seen], parts) if bug == "log2" else [j]
                    results = [attend(score[cut], v[cut, kv]) for cut in cuts]
                    results += [] if sinks is None else [(np.zeros(v.shape[-1]), sinks[head])]
                    outs, lses = (np.array(each) for each in zip(*results, strict=True))
                    out[token, head] = attend(lses / np.log(2) if bug == "log2" else lses, outs)[0]
                token += 1
        return out.astype(TYPES[dtype])

    return kernel
