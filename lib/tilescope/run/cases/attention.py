"""Builds an attention experiment's cache and arguments, with none of the habits that hide faults.

Pages are shuffled, and every slot that no token was written to holds NaN.
"""

from functools import partial
from typing import Any

import numpy as np

from tilescope.check.call import AttentionCall, empty_cache, held_slots
from tilescope.check.diff import Expected
from tilescope.check.expect import expect_attention
from tilescope.check.reference import int8_step
from tilescope.check.storage import by_plane, step_for
from tilescope.check.tolerance import Rounding
from tilescope.kernels.arrays import Array
from tilescope.kernels.cache import KVCache
from tilescope.plan.tiling import unroll
from tilescope.run.cases.random_data import RandomData, away_from_ties
from tilescope.run.pages import PageMap
from tilescope.run.progress import Progress, quiet
from tilescope.run.sample import Sample, tokens_to_check
from tilescope.run.tensor_files import FileData
from tilescope.spec.attention import Attention
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.masks import alibi_slopes, logn_factors, tree_mask

_WRITE_ELEMENTS = 1 << 22  # at once, which bounds the encoder's temporaries


class AttentionCase:
    def __init__(
        self, experiment: Experiment, sample: Sample, progress: Progress = quiet, file: FileData | None = None
    ) -> None:
        self._problem: Attention = sample.problem
        self._stored = self._problem.as_stored()
        self._members, self._full_lens = sample.members, self._problem.kv_lens
        self._time_share = sample.time_share
        self._lens = np.column_stack([self._stored.kv_lens, self._stored.q_lens]).tolist()  # as stored
        self._random, self._file = RandomData(experiment.data, experiment.seed), file
        # With per-head compression, each sequence is stored as one for each of its KV heads.
        self._parts = self._problem.kv_heads if self._problem.head_keep else 1
        self._last: tuple[int, tuple[Array, Array]] | None = None  # the latest sequence's k and v
        if file:
            _check_file_fits(experiment, file)

        pages = PageMap(self._stored, experiment.seed, None if sample.note else experiment.block_table)
        table, pool = pages.table(), pages.pool_pages
        if pages.given is not None:  # only the pages in use are allocated, in their order
            table, pool = np.searchsorted(np.unique([-1, *table.ravel()]), table) - 1, pages.used_pages + 1
        self._owners = pages.owners() if pages.given is not None or self._stored.shared_prefix else None
        cache = self._filled_cache(table, pool, progress)
        self.call = AttentionCall(
            self._stored, self._queries(), cache, table.astype(np.int32), **self._options()
        )
        self._last = None

    def expect(self, rounding: Rounding | None = None, progress: Progress = quiet) -> Expected:
        tokens = tokens_to_check(self._stored, self._full_lens.repeat(self._parts), self._time_share)
        report = partial(progress, "Computing the reference")
        expected = expect_attention(self.call, self.originals, tokens, rounding, report)
        self._last = None
        return expected

    def originals(self, stored_sequence: int) -> tuple[Array, Array]:
        """k and v, [token, kv_head, width], before they were stored or compressed."""
        sequence, head = divmod(stored_sequence, self._parts)
        if self._last is None or self._last[0] != sequence:
            self._last = None  # frees it first
            self._last = sequence, self._with_shared_pages(sequence)
        k, v = self._last[1]
        return (k[:, head, None], v[:, head, None]) if self._problem.head_keep else (k, v)

    def _tensor(self, name: str, sequence: int, *shape: int) -> Array:
        source = self._file if self._file and name in self._file.parts else self._random
        return source.tensor(name, int(self._members[sequence]), shape)

    def _keys_and_values(self, sequence: int) -> tuple[Array, Array]:
        problem = self._problem
        shape = int(self._full_lens[sequence]), problem.kv_heads
        k = self._tensor("k", sequence, *shape, problem.head_dim)
        if problem.latent_dim:
            return k, k[..., : problem.latent_dim]
        return k, self._tensor("v", sequence, *shape, problem.value_dim)

    def _with_shared_pages(self, sequence: int) -> tuple[Array, Array]:
        k, v = self._keys_and_values(sequence)
        if self._owners is not None:
            owners = self._owners[sequence, np.arange(len(k)) // self._stored.page_size]
            for owner in set(owners.tolist()) - {sequence}:
                shared = np.flatnonzero(owners == owner)
                k[shared], v[shared] = (rows[shared] for rows in self._keys_and_values(owner))
        return k, v

    def _kept(self, sequence: int) -> tuple[Array, Array]:
        """The part of `originals` that per-head compression leaves for the cache."""
        k, v = self.originals(sequence)
        first = len(k) - self._lens[sequence][0]
        return k[first:], v[first:]

    def _filled_cache(self, table: Array, pool: int, progress: Progress) -> KVCache:
        stored = self._stored
        cache = empty_cache(stored, pool, **self._channel_terms(progress))
        cache.fill_nan()
        step = max(1, _WRITE_ELEMENTS // (stored.kv_heads * stored.head_dim))
        for sequence in range(stored.batch):
            (k, v), slots = self._kept(sequence), held_slots(stored, table[sequence], *self._lens[sequence])
            for begin in range(0, len(slots), step):
                progress("Filling the cache", (sequence + begin / len(slots)) / stored.batch)
                rows = slice(begin, begin + step)
                cache.write(slots[rows], k[rows], None if stored.latent_dim else v[rows])
            del k, v  # before the next sequence is made
        return cache

    def _channel_terms(self, progress: Progress) -> dict[str, Array]:
        """Per-channel scales and offsets that just cover the data, as calibration would give."""
        stored, terms = self._stored, {}
        if stored.scaling == "token":
            return {}
        lowest = [np.full((plane.heads, plane.width), np.inf, np.float32) for plane in stored.planes]
        highest = [-low for low in lowest]
        for sequence in range(stored.batch):
            progress("Calibrating channel scales", sequence / stored.batch)
            for rows, low, high in zip(by_plane(stored, *self._kept(sequence)), lowest, highest, strict=True):
                np.minimum(low, rows.min(axis=0, initial=np.inf), out=low)
                np.maximum(high, rows.max(axis=0, initial=-np.inf), out=high)
        for plane, low, high in zip(stored.planes, lowest, highest, strict=True):
            if plane.format.quantised and not plane.token_terms:
                if not stored.kv_lens.any():
                    low = high = np.zeros_like(low)
                prefix = "v" if plane.name == "v" else "k"
                step = step_for(low, high, plane.format, stored.has_offset)
                terms[f"{prefix}_scale"] = step = np.where(step > 0, step, 1)
                if stored.has_offset:
                    terms[f"{prefix}_offset"] = low - plane.format.lowest * step
        return terms

    def _queries(self) -> Array:
        problem, parts = self._problem, []
        for sequence, q_len in enumerate(problem.q_lens.tolist()):
            q = self._tensor("q", sequence, q_len, problem.heads, problem.head_dim)
            parts += np.split(q, self._parts, axis=1)
        q = np.concatenate(parts)
        if problem.q_dtype == "int8":
            q = away_from_ties(q, int8_step(q))
        return q

    def _options(self) -> dict[str, Any]:
        problem, stored = self._problem, self._stored
        sequence, index = unroll(stored.q_lens)
        options: dict[str, Any] = {}
        if problem.tree is not None:
            options["mask"] = tree_mask(problem.tree, stored.kv_lens)
        if problem.bias:
            keys = int(stored.kv_lens.max())
            rows = [
                self._tensor("bias", at // self._parts, int(n), keys) for at, n in enumerate(stored.q_lens)
            ]
            options["bias"] = np.concatenate(rows)
        if problem.top_k:
            options["indices"] = np.concatenate([self._indices(at) for at in range(stored.batch)])
        if problem.logn:
            first = (problem.kv_lens - problem.q_lens).repeat(self._parts)  # compression moves no query
            options["logn"] = logn_factors(first[sequence] + index, problem.logn)
        if problem.sinks:
            source = self._file if self._file and "sinks" in self._file.parts else self._random
            options["sinks"] = source.tensor("sinks", 0, (stored.heads,))
        if problem.alibi:
            slopes = np.tile(alibi_slopes(problem.heads), problem.batch)
            options["alibi_slopes"] = slopes.reshape(-1, stored.heads)
        return options

    def _indices(self, sequence: int) -> Array:
        """Distinct positions that each token may see, in no order, as an indexer would pick them."""
        stored = self._stored
        (kv_len, q_len), count = self._lens[sequence], stored.top_k or 0
        if self._file and "indices" in self._file.parts:
            listed = self._file.parts["indices"][self._members[sequence]][:q_len, :count].astype(np.int32)
            return np.where(listed < kv_len, listed, -1)
        rng, indices = self._random.rng("indices", sequence), np.full((q_len, count), -1, np.int32)
        for token, row in enumerate(indices):
            seen = max(0, kv_len - q_len + token + 1) if stored.causal else kv_len
            row[:seen] = rng.choice(seen, min(seen, count), replace=False)
        return indices


def _check_file_fits(experiment: Experiment, file: FileData) -> None:
    problem: Any = experiment.problem
    if "v" not in file.parts and not problem.latent_dim:
        raise InputError(f"{experiment.tensors} has no v; add it, or for MLA set latent_dim")
    if problem.shared_prefix or experiment.block_table:
        raise InputError(
            "tensors cannot be combined with shared_prefix or block_table: each has its own keys"
        )
    if problem.head_keep and (per_key := {"bias", "indices", "sinks"} & file.parts.keys()):
        raise InputError(f"head_keep cannot be combined with the file's {min(per_key)}; leave one out")
