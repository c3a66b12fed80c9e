import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import axis, columns, grid
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, figures, titled
    from tilescope.check import reference

    TOKENS, WIDTH, ODD = 24, 32, 7  # ODD is the outlier column
    FORMATS = {"16-bit float": "f16", "8 bits": "int8", "4 bits": "int4"}
    SHARING = {"each token (row)": "token", "each column": "channel"}

    TITLE = "Quantisation"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def to_codes(row):
    """Returns codes from 0 to 15, the step and the offset."""
    step = (row.max() - row.min()) / 15
    return np.zeros(len(row)), step, row.min()


@app.function(hide_code=True)
def stored(dtype, outlier, per):
    """The keys, what the real cache gives back for them, and the error of attention's weights."""
    rng = np.random.default_rng(0)
    keys, q = rng.normal(size=(TOKENS, 1, WIDTH)), rng.normal(size=(64, 1, WIDTH))
    keys[..., ODD] += outlier
    terms = {}
    if per == "channel" and dtype != "f16":
        steps, first_code = (15, 0) if dtype == "int4" else (255, -128)
        step = np.ptp(keys, axis=0) / steps
        terms = {"k_scale": step, "k_offset": keys.min(axis=0) - first_code * step}
    cache = ts.KVCache(1, TOKENS, 1, WIDTH, dtype, offset=dtype == "int8", **terms)
    cache.write_keys(np.arange(TOKENS), keys)
    back = cache.read(np.arange(TOKENS))[0]
    exact, rounded = (reference.softmax(reference.scores(q, k, causal=False))[0] for k in (keys, back))
    return keys[:, 0], back[:, 0], float(np.abs(exact - rounded).sum(axis=-1).mean() / 2)


@app.function(hide_code=True)
def picture(dtype, outlier, per):
    keys, back, moved = stored(dtype, outlier, per)
    scale = {"ramp": "value", "low": -2.5, "high": 2.5, "label": "value", "blank": ""}
    maps = [
        titled(title, grid(title, values, axis("column"), axis("token"), height=250, scale=scale))
        for title, values in (("The keys", keys), ("What the cache gives back", back))
    ]
    by_format = {label: stored(name, outlier, per)[2] for label, name in FORMATS.items()}
    chosen = next(label for label, name in FORMATS.items() if name == dtype)
    return [
        columns(*maps),
        figures(
            ("Different values left in token 0", f"{len(np.unique(back[0]))}", f"of {WIDTH}"),
            ("Attention that goes to the wrong keys", f"{moved:.1%}", "mean over random queries"),
        ),
        bars(
            "formats",
            "Format",
            {"Attention that goes to the wrong keys": (by_format, "{:.1%}".format, "error")},
            chosen,
        ),
    ]


@app.function(hide_code=True)
def score_cache(dtype, per):
    moved, bits = stored(dtype, 60, per)[2], {"f16": 16, "int8": 8, "int4": 4}[dtype]
    return Score(
        bits == 4 and moved < 0.05, f"{bits} bits a number, and {moved:.1%} of the attention goes astray."
    )


@app.function(hide_code=True)
def finished_codes(row):
    step = max(np.ptp(row) / 15, 1e-10)
    return np.rint((row - row.min()) / step), step, row.min()


@app.function(hide_code=True)
def score_codes(function):
    rows, right = [*np.random.default_rng(0).normal(size=(3, WIDTH)), np.zeros(WIDTH)], 0
    for row in rows:
        with np.errstate(all="ignore"):
            codes, step, offset = function(row)
            close = np.abs(codes * step + offset - row).max() <= np.ptp(row) / 30 + 1e-9
        right += bool(close and np.isin(codes, np.arange(16)).all())
    return Score(
        right == len(rows),
        f"{right} of {len(rows)} rows come back within half a step. The last is all zeros.",
    )


@app.function(hide_code=True)
def lesson():
    plain, spoilt, cured = (
        stored("int4", 0, "token")[2],
        stored("int4", 60, "token")[2],
        stored("int4", 60, "channel")[2],
    )
    return Lesson(
        title=TITLE,
        claim=f"One large column ruins the {WIDTH - 1} others. "
        f"In 4 bits, misplaced attention rises from {plain:.0%} to {spoilt:.0%}, "
        "and the cure takes no more bits.",
        story="""
            Generating a token reads the whole KV cache, so a smaller cache is also a faster one. To quantise
            is to store a small whole number, a code, in place of each float. Four bits give 16 codes: 16
            evenly spaced levels from the smallest number of a group to its largest. Every number moves to the
            nearest level.

            The obvious group is one token's key. But in real models a few columns of the keys are far larger
            than the rest, in every token. Such an outlier stretches the levels apart, and the ordinary
            numbers fall between them.
        """,
        prediction=Prediction(
            "Keep 4 bits and the outlier, but give each column its own 16 levels. "
            "How much attention goes to the wrong keys?",
            **nearest(
                cured,
                {
                    f"As with no outlier, about {plain:.0%}": plain,
                    f"About {spoilt / 2:.0%}": spoilt / 2,
                    f"Still about {spoilt:.0%}": spoilt,
                },
            ),
            test="Switch the levels from each token to each column, and compare the two pictures.",
            because=f"It is {cured:.1%}. "
            "The outlier is large in every token, so within its own column it is nothing special.",
        ),
        knobs={
            "dtype": Knob("Format", FORMATS, "int4"),
            "outlier": Knob(f"Added to column {ODD}", [0, 5, 20, 60], 60),
            "per": Knob("One set of levels for", SHARING),
        },
        picture=picture,
        maths="""
            The error is at most half a step, and the step follows the range of the group. Levels for each
            column have a price: they must be fixed before later tokens arrive, and a number outside them is
            clipped.
        """,
        formulas="""
            step   = (largest − smallest) / (2^bits − 1)
            code   = round((x − smallest) / step)
            stored = code · step + smallest
        """,
        quotes=[
            Quote(
                "cache.c:scale_by_token",
                "This runs as a token is written. Its second half is the formula above; "
                "scale is the step, and "
                "1e-10f keeps it from being 0.",
            )
        ],
        exercises=[
            Goal(
                "With an outlier of 60, use the fewest bits that send under 5% of the attention to "
                "the wrong keys.",
                {"dtype": Knob("Format", FORMATS), "per": Knob("One set of levels for", SHARING)},
                score_cache,
                ["The outlier is a column. Keep it from sharing levels with the others."],
                {"dtype": "int4", "per": "channel"},
                f"Each column then spans only its own range, and {cured:.1%} goes astray.",
            ),
            Write(
                "Finish to_codes, so that codes * step + offset is within half a step of the row. "
                "Mind a row of zeros.",
                to_codes,
                score_codes,
                [
                    "Subtract the smallest value, divide by the step, and use np.rint.",
                    "A row of zeros has a step of 0.",
                ],
                finished_codes,
                "Without the floor on the step, a row of zeros is 0 / 0. That fault is in the museum.",
            ),
        ],
    )


if __name__ == "__main__":
    app.run()
