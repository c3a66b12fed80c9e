"""A Machine: a chip's cores, pipes, buffers and rates, and what the kernels that run on it achieve."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from tilescope.spec.value import Value, knob

MachineKind = Literal["cpu", "ascend", "gpu"]
KernelName = Literal[
    "matmul", "matmul_int8", "matmul_weights", "custom_matmul", "custom_weights",
    "prefill", "decode", "decode_single", "mla", "custom_attention", "row",
]  # fmt: skip
KERNEL_NAMES: tuple[KernelName, ...] = get_args(KernelName)
# A machine file that leaves a kernel out lends it the constants of a close relative.
_RELATIVES: dict[KernelName, KernelName] = {
    "matmul_int8": "matmul",
    "matmul_weights": "matmul",
    "custom_matmul": "matmul",
    "custom_weights": "custom_matmul",
    "decode": "prefill",
    "decode_single": "decode",
    "mla": "decode",
    "custom_attention": "prefill",
}
_Size = Annotated[int, Field(ge=1, le=1 << 16)]


def _time(default: float, description: str) -> Any:
    return knob(default, description, unit="us", ge=0, le=1e6)


def _share(default: float, description: str, lowest: float = 0, highest: float = 1) -> Any:
    return knob(default, description, unit="share", ge=lowest, le=highest)


def _efficiency(default: float, description: str) -> Any:
    """Above 1, a kernel needs less of a resource than the model counts, or the chip outruns its file."""
    return _share(default, description, 0.001, 64)


def _rate(default: Any, description: str, unit: str, *kinds: str) -> Any:
    return knob(default, description, unit=unit, kinds=kinds, ge=1e-3, le=1e9)


def _count(default: Any, description: str, unit: str, *kinds: str, lowest: int = 1) -> Any:
    return knob(default, description, unit=unit, kinds=kinds, ge=lowest, le=1 << 20)


class Kernel(Value):
    """One family of kernels on one machine: its fixed costs, and how near it comes to the hardware."""

    launch_us: float = _time(3.0, "From the launch to the first task, plus the last task to completion")
    host_us: float = _time(0.0, "The host cannot issue launches closer together than this")
    task_us: float = _time(0.5, "Starting a task: its dispatch and index arithmetic")
    step_us: float = _time(0.02, "Each step's barrier and loop bookkeeping")
    warp_us: float = _time(0.0, "Loop instructions in a step, of each warp or each panel of rows")
    latency_us: float = _time(0.5, "From the end of a load to the first use of its data")
    miss_us: float = _time(0.0, "Added to that latency when the data comes from main memory")
    merge_us: float = _time(2.0, "Starting the pass that joins split results")
    prepare_passes: float = knob(
        0.0, "Passes over the new tokens before the main loop: to quantise, rotate or store them",
        unit="passes", ge=0, le=100,
    )  # fmt: skip
    matrix_efficiency: float = _efficiency(0.9, "Of the matrix pipe's peak that the inner loop reaches")
    vector_efficiency: float = _efficiency(0.5, "Of the vector pipe's peak that the inner loop reaches")
    feed_efficiency: float = _efficiency(1.0, "Of the rate at which operands reach the matrix pipe")
    load_efficiency: float = _efficiency(1.0, "Of one core's rate of loading")
    store_efficiency: float = _efficiency(1.0, "Of one core's rate of storing")
    l2_efficiency: float = _efficiency(1.0, "Of the shared cache's bandwidth")
    memory_efficiency: float = _efficiency(0.9, "Of main memory's bandwidth")
    l2_share: float = _share(0.6, "Of the shared cache that holds data until its reuse", 0.001, 2)
    warm_share: float = _share(0.0, "Of inputs that fit the shared cache and are there at the launch")
    weight_sets: float = knob(
        1.0,
        "Weights of this size that pass through the shared cache between two uses",
        unit="sets",
        ge=1,
        le=1e4,
    )
    clock_sag: float = _share(0.0, "By which a long stretch of matrix work slows a core, at its power limit")
    line_waste: float = _share(0.3, "Of a line's unused bytes that a short row's load pays for")
    burst_bytes: float = knob(
        128.0, "Main memory is at full speed on rows this long", unit="bytes", ge=1, le=1 << 16
    )
    burst_waste: float = _share(0.0, "Of its time that main memory takes again on the shortest rows", 0, 4)
    drift: float = _share(0.0, "Of their inputs by which tasks that started together drift apart")
    interference: float = _share(0.05, "Of the other pipes' work that delays the busiest pipe")
    operand_overlap: float = _share(0.8, "Of feeding and converting that hides behind the matrix pipe")
    issue_operations: float = knob(
        1.0, "Spent on each 16-byte load by warps that have no producer", unit="instructions", ge=0, le=1000
    )
    full_warps: float = knob(
        4.0, "Warps that it takes to keep a core's pipes full", unit="warps", ge=1, le=64
    )

    # The C kernels have one body for many rows and another for a few.
    narrow_efficiency: float = _efficiency(
        0.6, "Of the matrix pipe's peak that the body for few rows reaches"
    )
    decode_efficiency: float = _efficiency(
        0.5, "Of the vector pipe's peak at which stored values become floats"
    )
    row_us: float = _time(0.0, "Finding each stored row, and summing across its vector")
    nibble_speedup: float = knob(1.0, "Of 4-bit integer products over 8-bit ones", unit="times", ge=0.1, le=8)

    # How the kernel is built, and what it picks when the schedule leaves a field open.
    tiles: tuple[tuple[_Size, _Size], ...] = knob(
        ((128, 128),), "Tiles on offer: m by n, or query rows by keys", unit="elements", min_length=1
    )
    tile_k: int = _count(64, "Inputs summed in a step", "elements")
    stages: int = _count(2, "Buffers for each loaded tile", "buffers")
    spare_stages: int = _count(0, "Stages that hold no load in flight", "buffers", lowest=0)
    warps: int = _count(4, "Warps in a block", "warps")
    residents: int = _count(32, "Most tasks that it keeps on a core at once", "tasks")
    row_granule: int = _count(16, "A tile's rows are padded to a multiple of this", "rows")
    min_split: int = _count(0, "Shortest split of the keys or of K; 0 never splits", "elements", lowest=0)
    max_group: int = _count(4096, "Most query heads that share a tile; more get a tile each", "heads")
    persistent: bool = knob(False, "A core loads its next task while it finishes the last")
    in_turn: bool = knob(False, "Cores take a matmul's tasks in turn, not when they are free")
    producer: bool = knob(False, "Warps of their own issue the loads")
    overlap: bool = knob(False, "Softmax overlaps the next tile's matmul")


class Accuracy(Value):
    """What a comparison with measurements found, for one family of kernels."""

    error: float = knob(..., "Mean absolute percentage error", unit="%", ge=0)
    rows: int = knob(..., "Timings compared", ge=1)
    held_out: bool = knob(True, "The timings were of shapes that the constants were not fitted to")
    source: str = knob("", "Whose timings they were")
    borrowed_from: str = knob("", "The machine that they were measured on, if not this one")


class Machine(Value):
    name: str = knob(..., "What the machine is called", min_length=1)
    kind: MachineKind = knob(..., "Which pipes a core has")
    description: str = knob("", "The chip, in a few words")

    cores: int = _count(..., "Threads, cube cores or streaming multiprocessors", "cores")
    clock_mhz: float = _rate(..., "Clock of a core", "MHz")
    matrix_macs: float = _rate(..., "16-bit multiply-adds of a core's matrix pipe", "per cycle")
    int8_speedup: float = _rate(2.0, "The matrix pipe's int8 rate over its 16-bit rate", "times")
    f32_speedup: float = _rate(0.25, "The matrix pipe's float32 rate over its 16-bit rate", "times")
    vector_lanes: float = _rate(..., "float32 operations of a core's vector pipes", "per cycle")
    exp_lanes: float = _rate(..., "Exponentials of a core's vector pipes", "per cycle")
    vector_cores: int = _count(1, "Vector cores beside each cube core", "cores", "ascend")
    vector_issue: float = knob(0.0, "Start of a vector instruction", unit="cycles", kinds=("ascend",), ge=0)
    matrix_issue: float = knob(0.0, "Start of a cube instruction", unit="cycles", kinds=("ascend",), ge=0)
    dispatch_us: float = _time(0.8, "From a scheduler's dispatch of a task to its start")
    handover: bool = knob(False, "Cube and vector pipes exchange tiles through memory", kinds=("ascend",))
    panel_rows: int = _count(
        16, "Rows that the C kernels multiply at once: two vectors", "rows", "cpu", lowest=2
    )
    warp_group_rows: int = _count(0, "Rows of a warp group's matrix instruction", "rows", "gpu", lowest=0)
    small_tile_speed: float = _share(
        1.0, "Of the matrix rate left to tiles too small for a warp group", 0.001
    )

    load_rate: float = _rate(..., "Into a core from the shared cache", "bytes/cycle")
    store_rate: float = _rate(..., "Out of a core's accumulators", "bytes/cycle")
    feed_rate: float = _rate(..., "From L1 or shared memory to the matrix pipe (L0A)", "bytes/cycle")
    feed_b_rate: float | None = _rate(None, "From L1 to L0B, if slower", "bytes/cycle", "ascend")
    vector_load_rate: float = _rate(64.0, "Into a vector core", "bytes/cycle", "ascend")
    vector_store_rate: float = _rate(64.0, "Out of a vector core", "bytes/cycle", "ascend")
    line_bytes: int = _count(64, "A row is loaded in lines of this size", "bytes")
    copy_bytes: int = _count(0, "Starting the copy of a page costs as much as this", "bytes", lowest=0)

    l2_mib: float = _rate(..., "The cache that all cores share", "MiB")
    l2_gbs: float = _rate(..., "Bandwidth of the shared cache", "GB/s")
    memory_gib: float = _rate(..., "Main memory", "GiB")
    memory_gbs: float = _rate(..., "Bandwidth of main memory", "GB/s")
    link_gbs: float | None = _rate(None, "To other devices, in each direction", "GB/s")
    link_latency_us: float = _time(10.0, "Of one message to another device")

    l1_kib: float = _rate(..., "A core's L1, or its shared memory", "KiB")
    private_l2_kib: float = _rate(512.0, "A core's own L2", "KiB", "cpu")
    registers_kib: float = _rate(256.0, "A core's registers", "KiB", "gpu")
    max_warps: int = _count(64, "Warps that a core can hold", "warps", "gpu")
    l0a_kib: float = _rate(64.0, "The cube's left operand", "KiB", "ascend")
    l0b_kib: float = _rate(64.0, "The cube's right operand", "KiB", "ascend")
    l0c_kib: float = _rate(128.0, "The cube's accumulators", "KiB", "ascend")
    ub_kib: float = _rate(192.0, "A vector core's unified buffer", "KiB", "ascend")
    bias_kib: float = _rate(1.0, "The cube's bias table", "KiB", "ascend")
    fixpipe_kib: float = _rate(2.0, "The fixpipe's table of channel scales", "KiB", "ascend")

    kernels: dict[KernelName, Kernel] = knob({}, "The constants of each family of kernels")
    accuracy: dict[KernelName, Accuracy] = knob({}, "The error found for each family")
    sources: dict[str, str] = knob({}, "Where each constant comes from, by its dotted name")

    def __hash__(self) -> int:
        return hash((self.name, self.kind, self.cores))

    def kernel(self, name: KernelName) -> Kernel:
        while name not in self.kernels and name in _RELATIVES:
            name = _RELATIVES[name]
        return self.kernels.get(name) or Kernel()

    def macs_per_us(self, bits: Any = 16) -> Any:
        """Of one core's matrix pipe, on operands of this many bits."""
        speedup = self.int8_speedup * (bits <= 8) + 1.0 * (bits == 16) + self.f32_speedup * (bits == 32)
        return self.matrix_macs * self.clock_mhz * speedup
