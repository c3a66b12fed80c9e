"""The controls of a replay. Each is there only if it applies."""

from functools import partial

from tilescope.app.blocks import Block, box, choice, group, upload
from tilescope.app.serve.desk import OWN, ReplayDesk
from tilescope.serving.classes import MAX_CLASS_BYTES
from tilescope.serving.settings import Serving
from tilescope.serving.trace_files import MAX_TRACE_BYTES
from tilescope.spec.machine_files import MAX_MACHINE_BYTES
from tilescope.spec.models.sources import MAX_CONFIG_BYTES

_FORMATS = "Azure, Mooncake, BurstGPT, Bailian, or a table of arrival_s, input_tokens and output_tokens"
_FILES = {  # label, endings, limit and hint
    "workload": ("Open a trace…", ".csv,.tsv,.txt,.jsonl,.json,.parquet", MAX_TRACE_BYTES, _FORMATS),
    "model": ("config.json…", ".json", MAX_CONFIG_BYTES, "A model's config.json"),
    "machine": ("Machine file…", ".toml", MAX_MACHINE_BYTES, "A machine's TOML file"),
    "classes": ("Classes…", ".toml", MAX_CLASS_BYTES, "A TOML file of request classes"),
}


def sidebar(desk: ReplayDesk, sized: Serving) -> list[Block | None]:
    """`sized` has what the open settings were filled with."""

    def pick(what: str, label: str) -> Block:
        return choice(what, label, desk.choices(what), desk.picked[what], partial(desk.pick, what))

    def file(what: str) -> Block:
        label, accept, limit, hint = _FILES[what]
        return box("", upload(f"{what}_file", label, accept, limit, partial(desk.upload, what), hint))

    generated, continuous = desk.picked["workload"] != OWN, desk[Serving].batching == "continuous"
    arrivals = desk.controls(*(("requests", "rate") if generated else ("start", "duration")), "load")
    memory = desk.controls(
        "tensor_parallel",
        "replicas",
        "weights",
        "cache_dtype",
        "page_size",
        "pages",
        pages=sized.pages or "auto",
    )
    limits = desk.controls("batching", "max_tokens", "max_seqs", *["prefix_cache"] * continuous, "result_ttl")
    drafts = list(desk.controls("draft_tokens"))
    if desk.scenario.speculates:
        drafts += [pick("draft_model", "Draft model"), *desk.controls("acceptance")]
        drafts += desk.controls(*["draft_cost"] * (not desk.picked["draft_model"]))
    lengths = ["prompt_tokens", "output_tokens", "prefixes"] * (desk.picked["workload"] == "chat")
    shape = desk.controls(*lengths, "spread", "prefix_tokens", "burstiness", "repeats")
    more = desk.controls("max_context", "memory_share", "host_us", "seed", max_context=sized.max_context)
    return [
        group(
            "Requests", pick("workload", "Workload"), file("workload"), *arrivals, pick("classes", "Classes")
        ),
        group("Server", pick("model", "Model"), pick("machine", "Machine"), *memory),
        group("Scheduler", *limits, *drafts * continuous),
        group("Shape of the workload", *shape, folded=True) if generated else None,
        group("More", *more, folded=True),
        group("Your own files", *map(file, ("model", "machine", "classes")), folded=True),
    ]
