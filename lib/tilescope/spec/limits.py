"""Input past these limits is refused before any memory is taken. docs/limits.md lists them."""

MAX_BATCH = 1 << 16
MAX_LENGTH = 1 << 24  # tokens in a sequence; positions up to here are exact in float32
MAX_HEADS = 1 << 12
MAX_WIDTH = 1 << 13  # of a head
MAX_DIMENSION = 1 << 24  # M, N or K of a matmul; rows or width of a row operation
MAX_SCALE = 1e30  # of the softmax; scores must fit float32
MAX_TILE = 1 << 16
MAX_PLAN_TILES = 1 << 23  # rows of a plan, which holds one for each query tile
MAX_TASKS = 1 << 24  # tasks expanded at once, to run or to draw
MAX_THREADS = 256
MAX_BYTES = 1 << 38  # of a cache or a result
MAX_SCRATCH_BYTES = 1 << 32  # of the partial results that splits leave
