"""Typed access to a config's keys, under any of their spellings. It remembers which were asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_DIMENSION

_LARGEST_NUMBER = 1e30

# The name that the reader uses, then what other families call the same thing. The first one given wins.
_SPELLINGS = {
    "num_hidden_layers": "n_layer n_layers num_layers",
    "hidden_size": "n_embd n_embed d_model",
    "num_attention_heads": "n_head n_heads num_heads attention_heads",
    "num_key_value_heads": "num_kv_heads n_head_kv kv_n_heads n_kv_heads num_attention_groups "
    "num_query_groups multi_query_group_num",
    "head_dim": "attention_head_dim kv_channels true_head_dim",
    "max_position_embeddings": "n_positions max_seq_len max_sequence_length seq_length model_max_length",
    "layer_types": "layers_block_type attention_layers",
    "sliding_window": "sliding_window_size attention_window_size",
    "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers "
    "global_attention_every_n_layers",
    "full_attention_interval": "layer_group_size",
    "attn_layer_indices": "full_attn_idxs",
    "softmax_scale": "attention_multiplier",
    "alibi": "use_alibi",
    "rope_parameters": "rope_scaling",
    "rope_theta": "rotary_emb_base",
    "partial_rotary_factor": "rotary_pct rope_pct partial_rotary_factors",
    "vocab_size": "padded_vocab_size",
    "rms_norm_eps": "layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps norm_epsilon",
    "intermediate_size": "ffn_hidden_size n_inner ffn_dim dff block_ff_dim",
    "intermediate_size_mlp": "dense_intermediate_size",
    "num_experts": "n_routed_experts num_local_experts moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token experts_per_token top_k_experts moe_top_k moe_topk moe_k",
    "moe_intermediate_size": "expert_ffn_hidden_size",
    "n_shared_experts": "num_shared_experts num_shared_expert moe_num_shared_experts",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size shared_intermediate_size "
    "share_expert_dim",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval",
    "moe_layers": "moe_layers_enum",
}
SPELLINGS = {name: (name, *others.split()) for name, others in _SPELLINGS.items()}


def wrong(key: str, given: object, wanted: str) -> InputError:
    return InputError(f"{key} is {repr(given)[:60]}, but must be {wanted}")


def lower_keys(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """A key that was typed in another letter case must not pass for an unrelated one."""
    lowered = {key: key.strip().lower() for key in table}
    return {lower: table.get(lower, table[key]) for key, lower in lowered.items()}


@dataclass(frozen=True)
class Keys:
    """An omitted key takes its family's default. A key that is given as null does not."""

    tables: tuple[Mapping[str, Any], ...]  # searched in order: one layer's keys, the file's, the defaults
    asked: set[str] = field(default_factory=set)

    def over(self, overrides: Mapping[str, Any]) -> "Keys":
        return replace(self, tables=(overrides, *self.tables))

    def find(self, name: str) -> tuple[str, Any]:
        """The spelling that the config uses, and its value."""
        spellings = SPELLINGS.get(name, (name,))
        self.asked.update(spellings)
        for table in self.tables:
            if present := [key for key in spellings if key in table]:
                key = next((key for key in present if table[key] is not None), present[0])
                return key, table[key]
        return name, None

    def raw(self, name: str) -> Any:
        return self.find(name)[1]

    def whole(self, name: str, lowest: int = 1, highest: int = MAX_DIMENSION) -> int | None:
        key, given = self.find(name)
        return None if given is None else whole_number(key, given, lowest, highest)

    def required(self, name: str, lowest: int = 1, highest: int = MAX_DIMENSION) -> int:
        given = self.whole(name, lowest, highest)
        if given is None:
            raise InputError(f"{name} is missing; give the whole config.json of a decoder with attention")
        return given

    def number(self, name: str) -> float | None:
        """A positive one."""
        key, given = self.find(name)
        if given is None:
            return None
        if type(given) not in (int, float) or not 0 < given < _LARGEST_NUMBER:
            raise wrong(key, given, "a positive number")
        return float(given)

    def flag(self, name: str, default: bool = False) -> bool:
        key, given = self.find(name)
        if given not in (None, True, False):
            raise wrong(key, given, "true or false")
        return default if given is None else bool(given)

    def section(self, name: str) -> Mapping[str, Any]:
        key, given = self.find(name)
        if given is not None and not isinstance(given, dict):
            raise wrong(key, given, "an object")
        return lower_keys(given or {})

    def entries(self, name: str) -> list[Any] | None:
        key, given = self.find(name)
        if given is not None and not isinstance(given, list):
            raise wrong(key, given, "a list")
        return given

    def per_layer(self, name: str, layers: int) -> list[Any] | None:
        """One entry for each layer; a string has one letter for each. Draft layers at the end are dropped."""
        key, given = self.find(name)
        if given is None or given == []:
            return None
        if not isinstance(given, list | str):
            raise wrong(key, given, "a list with an entry for each layer")
        if len(given) not in (layers, layers + (self.whole("num_nextn_predict_layers", lowest=0) or 0)):
            raise InputError(f"{key} has {len(given)} entries, but the model has {layers} layers")
        return list(given[:layers])

    def indices(self, name: str, layers: int, first: int = 0) -> set[int] | None:
        """Layers that the config numbers from `first`, counted from 0."""
        given, key = self.entries(name), self.find(name)[0]
        if given is None:
            return None
        return {whole_number(f"an entry of {key}", at, first, layers - 1 + first) - first for at in given}


def whole_number(key: str, given: Any, lowest: int, highest: int) -> int:
    if type(given) not in (int, float) or not lowest <= given <= highest or given != int(given):
        raise wrong(key, given, f"a whole number from {lowest} to {highest}")
    return int(given)
