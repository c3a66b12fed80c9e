import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import axis, grid, text
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import (
        figures,
        titled,
    )
    from tilescope.app.wording import share_text
    from tilescope.run.page_use import filled_rows
    from tilescope.run.pages import PageMap

    LENGTHS, LONGEST = (37, 150, 70, 21), 256
    COLOURS = ("load", "matrix", "vector", "store")

    TITLE = "Pages and block tables"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def find_slots(table_row, positions, page_size):
    """The slot of each of a sequence's `positions`. Both arguments are integer arrays."""
    return table_row[0] * page_size + positions


@app.function(hide_code=True)
def pages(size, lengths=LENGTHS):
    return PageMap(ts.Attention(batch=len(lengths), kv_len=lengths, page_size=size), seed=1)


@app.function(hide_code=True)
def waste(size):
    return pages(size).wasted_slots / (pages(size).used_pages * size)


@app.function(hide_code=True)
def attend(size):
    """The C kernel's output for the same tokens, in pages of this size."""
    rng, held = np.random.default_rng(0), pages(size)
    cache = ts.KVCache(held.pool_pages, size, kv_heads=1, head_dim=32)
    for row, length in zip(held.table(), LENGTHS, strict=True):
        cache.write(cache.slots(row, np.arange(length)), *rng.normal(size=(2, length, 1, 32)))
    q = rng.normal(size=(len(LENGTHS), 1, 32))
    return ts.paged_attention(q, cache, held.table(), LENGTHS, schedule=ts.Schedule(tile_kv=32, split_kv=0))


@app.function(hide_code=True)
def picture(size, token):
    held, entries = pages(size), pages(size).table()
    kinds = {at + 1: (f"sequence {at}", colour) for at, colour in enumerate(COLOURS)}
    owner = (np.arange(len(LENGTHS))[:, None] + 1) * (entries >= 0)
    logical, row = divmod(token, size)
    physical = int(entries[1, logical])

    line = max(size, 128)  # slots in a line of the picture
    slots = np.zeros(-(-held.pool_pages * size // line) * line, int)
    slots[: held.pool_pages * size] = 6
    for sequence, page in np.argwhere(entries >= 0):
        filled = np.arange(size) < filled_rows(held, sequence, page)
        slots[entries[sequence, page] * size + np.arange(size)] = np.where(filled, sequence + 1, 5)
    slot, names = physical * size + row, [(at + 0.5, f"sequence {at}") for at in range(len(LENGTHS))]
    return [
        figures(
            ("Reserved but empty", share_text(waste(size)), f"{held.wasted_slots} of {held.used_pages * size:,} slots"),
            ("Entries in the table", f"{held.used_pages}"),
            ("Outputs that differ", f"{(attend(size) != attend(LONGEST)).sum()}", "from one stretch each; C kernel, bit for bit"),
        ),
        titled(
            "The block table: where each sequence's pages are",
            grid("table", owner, axis("the sequence's first page, its second, and so on"), axis("sequence", names=names),
                 kinds=kinds, height=150, columnWidth=70, labels=entries.astype(np.int32), labelName="page",
                 marks=[[1, logical, 1, 1]]),
        ),
        titled(
            "Memory, slot by slot, read like lines of text. Page 0 comes first",
            grid("memory", slots.reshape(-1, line), axis(""), axis(""), height=190, rowHeight=26,
                 kinds=kinds | {5: ("reserved but empty", "overhead"), 6: ("free", "empty")},
                 columnLines=np.arange(0, line, size, dtype=np.float32), marks=[[*divmod(slot, line), 1, 1]]),
        ),
        text(
            f"Token {token} of sequence 1 is row {row} of that sequence's page {logical}. The table says that is page "
            f"{physical} of memory, so its slot is {physical} × {size} + {row} = {slot}."
        ),
    ]  # fmt: skip


@app.function(hide_code=True)
def score_size(size):
    entries = pages(size).used_pages
    return Score(
        waste(size) < 0.15 and entries < 25, f"{share_text(waste(size))} is empty, with {entries} entries."
    )


@app.function(hide_code=True)
def finished_slots(table_row, positions, page_size):
    return table_row[positions // page_size] * page_size + positions % page_size


@app.function(hide_code=True)
def score_slots(function):
    row, positions = pages(16).table()[1], np.arange(LENGTHS[1])
    cache = ts.KVCache(pages(16).pool_pages, 16, kv_heads=1, head_dim=1)
    right = int((function(row, positions, 16) == cache.slots(row, positions)).sum())
    return Score(right == len(positions), f"{right} of {len(positions)} tokens are found, on shuffled pages.")


@app.function(hide_code=True)
def lesson():
    sizes, many = [4, 8, 16, 32, 64], tuple(np.random.default_rng(0).integers(1000, 9000, 200).tolist())
    each = pages(16, many).wasted_slots / len(many)
    return Lesson(
        title=TITLE,
        claim=f"Scatter each sequence all over memory, and the wasted space falls from {share_text(waste(LONGEST))} to "
        f"{share_text(waste(16))}. The answer does not change by one bit.",
        story=f"""
            A model keeps the key and value of every earlier token, in the KV cache. Each token takes one slot. Nobody
            knows how long a reply will grow, so a simple server reserves one stretch for the longest that it allows,
            here {LONGEST} slots. Our four sequences hold just {", ".join(map(str, LENGTHS))} tokens.

            A paged cache cuts memory into small pages. A sequence takes any free page when its last one is full. A
            list for each sequence, the block table, records which pages it got, and the kernel looks them up as it goes.
        """,
        prediction=Prediction(
            "Pages hold 16 slots, and sequences are thousands of tokens long. How many slots does each waste, on average?",
            **nearest(each, {"None": 0, "About 8": 8, "About 16": 16, "Hundreds": 300}),
            test="Look for the grey slots. Does the longest sequence have more of them?",
            because=f"Only the last page is partly empty, by half on average: {each:.1f} slots over {len(many)} random lengths.",
        ),
        knobs={
            "size": Knob(
                "Slots in a page",
                {str(size): size for size in sizes[1:]} | {f"{LONGEST}: one stretch each": LONGEST},
                16,
            ),
            "token": Knob("Follow this token of sequence 1", [0, 15, 16, 100, 149], 100),
        },
        picture=picture,
        maths="""
            The table changes where a key is fetched from. It does not change the order in which keys are summed, so
            the bits stay. Smaller pages waste less, but need a longer table, and are loaded in shorter pieces.
        """,
        formulas="""
            slot of token t  =  table[t // page_size] · page_size  +  t % page_size
            wasted slots     ≈  page_size / 2   for each sequence, however long
        """,
        quotes=[
            Quote(
                "kv_tiles.h:add_keys",
                "A tile of keys may span several pages. The second loop cuts it into runs, each within one page; "
                "pages[entry] is the look-up.",
            )
        ],
        exercises=[
            Goal(
                "For these four sequences, leave under 15% of the reserved slots empty, with fewer than 25 entries in the table.",
                {"size": Knob("Slots in a page", sizes, 64)},
                score_size,
                [f"There are {sum(LENGTHS)} tokens, and each sequence wastes about half a page."],
                {"size": 16},
                f"Pages of 32 waste {share_text(waste(32))}, and pages of 8 need {pages(8).used_pages} entries.",
            ),
            Write(
                "find_slots is right only if a sequence's pages lie side by side. Make it use the whole table.",
                find_slots,
                score_slots,
                [
                    "positions // page_size says which entry of the table to read.",
                    "positions % page_size is the row in that page.",
                ],
                finished_slots,
                "The unfinished version is a real fault, and a test with pages in order never finds it. It is in the museum.",
            ),
        ],
    )


if __name__ == "__main__":
    app.run()
