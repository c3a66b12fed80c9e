import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    from tilescope.app.blocks import columns
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, figures, scene, tile_picture, titled
    from tilescope.app.wording import share_text
    from tilescope.plan.query_tiles import visible_range
    from tilescope.plan.tile_map import unmasked_total, visited_totals

    WINDOW = 128
    MASKS = {"none": {"causal": False}, "causal": {}, f"causal, window of {WINDOW}": {"window": WINDOW}}

    TITLE = "Tiled attention and masks"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def key_tiles(first, last, window, tile):
    """The numbers of the key tiles that queries `first` to `last`, both included, need."""
    return range(0, last // tile + 1)


@app.function(hide_code=True)
def part(mask, tokens, tile):
    shape = {"heads": 1, "kv_heads": 1, "kv_len": tokens, "q_len": tokens}
    return scene(**shape, **MASKS[mask], tile_q=tile, tile_kv=tile, split_kv=0, machine="a100").part


@app.function(hide_code=True)
def counts(mask, tokens, tile):
    """Tiles that are computed, and the share of their scores that the mask then discards."""
    plan = part(mask, tokens, tile).plan
    computed, wanted = visited_totals(plan)[0], (plan.tokens["key_end"] - plan.tokens["key_begin"]).sum()
    return computed, 1 - wanted / (computed * tile**2)


@app.function(hide_code=True)
def picture(mask, tokens, tile):
    (computed, wasted), shown = counts(mask, tokens, tile), part(mask, tokens, tile)
    by_mask = {name: counts(name, tokens, tile)[0] for name in MASKS}
    return [
        figures(
            ("Tiles computed", f"{computed:,}", f"of {unmasked_total(shown.plan):,}"),
            (
                "Scores computed, then masked",
                share_text(wasted),
                "in the pale tiles, which the mask cuts through",
            ),
        ),
        columns(
            titled("The score matrix, in tiles: queries run down, and keys across", tile_picture(shown, 380)),
            bars("masks", "Mask", {"Tiles computed": (by_mask, "{:,}".format, "task")}, mask),
        ),
    ]


@app.function(hide_code=True)
def score_tile(tile):
    computed, wasted = counts(list(MASKS)[2], 2048, tile)
    return Score(
        wasted < 0.25 and computed < 400,
        f"{computed:,} tiles, and {share_text(wasted)} of their scores are masked.",
    )


@app.function(hide_code=True)
def finished_range(first, last, window, tile):
    return range(max(0, first - window + 1) // tile, last // tile + 1)


@app.function(hide_code=True)
def score_range(function):
    cases = [
        (first, first + 15, window, tile)
        for first in (0, 48, 64)
        for window in (1, 17, 18, 100)
        for tile in (8, 16)
    ]
    right = 0
    for first, last, window, tile in cases:
        seen = {
            key // tile
            for query in range(first, last + 1)
            for key in range(query + 1)
            if query - key < window
        }
        right += list(function(first, last, window, tile)) == sorted(seen)
    return Score(right == len(cases), f"It visits exactly the needed tiles in {right} of {len(cases)} cases.")


@app.function(hide_code=True)
def lesson():
    windowed, tiles = list(MASKS)[2], [16, 32, 64, 128, 256]
    growth = counts(windowed, 2048, 64)[0] / counts(windowed, 1024, 64)[0]
    saving = counts("none", 2048, 64)[0] / counts(windowed, 2048, 64)[0]
    return Lesson(
        title=TITLE,
        claim="In NumPy a mask is extra work. "
        f"In a kernel, a mask can make the work {saving:.0f} times smaller.",
        story=f"""
            Put the last two lessons together. The score matrix has a row for each query and a column for each
            key. A core takes a tile of queries, and walks along the keys a tile at a time, with online
            softmax. The whole matrix never exists.

            A causal mask hides later keys. A sliding window also hides all but the latest few, here {WINDOW}.
            NumPy computes every score and then overwrites the hidden ones with −∞. A kernel can tell from a
            tile's corners that all of it is hidden, and skip it. Only tiles on the mask's edge need masking.
        """,
        prediction=Prediction(
            f"With a window of {WINDOW}, you go from 1,024 tokens to 2,048. The number of tiles computed…",
            **nearest(growth, {"stays": 1, "about doubles": 2, "about triples": 3, "about quadruples": 4}),
            test="Change the tokens. Then do the same with the plain causal mask.",
            because=f"It grows {growth:.2f} times. "
            "Each row of tiles needs the same few, so only the number of rows grows.",
        ),
        knobs={
            "mask": Knob("Mask", list(MASKS), windowed),
            "tokens": Knob("Tokens", [512, 1024, 2048], 2048),
            "tile": Knob("Side of a tile", tiles[1:], 64),
        },
        picture=picture,
        maths="""
            Take n tokens, tiles of side t, and a window w that is a multiple of t. Small tiles follow the
            mask's edge closely, but as the first lesson showed, they load more for each score.
        """,
        formulas="""
            query i sees key j   when  j ≤ i  and  i − j < w

            no mask   (n/t)²             tiles
            causal    (n/t)(n/t + 1)/2   about half
            window    (n/t)(w/t + 1)     at most: it grows with n, not n²
        """,
        quotes=[
            Quote(
                visible_range,
                "The plan works out which keys each query sees. Tiles outside that range are never visited.",
            ),
            Quote("softmax.h:mask_scores", "In a tile on the edge, C sets the hidden scores to −∞."),
        ],
        exercises=[
            Goal(
                f"With 2,048 tokens and a window of {WINDOW}, compute fewer than 400 tiles, and mask under "
                "a quarter of their scores.",
                {"tile": Knob("Side of a tile", tiles, 256)},
                score_tile,
                ["Each row of tiles covers w + t keys, of which a query wants w."],
                {"tile": 32},
                "The masked share is about t / (w + t), so t must be under w / 3. "
                f"A side of 16 needs {counts(windowed, 2048, 16)[0]:,} tiles.",
            ),
            Write(
                "key_tiles visits every tile up to the diagonal. "
                "Make it skip those that lie before the window.",
                key_tiles,
                score_range,
                [
                    "The earliest key that is needed belongs to the first query.",
                    "The window counts the query's own token.",
                ],
                finished_range,
                "The first query sees back to first − window + 1, but never before key 0.",
            ),
        ],
        experiment=part(windowed, 2048, 64).experiment,
    )


if __name__ == "__main__":
    app.run()
