import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import axis, columns, grid, text
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, figures, simulated, titled
    from tilescope.app.wording import bytes_text, time_text

    SIZE, CORNER = 2048, 512
    SHAPE = {"op": "matmul", "m": SIZE, "n": SIZE, "k": SIZE, "dtype": "f16", "machine": "a100"}

    TITLE = "Why tile a matmul"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def one_tile(a, b, depth):
    """One tile of C, from its rows a [m, K] and its columns b [K, n]."""
    total = np.zeros((len(a), b.shape[1]))
    total += a[:, :depth] @ b[:depth]  # only the first piece so far
    return total


@app.function(hide_code=True)
def run(rows, cols):
    return simulated(**SHAPE, tile_m=rows, tile_n=cols, tile_k=32, split_k=0, stages=3)


@app.function(hide_code=True)
def matrix(name, shape, meaning, colour):
    """The top left corner, cut as the tiles cut it."""
    cells = np.ones(shape)
    cells[0, 0] = 2
    kinds = {2: (meaning, colour), 1: ("others", "stored")}
    return titled(
        name, grid(name, cells, axis(""), axis(""), kinds=kinds, height=260, columnWidth=222 / shape[1])
    )


@app.function(hide_code=True)
def picture(rows, cols):
    now, squares = run(rows, cols), {f"{size} × {size}": run(size, size) for size in (16, 32, 64, 128, 256)}
    down, across = CORNER // rows, CORNER // cols
    loaded = {name: each.loaded_bytes for name, each in squares.items()}
    times = {name: each.predicted_us for name, each in squares.items()}
    return [
        figures(
            ("Multiply-adds", f"{now.flops / 2e9:.1f} billion", "the same for every tile"),
            ("Bytes loaded", bytes_text(now.loaded_bytes), f"A and B hold {bytes_text(4 * SIZE**2)}"),
            ("Time", time_text(now.predicted_us), "simulated on an A100"),
        ),
        columns(
            matrix(f"A is loaded {SIZE // cols} times in all", (down, 1), "loaded for one tile", "load"),
            matrix(f"B is loaded {SIZE // rows} times in all", (1, across), "loaded for one tile", "load"),
            matrix(f"C has {SIZE**2 // (rows * cols):,} tiles", (down, across), "that tile", "task"),
        ),
        text(f"The pictures show the top left {CORNER} × {CORNER} of each matrix.", "muted"),
        bars(
            "tiles", "Square tile",
            {"Loaded": (loaded, bytes_text, "load"), "Simulated time": (times, time_text, "simulated")},
            f"{rows} × {cols}",
        ),
    ]  # fmt: skip


@app.function(hide_code=True)
def score_shape(shape):
    loaded, least = run(*shape).loaded_bytes, run(64, 64).loaded_bytes
    return Score(loaded <= least, f"It loads {bytes_text(loaded)}, and the goal is {bytes_text(least)}.")


@app.function(hide_code=True)
def finished_tile(a, b, depth):
    total = np.zeros((len(a), b.shape[1]))
    for start in range(0, len(b), depth):
        total += a[:, start : start + depth] @ b[start : start + depth]
    return total


@app.function(hide_code=True)
def score_tile(function):
    sizes = []

    class Watched(np.ndarray):
        def __matmul__(self, other):
            sizes.append(len(other))
            return np.asarray(self) @ np.asarray(other)

    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, 70)), rng.normal(size=(70, 5))
    if not np.allclose(function(a.view(Watched), b.view(Watched), 16), a @ b):
        return Score(False, "With K = 70 and a depth of 16, the result differs from a @ b.")
    return Score(sizes == [16, 16, 16, 16, 6], f"The result is right, from products of depth {sizes}.")


@app.function(hide_code=True)
def lesson():
    small, large, sizes = run(16, 16), run(128, 128), [16, 32, 64, 128, 256]
    ratio = run(64, 32).loaded_bytes / run(32, 32).loaded_bytes
    shapes = {f"{rows} × {4096 // rows}": (rows, 4096 // rows) for rows in sizes}
    return Lesson(
        title=TITLE,
        claim=f"Two kernels do exactly the same multiplications, and one takes "
        f"{small.predicted_us / large.predicted_us:.1f} times as long.",
        story=f"""
            A kernel is the program that computes one operation, such as C = A @ B, on a chip. The chip has
            many cores. A core computes only on what it has loaded into its own small, fast memory, and
            loading a number takes far longer than multiplying it.

            So the kernel cuts C into rectangles, called tiles, and hands them to the cores. For one tile, a
            core loads some rows of A and some columns of B, and multiplies every such row with every such
            column. The larger the tile, the more use it gets from each number that it loads. Here all three
            matrices are {SIZE:,} × {SIZE:,}, and times are simulated on an A100 GPU.
        """,
        prediction=Prediction(
            "You grow the tile from 32 × 32 to 64 × 32. What happens to the bytes that are loaded in all?",
            **nearest(
                ratio,
                {"They rise by half": 1.5, "They stay": 1, "They fall by a quarter": 0.75, "They halve": 0.5},
            ),
            test="Change the rows from 32 to 64, and see which matrix is loaded less often.",
            because="Each column of B now serves twice as many rows, so B is loaded half as often. "
            "A gains nothing.",
        ),
        knobs={"rows": Knob("Rows of a tile", sizes, 32), "cols": Knob("Columns of a tile", sizes, 32)},
        picture=picture,
        maths=f"""
            A tile of m × n outputs loads m rows of A and n columns of B, each K long. Bigger is not better
            for ever: the tile must fit the core, and there must be a tile for every core. At 256 × 256 there
            are {run(256, 256).breakdown.tasks} tiles for {large.machine.cores} cores.
        """,
        formulas="""
            numbers loaded   = (M/m · N/n tiles) · (m + n) · K  =  M · N · K · (1/m + 1/n)
            multiply-adds    = M · N · K                           whatever the tile
        """,
        quotes=[
            Quote(
                "float_matmul.c:run_task",
                "A task is one tile. "
                "Its rows and columns are too long to hold at once, so the loop over k takes "
                "a piece of each at a time, and adds to sums that stay in the core until the end.",
            )
        ],
        exercises=[
            Goal(
                "Your core has room for 4,096 outputs. Choose the shape of tile that loads the fewest bytes.",
                {"shape": Knob("Tile", shapes)},
                score_shape,
                ["The area m · n is fixed. What is loaded follows m + n."],
                {"shape": (64, 64)},
                "Of all rectangles with one area, the square has the smallest m + n.",
            ),
            Write(
                "Finish one_tile. "
                "It may multiply, with @, only `depth` columns of a by `depth` rows of b at a time.",
                one_tile,
                score_tile,
                ["Loop over range(0, K, depth).", "A slice that runs past the end is just shorter."],
                finished_tile,
                "A dot product is a sum, so it can be added up piece by piece.",
            ),
        ],
        experiment=ts.make_experiment(**SHAPE, tile_m=64, tile_n=64, tile_k=32, split_k=0, stages=3),
    )


if __name__ == "__main__":
    app.run()
