import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, figures, simulated, task_timeline, titled
    from tilescope.app.wording import time_text
    from tilescope.check import reference
    from tilescope.check.walk import Walk

    KEYS = 8192
    SHAPE = {"kv_len": KEYS, "heads": 8, "kv_heads": 1, "head_dim": 128, "machine": "ascend910b"}
    TILES = {"tile_q": 16, "tile_kv": 128}
    SPLITS = {"no split": 0, "4,096": 4096, "1,024": 1024, "512": 512, "128": 128}

    TITLE = "Split KV, waves and batch size"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def merge(out_a, lse_a, out_b, lse_b):
    """Attention over all the keys, from the output [width] and the LSE of each of two parts."""
    return (out_a + out_b) / 2


@app.function(hide_code=True)
def run(batch, split):
    return simulated(**SHAPE, **TILES, batch=batch, split_kv=split)


@app.function(hide_code=True)
def batches():
    cores = run(1, 0).machine.cores
    return [1, cores // 2, cores, cores + 1, 2 * cores, 2 * cores + 1]


@app.function(hide_code=True)
def picture(batch, split):
    now = run(batch, split)
    times = {size: run(size, split).predicted_us for size in batches()}
    return [
        figures(
            ("Time", time_text(now.predicted_us), "simulated on an Ascend 910B"),
            ("Tasks", f"{now.breakdown.tasks:,}", f"for {now.breakdown.slots} cores"),
            ("Waves", f"{np.ceil(now.breakdown.waves):.0f}", "rounds of one task on each core"),
        ),
        titled(
            "What each core does, over time. Blank is idle",
            task_timeline("cores", now, run(batch, 0).timeline.end_us),
        ),
        bars(
            "batches", "Sequences", {"Simulated time with this split": (times, time_text, "simulated")}, batch
        ),
    ]


@app.function(hide_code=True)
def score_split(split):
    now, limit = run(2, split), run(2, 0).predicted_us / 3
    longest = max(length for length in SPLITS.values() if run(2, length).predicted_us < limit)
    words = (
        f"{now.breakdown.tasks} tasks take {time_text(now.predicted_us)}, simulated. "
        f"The goal is {time_text(limit)}."
    )
    return Score(split == longest, words + " Fewer tasks will do." * (0 < split < longest))


@app.function(hide_code=True)
def finished_merge(out_a, lse_a, out_b, lse_b):
    lse = np.logaddexp(lse_a, lse_b)
    return np.exp(lse_a - lse) * out_a + np.exp(lse_b - lse) * out_b


@app.function(hide_code=True)
def score_merge(function):
    rng, right = np.random.default_rng(0), 0
    for border, shift in ((10, 0), (3, 0), (17, 1000)):
        scores, values = rng.normal(shift, 2, 20), rng.normal(size=(20, 4))
        (first, lse_a), (second, lse_b) = (reference.softmax(part) for part in np.split(scores, [border]))
        with np.errstate(all="ignore"):
            merged = function(first @ values[:border], lse_a, second @ values[border:], lse_b)
        right += np.allclose(merged, reference.softmax(scores)[0] @ values)
    return Score(
        right == 3, f"{right} of 3 merges equal attention over all the keys. The last has scores near 1,000."
    )


@app.function(hide_code=True)
def lesson():
    cores = batches()[2]
    alone, full, over = (run(batch, 0).predicted_us for batch in (1, cores, cores + 1))
    cut = run(cores + 1, 512).predicted_us
    best = next(length for length in SPLITS.values() if score_split(length).passed)
    return Lesson(
        title=TITLE,
        claim=f"Going from 1 sequence to {cores} takes {full / alone - 1:.0%} more time. "
        f"Adding just one more takes another {over / full - 1:.0%}.",
        story=f"""
            When a model generates text, each sequence has one new query, which reads all its keys: here
            {KEYS:,}. That is one task, and a task runs on one core. This chip has {cores} cores. With fewer
            sequences, most cores are idle. With one too many, a second round, or wave, must run for that one
            task alone.

            The cure is to split each sequence's keys into several shorter tasks, which any core can take, and
            to merge their results afterwards. All times here are simulated.
        """,
        prediction=Prediction(
            f"{cores} sequences take {time_text(full)}, and {cores + 1} take {time_text(over)}. "
            f"Cut each of the {cores + 1} into tasks of 512 keys. How long do they take then?",
            **nearest(
                cut,
                {
                    f"About {time_text(full / 2)}": full / 2,
                    f"A little over {time_text(full)}": full,
                    f"Still about {time_text(over)}": over,
                },
            ),
            test="Change the keys in a task to 512, and watch the blank part of the picture.",
            because=f"They take {time_text(cut)}. "
            "The work is the same, but the last wave is now short, so few cores wait.",
        ),
        knobs={
            "batch": Knob("Sequences in the batch", batches(), cores + 1),
            "split": Knob("Keys in a task", SPLITS),
        },
        picture=picture,
        maths="""
            Time rises in steps, and shorter tasks make the steps smaller. Each task returns its own softmax
            result and its LSE, the log of its sum of exponentials. That says how much weight its keys hold,
            so the merge is exact. Splitting is not free: every task must be started, and its result written
            out and merged.
        """,
        formulas="""
            time ≈ ceil(tasks / cores) · the time of one task

            lse = log(exp(lse_a) + exp(lse_b))
            out = exp(lse_a − lse) · out_a + exp(lse_b − lse) · out_b
        """,
        quotes=[
            Quote(
                Walk.merge,
                "The merge is online softmax again. "
                "Each split is like one key, whose score is its LSE and whose value is its output.",
            )
        ],
        exercises=[
            Goal(
                "Only 2 sequences are running. Cut the time to a third, with as few tasks as you can.",
                {"split": Knob("Keys in a task", SPLITS)},
                score_split,
                [
                    f"Two tasks leave {cores - 2} cores idle. "
                    "Once every core has a task, more tasks gain little."
                ],
                {"split": best},
                f"That makes {run(2, best).breakdown.tasks} tasks. "
                "They fit in one wave, and each is a fraction as long.",
            ),
            Write(
                "merge takes the plain mean, which is right only if both halves hold equal weight. Mend it.",
                merge,
                score_merge,
                ["np.logaddexp(lse_a, lse_b) is the LSE of all the keys, and it cannot overflow."],
                finished_merge,
                "exp(lse_a − lse) is the first half's share of the weight.",
            ),
        ],
        experiment=ts.make_experiment(**SHAPE, **TILES, batch=cores + 1, split_kv=0),
    )


if __name__ == "__main__":
    app.run()
