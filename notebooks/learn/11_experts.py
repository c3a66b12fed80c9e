import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, simulated, titled
    from tilescope.app.views.experts import load_figures, load_picture
    from tilescope.app.wording import time_text
    from tilescope.kernels.routing import expert_lists, route_by
    from tilescope.plan.expert_load import expert_load

    EXPERTS, PER_TOKEN = 64, 4
    SHAPE = {"op": "experts", "experts": EXPERTS, "per_token": PER_TOKEN, "hidden": 2048, "inner": 1024}
    TOKENS = [1, 16, 128, 1024]
    TILES = [16, 64, 128]

    TITLE = "Experts: a matmul cut by routing"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def row_tiles(rows, tile):
    """The row tiles that a grouped matmul needs. `rows` is an array: the tokens of each expert."""
    return np.ceil(rows.sum() / tile)


@app.function(hide_code=True)
def run(tokens, skew=0, tile=16):
    return simulated(**SHAPE, tokens=tokens, skew=skew, tile_m=tile, tile_n=128, machine="a100")


@app.function(hide_code=True)
def load(tokens, skew=0, tile=16):
    return expert_load(run(tokens, skew, tile).steps["gate_up"].problem, tile)


@app.function(hide_code=True)
def picture(tokens, skew, tile):
    # Larger batches would give the prediction away.
    times = {size: run(size, skew, tile).predicted_us for size in TOKENS if size <= tokens}
    return [
        load_figures(load(tokens, skew, tile)),
        titled("Each expert's tokens. Lines mark the row tiles", load_picture(load(tokens, skew, tile), 200)),
        bars(
            "batches", "Tokens", {"The layer, simulated on an A100": (times, time_text, "simulated")}, tokens
        ),
    ]


@app.function(hide_code=True)
def score_tile(tile):
    times = {size: run(TOKENS[-1], 0, size).predicted_us for size in TILES}
    now = load(TOKENS[-1], 0, tile)
    words = (
        f"{now.padding:.0%} padding and {now.tiles.sum()} row tiles take {time_text(times[tile])}, "
        f"simulated. The best takes {time_text(min(times.values()))}."
    )
    return Score(times[tile] == min(times.values()), words)


@app.function(hide_code=True)
def finished_row_tiles(rows, tile):
    return np.ceil(rows / tile).sum()


@app.function(hide_code=True)
def score_row_tiles(function):
    loads = [load(1), load(128, 1), load(1024, 1, 64)]
    right = sum(np.array_equal(function(each.rows.copy(), each.tile_m), each.tiles.sum()) for each in loads)
    return Score(right == len(loads), f"{right} of {len(loads)} counts equal those of the real plan.")


@app.function(hide_code=True)
def lesson():
    one, few, many = (run(tokens).predicted_us for tokens in TOKENS[:3])
    best = next(tile for tile in TILES if score_tile(tile).passed)
    return Lesson(
        title=TITLE,
        claim=f"Each token uses {PER_TOKEN} of {EXPERTS} experts, yet a batch of only {TOKENS[1]} tokens "
        f"loads the weights of {load(TOKENS[1]).busy} of them.",
        story=f"""
            A mixture of experts replaces one large feed-forward layer with many small ones. A router scores
            them for each token, and sends the token to the best {PER_TOKEN}. The tokens are then sorted by
            expert, and one grouped matmul multiplies each expert's rows by that expert's weights.

            So the data decides how this matmul is cut. A row tile cannot hold rows of two experts, because
            they need different weights. An expert with one token still takes a whole tile, and the rest of it
            is padding. Skew makes some experts more popular than others. All times here are simulated.
        """,
        prediction=Prediction(
            f"One token takes {time_text(one)}, and {TOKENS[1]} take {time_text(few)}. "
            f"How long do {TOKENS[2]} take, which is {TOKENS[2] // TOKENS[1]} times as many?",
            **nearest(
                many,
                {
                    "Under twice as long": 1.5 * few,
                    "Four times as long": 4 * few,
                    "Eight times as long": 8 * few,
                },
            ),
            test=f"Set the tokens to {TOKENS[2]}, and watch the experts in use.",
            because=f"They take {time_text(many)}. The time goes into loading weights, and most were being "
            "loaded already. The new tokens fill rows that were padding.",
        ),
        knobs={
            "tokens": Knob("Tokens in the batch", TOKENS, TOKENS[1]),
            "skew": Knob("Skew", {"none": 0, "some": 0.5, "strong": 1.5}),
            "tile": Knob("Rows in a tile", TILES),
        },
        picture=picture,
        maths="""
            With no skew, a token passes over a given expert with chance 1 − k / E, and a batch does so only
            if all its tokens do. Each row tile loads all of its expert's weights. Small tiles therefore load
            them more often, and large ones multiply more padding.
        """,
        formulas="""
            experts in use ≈ E · (1 − (1 − k / E) ^ tokens)

            row tiles = Σ ceil(rows of the expert / tile)
            padding = 1 − tokens · k / (row tiles · tile)
        """,
        quotes=[
            Quote(route_by, "The router. A bias may steer the choice, but it never enters the gates."),
            Quote(expert_lists, "One stable sort turns each token's experts into each expert's tokens."),
        ],
        exercises=[
            Goal(
                f"A prompt brings {TOKENS[-1]:,} tokens at once. Find the fastest row tile.",
                {"tile": Knob("Rows in a tile", TILES)},
                score_tile,
                ["The least padding is not the goal. Each further tile loads its expert's weights again."],
                {"tile": best},
                f"An expert has about {TOKENS[-1] * PER_TOKEN // EXPERTS} rows, so tiles of {best} load its "
                "weights only once or twice.",
            ),
            Write(
                "row_tiles counts as if the experts could share tiles. Mend it.",
                row_tiles,
                score_row_tiles,
                ["Round up for each expert first, and only then add."],
                finished_row_tiles,
                "An expert with no tokens needs no tile, and one with a single token needs a whole one.",
            ),
        ],
        experiment=ts.make_experiment(**SHAPE, tokens=TOKENS[1], tile_m=16, tile_n=128, machine="a100"),
    )


if __name__ == "__main__":
    app.run()
