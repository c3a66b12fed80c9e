import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    import numpy as np

    import tilescope as ts
    from tilescope.app.blocks import columns
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import bars, figures, simulated, titled
    from tilescope.app.wording import bytes_text, share_text, time_text

    MODEL = {"model": "deepseek-v3", "layer": "mla", "machine": "h100"}
    STAGES = {
        "1. Make the query": ("q_down", "q_norm", "q_up", "q_rope"),
        "2. Carry it into the latent": ("absorb_in", "absorb", "absorb_out", "q_join"),
        "3. Cache the new latent": ("kv_down", "kv_norm", "k_rope", "scatter"),
        "4. Attend over the cache": ("attention",),
        "5. Unpack the result": ("v_in", "v_up", "v_out"),
        "6. Project the output": ("o",),
    }

    TITLE = "MLA from end to end"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def latent_query(q, w_up):
    """From q [head width] and w_up [head width, latent width], a query [latent width]."""
    return np.zeros(w_up.shape[1])


@app.function(hide_code=True)
def run(batch, keys):
    return simulated(**MODEL, batch=batch, kv_len=keys)


@app.function(hide_code=True)
def attention_share(batch, keys):
    return run(batch, keys).steps["attention"].predicted_us / run(batch, keys).predicted_us


@app.function(hide_code=True)
def widths():
    """Numbers that are cached for a token: with a key and a value for every head, and with MLA."""
    layer = ts.make_experiment(**MODEL).problem
    unpacked = layer.heads * (layer.nope_dim + layer.rope_dim + layer.v_head_dim)
    return layer, unpacked, layer.kv_lora_rank + layer.rope_dim


@app.function(hide_code=True)
def billions(count):
    return f"{count / 1e9:,.{2 if count < 1e10 else 0}f} billion"


@app.function(hide_code=True)
def picture(batch, keys):
    now, (layer, unpacked, latent) = run(batch, keys), widths()
    caches = {
        "A key and a value for each head": 2 * unpacked * batch * keys,
        "MLA's latent": 2 * latent * batch * keys,
    }
    matrices = layer.heads * layer.kv_lora_rank * (layer.nope_dim + layer.v_head_dim)
    work = {
        "Unpack every cached latent": batch * keys * matrices,
        "Convert only the query and the result": batch * matrices,
    }
    times = {stage: sum(now.steps[name].predicted_us for name in names) for stage, names in STAGES.items()}
    read = {stage: sum(now.steps[name].roofline.bytes for name in names) for stage, names in STAGES.items()}
    return [
        columns(
            bars("caches", "What is cached", {"Size, in one layer": (caches, bytes_text, "load")}),
            bars(
                "work",
                "How it is used",
                {
                    "Multiply-adds to convert": (
                        work,
                        billions,
                        "matrix",
                    )
                },
            ),
        ),
        titled(
            "One new token for each sequence, through the layer",
            bars(
                "stages",
                "",
                {
                    "Bytes moved": (read, bytes_text, "load"),
                    "Simulated time": (times, time_text, "simulated"),
                },
                list(STAGES)[3],
            ),
        ),
        figures(
            ("The whole layer", time_text(now.predicted_us), "simulated on an H100"),
            ("Attention's share", share_text(attention_share(batch, keys))),
            ("For each sequence", time_text(now.predicted_us / batch), "simulated"),
        ),
    ]


@app.function(hide_code=True)
def score_batch(batch):
    time, limit = run(batch, 8192).predicted_us, 2 * run(1, 8192).predicted_us
    largest = max(size for size in (1, 8, 32, 128) if run(size, 8192).predicted_us <= limit)
    return Score(
        batch == largest,
        f"A batch of {batch} takes {time_text(time)}, simulated. The limit is {time_text(limit)}.",
    )


@app.function(hide_code=True)
def finished_query(q, w_up):
    return q @ w_up


@app.function(hide_code=True)
def score_query(function):
    rng = np.random.default_rng(0)
    q, w_up, latents = rng.normal(size=8), rng.normal(size=(8, 20)), rng.normal(size=(50, 20))
    right = int(np.isclose(latents @ function(q, w_up), (latents @ w_up.T) @ q).sum())
    return Score(right == len(latents), f"{right} of {len(latents)} scores equal those of the unpacked keys.")


@app.function(hide_code=True)
def lesson():
    layer, unpacked, latent = widths()
    share, sizes = attention_share(1, 8192), [1, 8, 32, 128]
    best = next(size for size in sizes if score_batch(size).passed)
    return Lesson(
        title=TITLE,
        claim=f"DeepSeek-V3 has {layer.heads} heads, each with its own keys and values, yet it generates "
        "text without ever computing them. "
        f"Its cache is {unpacked / latent:.0f} times smaller for it.",
        story=f"""
            Keys and values for every head would be {unpacked:,} numbers a token. Multi-head latent attention
            (MLA) caches one short vector, the latent, of {layer.kv_lora_rank} numbers, and {layer.rope_dim}
            more that carry the token's position. Each head's key and value are that latent times a learned
            matrix.

            Unpacking the whole cache for each new token would undo the gain. So the kernel moves the matrix
            to the other side of the dot product: it multiplies the one query, not the thousands of keys. All
            heads then attend over the same latents, with the tiles, pages and splits of the earlier lessons,
            and only the result is unpacked.
        """,
        prediction=Prediction(
            "One sequence with 8,192 cached tokens generates its next one. "
            "What share of the layer's time is attention itself?",
            **nearest(share, {"About a tenth": 0.1, "About half": 0.5, "Nearly all": 0.9}),
            test="Choose 1 sequence and 8,192 tokens. Then raise both, and watch which bar grows.",
            because=f"It is {share:.0%}, simulated. "
            "The cache is now so small that reading the layer's weights takes longer. "
            "A batch shares the weights but not its caches: "
            f"with 128 sequences, attention takes {attention_share(128, 8192):.0%}.",
        ),
        knobs={
            "batch": Knob("Sequences", sizes, 32),
            "keys": Knob("Cached tokens in each", [1024, 8192, 32768], 8192),
        },
        picture=picture,
        maths="""
            Let c be a token's latent, and W_k and W_v one head's matrices. Both lines only move brackets.
            Position cannot be moved in this way, since its rotation differs for each key, so it has those few
            columns of its own.
        """,
        formulas="""
            score   q · (W_k c)     =  (W_kᵀ q) · c        one product for the query, none for the keys
            output  Σ p (W_v c)     =  W_v (Σ p c)         one product for the result, none for the values
        """,
        quotes=[
            Quote(
                "attention.c:attend_head",
                "It is the same attention kernel. The one difference is the test near the end: "
                "the values are the keys "
                "that it has just loaded, so each latent is read once.",
            )
        ],
        exercises=[
            Goal(
                "Each sequence has 8,192 tokens. "
                "Serve the largest batch that takes at most twice as long as one sequence alone.",
                {"batch": Knob("Sequences", sizes)},
                score_batch,
                ["Only attention grows much with the batch. When does it match all the rest?"],
                {"batch": best},
                f"That gives {best} tokens in "
                f"{run(best, 8192).predicted_us / run(1, 8192).predicted_us:.1f} times the time of one, "
                "since the weights are read once for all.",
            ),
            Write(
                "A head's key is w_up @ latent. "
                "Finish latent_query, so that its dot product with a latent is that key's score.",
                latent_query,
                score_query,
                ["The score is q @ (w_up @ latent). Move the brackets."],
                finished_query,
                "(q @ w_up) @ latent is the same number, and q @ w_up is computed once.",
            ),
        ],
        experiment=ts.make_experiment(**MODEL, batch=8, kv_len=1024),
    )


if __name__ == "__main__":
    app.run()
