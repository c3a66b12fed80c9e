"""See and tune how LLM kernels are tiled. Names load on first use, so importing this costs nothing."""

from importlib import import_module
from typing import Any

_MODULES = {
    "spec.errors": ["InputError"],
    "spec.problem": ["Attention", "Matmul", "RowOp", "Transfer"],
    "spec.schedule": ["Schedule"],
    "spec.dispatch": ["DispatchTable", "load_dispatch_table"],
    "spec.masks": ["BlockSparse", "alibi_slopes", "logn_factors", "tree_mask"],
    "spec.layouts": ["from_nz", "to_nz"],
    "kernels.cache": ["KVCache"],
    "kernels.attention": ["paged_attention"],
    "kernels.merge": ["merge_states"],
    "kernels.weights": ["PackedWeights", "quantize"],
    "kernels.matmul": ["matmul"],
    "kernels.rows": [
        *("rms_norm", "layer_norm", "rope", "softmax", "activation", "swiglu"),
        *("cast", "quantize_rows", "dequantize"),
    ],
    "kernels.codes": ["Codes", "Quantizer"],
    "spec.rope": ["rope_tables"],
    "spec.mla": ["MlaLayer"],
    "spec.experts": ["ExpertsLayer"],
    "spec.devices": ["ShardedLayer"],
    "kernels.routing": ["combine", "expert_lists", "group_top_k", "route"],
    "kernels.collectives": ["Links"],
    "run.experts_runner": ["ExpertsRunner"],
    "run.mla_runner": ["MlaRunner"],
    "kernels.native": ["isa", "isas", "record_trace", "use_isa"],
    "spec.experiment": ["Experiment"],
    "spec.experiment_files": ["from_link", "load_experiment", "save_experiment", "to_link"],
    "run.request": ["make_experiment"],
    "run.result": ["run_experiment"],
    "tune.session": ["tune_experiment"],
    "run.sweep": ["sweep"],
    "run.diagnosis.functions": ["diagnose"],
    "run.diagnosis.files": ["read_probes", "write_probes"],
    "run.cache_modes": ["compare_cache_modes"],
    "run.compression": ["collapse_tokens", "keep_last_tokens"],
    "serving.sampling": ["Sampling", "sample"],
    "serving.request": ["make_scenario", "make_trace"],
    "serving.replay": ["replay"],
    "serving.report": ["summarise"],
    "serving.opened_step": ["open_step"],
    "serving.workload": ["Workload"],
    "serving.settings": ["Policy", "Target"],
    "serving.sweep": ["sweep_serving"],
    "serving.checkpoint": ["open_checkpoint"],
    "serving.network": ["Network"],
    "serving.engine": ["Engine"],
    "serving.text": ["Text"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilescope' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"tilescope.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
