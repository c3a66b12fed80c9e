import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import tilescope as ts
    from tilescope.app.blocks import text
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import core_timeline, figures, simulated, titled
    from tilescope.app.wording import bytes_text, counted, time_text
    from tilescope.sim.pipeline import Pace

    PIPES = {"MTE2": "loader", "MTE1": "feeder", "cube": "matrix unit"}
    SHAPE = {"op": "matmul", "m": 384, "n": 1024, "k": 2048, "dtype": "f16", "machine": "ascend910b"}

    TITLE = "Pipelines and double buffering"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def finish_time(steps, load, compute, buffers):
    """When the last step is done, if each takes `load` to load and then `compute` to multiply."""
    loaded, done = 0, []
    for _ in range(steps):
        loaded = loaded + load
        done.append(max(loaded, done[-1] if done else 0) + compute)
    return done[-1]


@app.function(hide_code=True)
def run(buffers, depth):
    return simulated(**SHAPE, tile_m=128, tile_n=128, tile_k=depth, split_k=0, stages=buffers)


@app.function(hide_code=True)
def picture(buffers, depth):
    now, single = run(buffers, depth), run(1, depth)
    span = single.timeline.end_us
    return [
        titled(
            f"One core with a single buffer: {time_text(single.predicted_us)}",
            core_timeline("single", single, span, PIPES),
        ),
        titled(
            f"With {counted(buffers, 'buffer')}: {time_text(now.predicted_us)}",
            core_timeline("yours", now, span, PIPES),
        ),
        text("The blank at the left is the time that it takes to launch a kernel.", "muted"),
        figures(
            ("Time", time_text(now.predicted_us), "simulated on an Ascend 910B"),
            (
                "Loaded by all cores",
                bytes_text(now.loaded_bytes),
                "the same with any number of buffers",
            ),
            ("Fast memory used", bytes_text(held(now)), "by the buffers"),
        ),
    ]


@app.function(hide_code=True)
def held(simulation):
    return next(fill.used for fill in simulation.buffers.fills if fill.buffer == "L1")


@app.function(hide_code=True)
def score_buffers(buffers, depth):
    now, best = run(buffers, depth), run(2, 128)
    passed = now.predicted_us <= 1.03 * best.predicted_us and held(now) <= held(best)
    return Score(passed, f"{time_text(now.predicted_us)}, simulated, with {bytes_text(held(now))}.")


@app.function(hide_code=True)
def finished_clock(steps, load, compute, buffers):
    loaded, done = 0, []
    for step in range(steps):
        free = done[step - buffers] if step >= buffers else 0
        loaded = max(loaded, free) + load
        done.append(max(loaded, done[-1] if done else 0) + compute)
    return done[-1]


@app.function(hide_code=True)
def score_clock(function):
    cases = [(8, load, compute, buffers) for load, compute in ((3, 2), (2, 5)) for buffers in (1, 2, 3)]
    right = sum(
        function(steps, load, compute, buffers)
        == load + compute + (steps - 1) * (load + compute if buffers == 1 else max(load, compute))
        for steps, load, compute, buffers in cases
    )
    return Score(right == len(cases), f"{right} of {len(cases)} pipelines end at the right time.")


@app.function(hide_code=True)
def lesson():
    one, two, three = (run(buffers, 128) for buffers in (1, 2, 3))
    saved, further = one.predicted_us - two.predicted_us, two.predicted_us - three.predicted_us
    knobs = {
        "buffers": Knob("Buffers", [1, 2, 3, 4], 2),
        "depth": Knob("Columns loaded in a step", [64, 128, 256], 128),
    }
    return Lesson(
        title=TITLE,
        claim="Load the same bytes and do the same arithmetic, but keep a second buffer, and "
        "the kernel takes "
        f"{saved / one.predicted_us:.0%} less time.",
        story="""
            A core is several machines that can work at once. One loads data from main memory into a buffer, a
            patch of the core's fast memory. Others feed that data to the matrix unit, and multiply it. A tile
            of a matmul goes through them in many steps: load a piece, multiply it, load the next.

            With one buffer they take turns, since the next load would overwrite what is still in use. With
            two, the loader fills one while the other is being multiplied. That is double buffering.
        """,
        prediction=Prediction(
            f"The second buffer saves {time_text(saved)} of simulated time. How much more does a third save?",
            **nearest(further / saved, {"As much again": 1, "About half as much": 0.5, "Next to nothing": 0}),
            test="Go from 2 buffers to 3, and look for gaps in the loader's lane.",
            because=f"It saves {time_text(further)}. "
            "With two, the loader already never rests, and it is the slowest part.",
        ),
        knobs=knobs,
        picture=picture,
        maths="""
            Take n steps that each load for a time L and compute for a time C. Overlap hides the shorter of
            the two, so it can at best halve the time. Past that, only speeding up the slower one helps. More
            buffers pay when a load takes long to arrive after it is asked for, as on a GPU.
        """,
        formulas="""
            one buffer:    n · (L + C)
            two or more:   L + C + (n − 1) · max(L, C)
        """,
        quotes=[
            Quote(
                Pace.span,
                "The simulator uses the same sum: "
                "the first step in full, then each further one at the pace of the "
                "slowest part, which is called period.",
            )
        ],
        exercises=[
            Goal(
                f"Finish within {time_text(1.03 * two.predicted_us)} of simulated time, with at most "
                f"{bytes_text(held(two))} of buffers.",
                knobs
                | {
                    "buffers": Knob("Buffers", [1, 2, 3, 4]),
                    "depth": Knob("Columns loaded in a step", [64, 128, 256], 256),
                },
                score_buffers,
                ["Memory is buffers × columns. One large buffer takes as much as two of half the size."],
                {"buffers": 2, "depth": 128},
                "The same memory, cut in two, lets loading and multiplying overlap.",
            ),
            Write(
                "finish_time lets the loader run ahead for ever. "
                "Make each load wait until its buffer is free.",
                finish_time,
                score_clock,
                [
                    "Step i uses the buffer that step i − buffers used.",
                    "That buffer is free at done[step - buffers].",
                ],
                finished_clock,
                "A load starts when both the loader and a buffer are free. "
                "With one buffer, that is when the last step is done.",
            ),
        ],
        experiment=ts.make_experiment(**SHAPE, tile_m=128, tile_n=128, tile_k=128, split_k=0, stages=2),
    )


if __name__ == "__main__":
    app.run()
