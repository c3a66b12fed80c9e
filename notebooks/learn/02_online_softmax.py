import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    from tilescope.app.blocks import axis, grid, table
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import figures, titled
    from tilescope.check import reference
    from tilescope.check.faults.host import Host
    from tilescope.check.faults.trial import by_hand

    KEYS, TILE = 24, 6

    TITLE = "Online softmax"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def softmax_step(m, total, out, scores, values):
    """Takes in one tile's scores [keys] and values [keys]. Returns the new m, L and O."""
    new_m = max(m, scores.max())
    weights = np.exp(scores - new_m)
    return new_m, total + weights.sum(), out + weights @ values


@app.function(hide_code=True)
def data(peak, shift=0):
    rng = np.random.default_rng(3)
    scores, values = rng.integers(0, 4, KEYS).astype(float), rng.integers(1, 5, KEYS).astype(float)
    scores[(peak - 1) * TILE + 2], values[(peak - 1) * TILE + 2] = 6, 9
    return scores + shift, values


@app.function(hide_code=True)
def walked(peak):
    scores, values = data(peak)
    walk = by_hand(Host, values, scores, tile=TILE)
    return list(walk.steps(walk.plan.tasks()[0]))


@app.function(hide_code=True)
def picture(seen, peak):
    (scores, values), steps = data(peak), walked(peak)[:seen]
    top, total, output = steps[-1].maximum[0], steps[-1].total[0], steps[-1].output[0, 0]
    weights = np.where(np.arange(KEYS) < seen * TILE, np.exp(scores - top) / total, 0)
    exact = reference.softmax(scores)[0] @ values

    tiles = axis("keys", names=[(TILE * (at + 0.5), f"tile {at + 1}") for at in range(KEYS // TILE)])
    kinds = {1: ("not loaded yet", "empty"), 2: ("in the core now", "load"), 3: ("gone from the core", "own")}
    age = np.select([np.arange(KEYS) // TILE == seen - 1, weights > 0], [2, 3], 1)
    height = np.arange(70)[::-1, None] < np.ceil(100 * weights)
    history = [
        [
            f"after tile {at + 1}",
            f"{step.maximum[0]:g}",
            f"× {step.old_factor[0]:.3g}" if at else "",
            f"{step.total[0]:.3f}",
            f"{step.output[0, 0]:.3f}",
            f"{step.output[0, 0] / step.total[0]:.4f}",
        ]
        for at, step in enumerate(steps)
    ]
    agreement = "the same" if np.isclose(output / total, exact) else "take more tiles to reach it"
    headings = [
        "",
        "Largest score m",
        "Old sums are shrunk",
        "Sum of weights L",
        "Weighted values O",
        "O / L",
    ]
    return [
        titled(
            "Each key's share of the weight so far (top), and its score (below)",
            grid("weights", height * age, axis(""), axis(""), kinds=kinds, height=150),
            grid("scores", age[None], tiles, axis(""), kinds=kinds, height=66,
                 labels=scores.astype(np.int32), labelName="score"),
        ),
        table("history", headings, history, align="lrrrrr", chosen=seen - 1),
        figures(
            ("Online, so far", f"{output / total:.4f}", f"from {seen} of {KEYS // TILE} tiles"),
            ("Ordinary softmax", f"{exact:.4f}", f"from all {KEYS} scores at once; {agreement}"),
        ),
    ]  # fmt: skip


@app.function(hide_code=True)
def score_order(peak):
    shrunk = sum(step.old_factor[0] < 1 for step in walked(peak)[1:])
    return Score(shrunk == 0, f"Tiles at which the old sums had to be shrunk: {shrunk}.")


@app.function(hide_code=True)
def finished_step(m, total, out, scores, values):
    new_m = max(m, scores.max())
    shrink, weights = np.exp(m - new_m), np.exp(scores - new_m)
    return new_m, shrink * total + weights.sum(), shrink * out + weights @ values


@app.function(hide_code=True)
def score_step(function):
    right = 0
    for peak, shift in ((1, 0), (3, 0), (4, 1000)):
        (scores, values), state = data(peak, shift), (-np.inf, 0.0, 0.0)
        for tile in np.split(np.arange(KEYS), KEYS // TILE):
            state = function(*state, scores[tile], values[tile])
        right += bool(np.isclose(state[2] / state[1], reference.softmax(scores)[0] @ values))
    return Score(
        right == 3, f"{right} of 3 rows are right. Their largest scores come early, late, and near 1,000."
    )


@app.function(hide_code=True)
def lesson():
    before, after = walked(3)[1:3]
    rise, tiles = after.maximum[0] - before.maximum[0], [1, 2, 3, 4]
    factors = {
        "They stay": 1,
        f"× 1/{rise:g}": 1 / rise,
        f"× exp(−{rise:g})": np.exp(-rise),
        "They are dropped": 0,
    }
    return Lesson(
        title=TITLE,
        claim="Softmax divides by a sum over all the keys. "
        "Yet a kernel gets the exact answer while it holds only "
        f"{TILE} of {KEYS} scores, and never looks back.",
        story="""
            In NumPy you compute every score, subtract the largest, exponentiate, and divide by the sum. A
            core has no room for a long row of scores. It sees one tile of keys, and then that tile is gone.

            So it keeps three running results: the largest score so far, m; the sum of the weights exp(score −
            m), L; and the sum of weight × value, O. When a larger score arrives, the old weights turn out to
            be too big. But they are all too big by the same factor, so one multiplication repairs each sum.
            Below is one query, and each value is a single number.
        """,
        prediction=Prediction(
            f"After two tiles the largest score is {before.maximum[0]:g}. The third tile holds a "
            f"{after.maximum[0]:g}. What must happen to the old sums L and O?",
            **nearest(after.old_factor[0], factors),
            test="Go from 2 tiles to 3, and watch the earlier bars.",
            because=f"Each old weight was exp(s − {before.maximum[0]:g}) and should be exp(s − "
            f"{after.maximum[0]:g}), "
            f"which is {after.old_factor[0]:.3f} times as much, whatever s is.",
        ),
        knobs={
            "seen": Knob("Tiles seen so far", tiles, 2),
            "peak": Knob("The largest score is in tile", tiles, 3),
        },
        picture=picture,
        maths="""
            It works because exp(s − m') = exp(s − m) · exp(m − m'). Nothing is approximated. With real
            values, O is a vector, and the rest is the same. This is the step at the heart of FlashAttention.
        """,
        formulas="""
            start:       m = −∞,  L = 0,  O = 0
            each tile:   m' = max(m, largest score of the tile)
                         L  = exp(m − m') · L + Σ exp(s − m')
                         O  = exp(m − m') · O + Σ exp(s − m') · v
            at the end:  result = O / L
        """,
        quotes=[
            Quote(
                "softmax.h:update_softmax",
                "A vf is a short vector of floats, one for each query, and keep is exp(m − m'). "
                "The first loop "
                "finds the new maximum, and the second turns scores into weights.",
            )
        ],
        exercises=[
            Goal(
                "Place the largest score so that the old sums never need to be shrunk.",
                {"peak": Knob("The largest score is in tile", tiles, 4)},
                score_order,
                ["The factor is 1 when a tile does not raise m."],
                {"peak": 1},
                "If the first tile holds the maximum, m never moves. "
                "A kernel cannot count on that, so it always multiplies.",
            ),
            Write(
                "Mend softmax_step, which forgets that the old sums were made with the old maximum.",
                softmax_step,
                score_step,
                ["Both sums need the same factor.", "The factor is np.exp(m - new_m)."],
                finished_step,
                "On the first tile m is −∞, so the factor is 0, and the empty sums stay empty.",
            ),
        ],
    )


if __name__ == "__main__":
    app.run()
