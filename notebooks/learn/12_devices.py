import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, simulated, titled
    from tilescope.app.views.devices import link_figures, overlap_picture
    from tilescope.app.wording import time_text
    from tilescope.kernels.collectives import Links
    from tilescope.sim.links import step_spans

    CHUNKS = [1, 2, 4, 8, 32]
    SHAPE = {"tokens": 8192, "hidden": 16384, "inner": 8192}
    SHARING = {"op": "devices", "scheme": "matmul_all_reduce", "machine": "h100"}

    TITLE = "Devices: hiding the links"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def bytes_sent(size, devices):
    """What one device sends in a ring all-reduce of a tensor of `size` bytes."""
    return size * (devices - 1)


@app.function(hide_code=True)
def run(chunks, devices=4, link="bf16"):
    return simulated(**SHAPE, **SHARING, devices=devices, chunks=chunks, link_dtype=link)


@app.function(hide_code=True)
def picture(chunks, devices, link):
    now = run(chunks, devices, link)
    # More chunks would give the prediction away.
    times = {count: run(count, devices, link).predicted_us for count in CHUNKS if count <= max(chunks, 4)}
    return [
        link_figures(now),
        titled(
            "One device over time. Grey is waiting for a launch or a message",
            overlap_picture(now, max(times.values())),
        ),
        bars("chunks", "Chunks", {"Simulated on H100s": (times, time_text, "simulated")}, chunks),
    ]


@app.function(hide_code=True)
def score_chunks(chunks):
    times = {count: run(count, 2).predicted_us for count in CHUNKS}
    words = (
        f"That takes {time_text(times[chunks])}, simulated. The best takes {time_text(min(times.values()))}."
    )
    return Score(times[chunks] == min(times.values()), words)


@app.function(hide_code=True)
def finished_bytes_sent(size, devices):
    return 2 * (devices - 1) * size / devices


@app.function(hide_code=True)
def score_bytes(function):
    right, shard = 0, np.ones((48, 16), np.float32)
    for devices in (3, 4, 16):
        links = Links(devices)
        links.all_reduce([shard] * devices)
        right += np.allclose(function(shard.nbytes, devices), links.sent[0].sum())
    return Score(right == 3, f"{right} of 3 counts equal the bytes that a real ring sent.")


@app.function(hide_code=True)
def lesson():
    whole, some, many = (run(chunks).predicted_us for chunks in (1, 4, CHUNKS[-1]))
    best = next(chunks for chunks in CHUNKS if score_chunks(chunks).passed)
    return Lesson(
        title=TITLE,
        claim=f"Cutting a matmul into 4 chunks saves {1 - some / whole:.0%} of the time, "
        "though the same bytes are sent and the same products are computed.",
        story=f"""
            A large matmul can be shared among devices by giving each a slice of the inputs that are summed
            over. Each then holds a partial result, and an all-reduce adds these up over the links. While it
            does, the cores have nothing to do; and while the cores multiply, the links have nothing to send.

            The cure is the one that keeps a core's pipes busy. Cut the {SHAPE["tokens"]:,} tokens into
            chunks, and send one while the next is multiplied. Sending int8 halves the bytes, but rounds the
            running sum at every hop. All times here are simulated.
        """,
        prediction=Prediction(
            f"In one piece it takes {time_text(whole)}, and in 4 chunks {time_text(some)}. "
            f"How long does it take in {CHUNKS[-1]}?",
            **nearest(
                many,
                {
                    "Shorter still": 0.85 * some,
                    "The same as in 4": some,
                    "Longer than in one piece": 1.1 * whole,
                },
            ),
            test=f"Set the chunks to {CHUNKS[-1]}, and watch the grey on the link.",
            because=f"It takes {time_text(many)}. Each chunk goes round the ring by itself, and each hop "
            f"waits {time_text(run(1).machine.link_latency_us)} however little it carries.",
        ),
        knobs={
            "chunks": Knob("Chunks", CHUNKS),
            "devices": Knob("Devices", [2, 4, 8], 4),
            "link": Knob("Format on the links", ["bf16", "int8"]),
        },
        picture=picture,
        maths="""
            A ring cuts the tensor into one piece for each of P devices. Each piece makes P − 1 hops to be
            summed, and P − 1 more to be handed round. With c chunks, all but one chunk of the shorter job
            hides behind the longer, but the latency is paid c times.
        """,
        formulas="""
            links = c · 2 (P − 1) · latency + 2 (P − 1) / P · bytes / bandwidth

            time ≈ max(cores, links) + min(cores, links) / c
        """,
        quotes=[
            Quote(
                Links.reduce_scatter,
                "The first half of an all-reduce: each device ends with one summed piece.",
            ),
            Quote(step_spans, "Overlap is only this: the cores and the links each keep their own clock."),
        ],
        exercises=[
            Goal(
                "On 2 devices the ring is short, and each has more to multiply. Find the best count.",
                {"chunks": Knob("Chunks", CHUNKS)},
                score_chunks,
                ["With fewer hops, a chunk costs less latency. But a small matmul is less efficient."],
                {"chunks": best},
                f"Then {run(best, 2).hidden_us / run(best, 2).link_us:.0%} of the links' time is hidden.",
            ),
            Write(
                "bytes_sent counts as if each device sent its whole tensor to every other. Mend it.",
                bytes_sent,
                score_bytes,
                ["Each message is one piece, of size / devices. How many hops are there?"],
                finished_bytes_sent,
                "However many devices there are, each sends less than twice the tensor.",
            ),
        ],
        experiment=ts.make_experiment(**SHAPE, **SHARING, devices=4, chunks=4, link_dtype="bf16"),
    )


if __name__ == "__main__":
    app.run()
