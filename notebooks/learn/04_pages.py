import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import axis, grid, text
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import figures, titled
    from tilescope.app.wording import share_text
    from tilescope.run.page_use import filled_rows
    from tilescope.run.pages import PageMap

    LENGTHS, LONGEST = (37, 150, 70, 21), 256
    KINDS = {
        3: ("holds the token that you follow", "load"),
        2: ("sequence 1", "own"),
        1: ("other sequences", "stored"),
        4: ("free", "empty"),
    }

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
    if size == LONGEST:
        stretches = tuple((sequence,) for sequence in range(len(lengths)))
        return PageMap(ts.Attention(batch=len(lengths), kv_len=lengths, page_size=size), given=stretches)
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
def use(held, token):
    """For each entry of the block table: whose page it is, and the share of its slots that is empty."""
    size, entries = held.problem.page_size, held.table()
    sequence, logical = np.indices(entries.shape)
    owner = np.select([entries < 0, sequence != 1, logical != token // size], [0, 1, 2], 3)
    return owner, ((1 - filled_rows(held, sequence, logical) / size) * (entries >= 0)).astype(np.float32)


@app.function(hide_code=True)
def memory(key, size, token):
    """The pages in the order of their addresses, in lines of one width."""
    held, across = pages(size), LONGEST // size
    entries, count = held.table(), -(-held.pool_pages // across) * across
    owner, empty = np.where(np.arange(count) < held.pool_pages, 4, 0), np.zeros(count, np.float32)
    owner[entries[entries >= 0]], empty[entries[entries >= 0]] = (
        part[entries >= 0] for part in use(held, token)
    )
    picture = grid(
        key, owner.reshape(-1, across), axis(""), axis(""), kinds=KINDS, height=220, rowHeight=26,
        labels=np.arange(count, dtype=np.int32), labelName="page", cut=empty, cutName="reserved but empty",
    )  # fmt: skip
    how = "one stretch for each sequence" if size == LONGEST else f"pages of {size} slots"
    return titled(f"Memory, with {how}: {share_text(waste(size))} of what is reserved is empty", picture)


@app.function(hide_code=True)
def picture(size, token):
    held, (logical, row) = pages(size), divmod(token, size)
    entries, names = held.table(), [(at + 0.5, f"sequence {at}") for at in range(len(LENGTHS))]
    listed = grid(
        "table", use(held, token)[0], axis("the sequence's own page"), axis("sequence", names=names),
        kinds=KINDS, height=150, columnWidth=70, labels=entries.astype(np.int32), labelName="page",
    )  # fmt: skip
    return [
        memory("stretches", LONGEST, token),
        memory("paged", size, token),
        titled("The block table: the number of each page in memory", listed),
        text(
            f"Token {token} of sequence 1 is row {row} of that sequence's page {logical}. "
            "The table says that is page "
            f"{entries[1, logical]} of memory, so its slot is {entries[1, logical]} × {size} + {row} = "
            f"{entries[1, logical] * size + row}."
        ),
        figures(
            ("Slots reserved", f"{held.used_pages * size:,}", f"for {sum(LENGTHS)} tokens"),
            ("Entries in the table", f"{held.used_pages}"),
            (
                "Outputs that paging changed",
                f"{(attend(size) != attend(LONGEST)).sum()}",
                "the C kernel, bit for bit",
            ),
        ),
    ]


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
        claim="Scatter each sequence all over memory, and the wasted space falls from "
        f"{share_text(waste(LONGEST))} to "
        f"{share_text(waste(16))}. The answer does not change by one bit.",
        story=f"""
            A model keeps the key and value of every earlier token, in the KV cache. Each token takes one
            slot. Nobody knows how long a reply will grow, so a simple server reserves one stretch for the
            longest that it allows, here {LONGEST} slots. Our four sequences hold just
            {", ".join(map(str, LENGTHS[:-1]))} and {LENGTHS[-1]} tokens.

            A paged cache cuts memory into small pages. A sequence takes any free page when its last one is
            full. A list for each sequence, the block table, records which pages it got, and the kernel looks
            them up as it goes.
        """,
        prediction=Prediction(
            "Pages hold 16 slots, and sequences are thousands of tokens long. "
            "How many slots does each waste, on average?",
            **nearest(each, {"None": 0, "About 8": 8, "About 16": 16, "Hundreds": 300}),
            test="Look for the hatched slots. Does the longest sequence have more of them?",
            because="Only the last page is partly empty, by half on average: "
            f"{each:.1f} slots over {len(many)} random lengths.",
        ),
        knobs={
            "size": Knob("Slots in a page", sizes[1:], 16),
            "token": Knob("Follow this token of sequence 1", [0, 15, 16, 100, 149], 100),
        },
        picture=picture,
        maths="""
            The table changes where a key is fetched from. It does not change the order in which keys are
            summed, so the bits stay. Smaller pages waste less, but need a longer table, and are loaded in
            shorter pieces.
        """,
        formulas="""
            slot of token t  =  table[t // page_size] · page_size  +  t % page_size
            wasted slots     ≈  page_size / 2   for each sequence, however long
        """,
        quotes=[
            Quote(
                "kv_tiles.h:add_keys",
                "A tile of keys may span several pages. "
                "The second loop cuts it into runs, each within one page; "
                "pages[entry] is the look-up.",
            )
        ],
        exercises=[
            Goal(
                "For these four sequences, leave under 15% of the reserved slots empty, with fewer than 25 "
                "entries in the table.",
                {"size": Knob("Slots in a page", sizes, 64)},
                score_size,
                [f"There are {sum(LENGTHS)} tokens, and each sequence wastes about half a page."],
                {"size": 16},
                f"Pages of 32 waste {share_text(waste(32))}, and pages of 8 need "
                f"{pages(8).used_pages} entries.",
            ),
            Write(
                "find_slots is right only if a sequence's pages lie side by side. "
                "Make it use the whole table.",
                find_slots,
                score_slots,
                [
                    "positions // page_size says which entry of the table to read.",
                    "positions % page_size is the row in that page.",
                ],
                finished_slots,
                "The unfinished version is a real fault, and a test with pages in order never finds it. "
                "It is in the museum.",
            ),
        ],
        experiment=ts.make_experiment(batch=len(LENGTHS), kv_len=LENGTHS, page_size=16),
    )


if __name__ == "__main__":
    app.run()
