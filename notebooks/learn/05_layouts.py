import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import axis, grid
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, titled
    from tilescope.spec.layouts import NZ_CHUNK_BYTES, CacheSpec

    TOKENS, WIDTH, SIDE = 16, 64, NZ_CHUNK_BYTES // 2  # a float16 takes 2 bytes
    READS = {
        "one token's key": np.s_[5:6, :],
        f"a {TOKENS} × {SIDE} block": np.s_[:, SIDE : 2 * SIDE],
        "the whole page": np.s_[:, :],
    }

    TITLE = "Layouts, ND and NZ"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def in_nz_order(matrix, side):
    """The numbers of `matrix` in one line. Its width is a multiple of `side`, the width of a strip."""
    return matrix.ravel()


@app.function(hide_code=True)
def addresses(layout):
    """[token, column]: the place of each number of one page in memory."""
    keys = CacheSpec(kv_heads=1, head_dim=WIDTH, page_size=TOKENS, dtype="f16", layout=layout).planes[0]
    return keys.byte_offset(np.arange(TOKENS)[:, None], 0, np.arange(WIDTH)) // 2


@app.function(hide_code=True)
def pieces(layout, read):
    return 1 + int((np.diff(np.sort(addresses(layout)[READS[read]], axis=None)) > 1).sum())


@app.function(hide_code=True)
def picture(layout, read):
    places, wanted = addresses(layout), np.ones((TOKENS, WIDTH), int)
    wanted[READS[read]] = 2
    memory = np.zeros(places.size, int)
    memory[places] = wanted
    kinds = {1: ("the rest", "stored"), 2: ("read", "load")}
    counts = {name.upper(): pieces(name, read) for name in ("nd", "nz")}
    return [
        titled(
            "The matrix as you think of it. "
            f"Each cell is {SIDE} neighbours, and shows the address of the first",
            grid("matrix", wanted[:, ::SIDE], axis("column", SIDE), axis("token"), kinds=kinds, height=330,
                 columnWidth=110, labels=places[:, ::SIDE].astype(np.int32), labelName="address"),
        ),
        titled(
            "The same numbers as they lie in memory, which is one long line",
            grid("memory", memory[None, ::SIDE], axis("address", SIDE), axis(""), kinds=kinds, height=76),
        ),
        bars("pieces", "Layout", {"Separate pieces to fetch": (counts, str, "load")}, layout.upper()),
    ]  # fmt: skip


@app.function(hide_code=True)
def score_work(layout):
    token, block, _ = READS
    costs = {
        name: TOKENS * pieces(name, token) + WIDTH // SIDE * 10 * pieces(name, block) for name in ("nd", "nz")
    }
    return Score(costs[layout] == min(costs.values()), f"That moves {costs[layout]} pieces.")


@app.function(hide_code=True)
def finished_nz(matrix, side):
    rows, width = matrix.shape
    return matrix.reshape(rows, width // side, side).transpose(1, 0, 2).ravel()


@app.function(hide_code=True)
def score_nz(function):
    matrix = np.arange(32 * WIDTH, dtype=np.float16).reshape(32, WIDTH)
    right = int((np.ravel(function(matrix, SIDE)) == ts.to_nz(matrix).ravel()).sum())
    return Score(right == matrix.size, f"{right:,} of {matrix.size:,} numbers are at their NZ address.")


@app.function(hide_code=True)
def lesson():
    token, block, _ = READS
    layouts = {"ND: row by row": "nd", "NZ: strip by strip": "nz"}
    return Lesson(
        title=TITLE,
        claim=f"The same block of the same matrix is {pieces('nd', block)} separate pieces of memory, or "
        f"{pieces('nz', block)}. It depends only on the order in which the numbers were stored.",
        story=f"""
            Memory is one long line, and it is quickest to read in long unbroken pieces. A layout is the rule
            that puts a matrix on that line. NumPy's is row after row. Huawei's Ascend chips call that ND.

            But the unit that multiplies matrices does not take rows. It takes blocks of {TOKENS} × {SIDE}
            numbers. So Ascend has a second layout, NZ: cut the matrix into upright strips, {SIDE} columns
            wide, and store one whole strip after another. Below is one page of keys: {TOKENS} tokens, each
            {WIDTH} numbers wide.
        """,
        prediction=Prediction(
            "A new token arrives, and its key, one row, is written to an NZ page. "
            "Into how many separate pieces?",
            **nearest(
                pieces("nz", token), {str(count): count for count in (1, WIDTH // SIDE, TOKENS, WIDTH)}
            ),
            test="Choose NZ and one token's key.",
            because="The row crosses every strip. What NZ gains on blocks, it pays on rows.",
        ),
        knobs={"layout": Knob("Layout", layouts), "read": Knob("Read", list(READS), block)},
        picture=picture,
        maths=f"""
            Take R rows, W columns and strips of C columns, where a strip is {NZ_CHUNK_BYTES} bytes wide.
            Neither layout is better in itself. A key is written once and then read for every later token, so
            the reading counts for more. A chip can also convert while it loads, and then the difference in
            time is small.
        """,
        formulas="""
            ND:  address(row, column) = row · W + column
            NZ:  address(row, column) = (column // C) · R · C  +  row · C  +  column % C
        """,
        quotes=[
            Quote(
                ts.to_nz, "After padding to whole blocks, the conversion is one reshape and one swap of axes."
            )
        ],
        exercises=[
            Goal(
                "A page is filled one token at a time, and then all its blocks are read 10 times. "
                "Choose the layout that moves fewer pieces.",
                {"layout": Knob("Layout", layouts)},
                score_work,
                [f"Count {TOKENS} writes of a row, and {10 * WIDTH // SIDE} reads of a block."],
                {"layout": "nz"},
                f"NZ pays {pieces('nz', token)} pieces for each row once, and saves "
                f"{pieces('nd', block) - 1} on every read of a block.",
            ),
            Write(
                "in_nz_order returns the numbers in ND order. "
                "Make it return them strip by strip, with no loop.",
                in_nz_order,
                score_nz,
                ["Reshape to [row, strip, column in the strip].", "Then put the strip axis first."],
                finished_nz,
                "ravel walks the last axis fastest, so the order of the axes is the layout.",
            ),
        ],
    )


if __name__ == "__main__":
    app.run()
