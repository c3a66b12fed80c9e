import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")

with app.setup(hide_code=True):
    from functools import cache

    import numpy as np

    from tilescope.app.blocks import text
    from tilescope.app.learn.lesson import Goal, Knob, Lesson, Prediction, Quote, Score, Write, nearest
    from tilescope.app.learn.notebook import show
    from tilescope.app.learn.pictures import figures, titled
    from tilescope.app.serve.pictures import lanes
    from tilescope.app.serve.replay_views import ms_text
    from tilescope.serving.keys import page_keys
    from tilescope.serving.replay import replay
    from tilescope.serving.report import summarise
    from tilescope.serving.request import make_scenario
    from tilescope.serving.sampling import verify
    from tilescope.serving.scheduler import Scheduler
    from tilescope.serving.speculation import speedups
    from tilescope.serving.workload import Workload, generate_trace

    WORKLOAD = Workload(
        requests=16, rate=20, prompt_tokens=64, output_tokens=48, prefix_tokens=1024, prefixes=1
    )
    SERVER = make_scenario("llama-3.1-8b", "a100")
    BATCHING = {
        "static": ("static", False),
        "continuous": ("continuous", False),
        "continuous, with a prefix cache": ("continuous", True),
    }
    DRAFTS = [1, 2, 4, 8]
    CROWD, LENGTH = 64, 1024

    TITLE = "Batching, prefixes and speculation"


@app.cell(hide_code=True)
def _():
    show(lesson())
    return


@app.function
def after_rejection(p, q):
    """The distribution to draw from when a draft token is rejected. p is the target's, and q the draft's."""
    return p


@app.function(hide_code=True)
@cache
def run(batching, drafts=0):
    mode, prefix_cache = batching
    scenario = SERVER.change(batching=mode, prefix_cache=prefix_cache, draft_tokens=drafts)
    replayed = replay(generate_trace(WORKLOAD), scenario)
    return replayed, summarise(replayed)


@app.function(hide_code=True)
def picture(batching, drafts):
    if drafts and batching == BATCHING["static"]:
        return [text("Speculation needs continuous batching. Choose that, or no draft tokens.", "muted")]
    replayed, found = run(batching, drafts)
    return [
        figures(
            ("First token", ms_text(found["ttft_ms_mean"]), "mean, simulated on an A100"),
            ("Each later token", ms_text(found["tpot_ms_mean"]), f"in {found['steps']} steps in all"),
            ("Prompt tokens reused", f"{found['prefix_hit_rate']:.0%}", "from the prefix cache"),
            ("Held slots unused", f"{found['waste']:.0%}", "over time"),
        ),
        titled(
            "What each request does, over time", lanes(replayed.outcomes, [], range(WORKLOAD.requests), 290)
        ),
    ]


@app.function(hide_code=True)
def gains(batch):
    return dict(
        zip(
            DRAFTS,
            speedups(SERVER, SERVER.model, batch, LENGTH, DRAFTS, [SERVER.serving.acceptance])[0],
            strict=True,
        )
    )


@app.function(hide_code=True)
def score_draft(drafts):
    crowded = gains(CROWD)
    words = (
        f"{crowded[drafts]:.2f} times the speed of plain decoding, simulated. One sequence alone would "
        f"gain {gains(1)[drafts]:.2f} times."
    )
    return Score(drafts == max(crowded, key=crowded.get), words)


@app.function(hide_code=True)
def finished_after_rejection(p, q):
    left_over = np.maximum(p - q, 0)
    return left_over / left_over.sum()


@app.function(hide_code=True)
def score_rejection(function):
    pairs = np.random.default_rng(0).dirichlet(np.ones(5), (3, 2))
    # A token comes either by being drafted and accepted, or after a rejection.
    made = [np.minimum(p, q) + (1 - np.minimum(p, q).sum()) * function(p, q) for p, q in pairs]
    gap = np.abs(np.array(made) - pairs[:, 0]).max()
    return Score(bool(gap < 1e-9), f"A token's chance is off from the target's by up to {gap:.3f}.")


@app.function(hide_code=True)
def lesson():
    static, continuous, cached = (run(batching)[1] for batching in BATCHING.values())
    best = max(DRAFTS, key=gains(CROWD).get)
    return Lesson(
        title=TITLE,
        claim=(
            "With the same chip, model and kernels, the scheduler alone cuts the wait for a first token "
            f"from {ms_text(static['ttft_ms_mean'])} to {ms_text(cached['ttft_ms_mean'])}."
        ),
        story=f"""
            A decode step loads all the weights to make one token for each sequence, so many sequences
            cost little more than one. Static batching runs a batch to its end while newcomers wait.
            Continuous batching lets them join at the next step.

            Here {WORKLOAD.requests} requests start with the same {WORKLOAD.prefix_tokens:,}-token system
            prompt. With a prefix cache, later ones point their block tables at the first one's pages.

            Speculation spends idle arithmetic. A cheap draft guesses a few tokens, and the model checks
            them all in one step. All times here are simulated.
        """,
        prediction=Prediction(
            "A prefix cache saves work on prompts only. What does it do to the time of each later token?",
            **nearest(
                cached["tpot_ms_mean"] / continuous["tpot_ms_mean"],
                {"Nothing": 1, "It falls by a third or more": 0.6, "It rises": 1.2},
            ),
            test="Choose continuous batching, without and then with the prefix cache.",
            because=(
                f"It goes from {ms_text(continuous['tpot_ms_mean'])} to {ms_text(cached['tpot_ms_mean'])}. "
                "Prompts and decodes share steps, so every long prompt had held up everyone's next token."
            ),
        ),
        knobs={"batching": Knob("Batching", BATCHING), "drafts": Knob("Draft tokens", [0, 2, 4])},
        picture=picture,
        maths=f"""
            The cache looks a page up by a key, which here means a hash: of the page's own tokens, and of the
            key before it. So equal keys mean an equal prefix.

            A draft token is kept only if all before it were, here each with a chance of
            {SERVER.serving.acceptance:.0%}, so a longer draft gains less and less. The rule for keeping one
            leaves the text distributed exactly as the model's own.
        """,
        formulas="""
            key[n] = hash(key[n − 1], the tokens of page n)

            keep a draft token with probability min(1, p / q): the model gives it p, and the draft gave it q
            tokens in a step = 1 + a + a² + … + aᵏ, for k draft tokens, each kept with chance a
        """,
        quotes=[
            Quote(Scheduler.schedule, "One step: those that run go first, and newcomers get what is left."),
            Quote(page_keys, "Only full pages get a key."),
            Quote(verify, "Each step gives at least one token, whatever the draft did."),
        ],
        exercises=[
            Goal(
                f"{CROWD} sequences are decoding at once. Choose the draft length that gives most "
                "tokens a second.",
                {"drafts": Knob("Draft tokens", DRAFTS, DRAFTS[-1])},
                score_draft,
                ["Checking is free only while a step has too few tokens to keep the matrix pipe busy."],
                {"drafts": best},
                f"A step then holds {CROWD * (best + 1)} tokens. Past that, each further draft token "
                "costs more than it gains.",
            ),
            Write(
                "after_rejection draws from the target again, which favours what the draft favours. Mend it.",
                after_rejection,
                score_rejection,
                ["Acceptance has already given each token min(p, q) of its share. What is still owed?"],
                finished_after_rejection,
                "max(0, p − q) is what each token is still owed, and it adds up to the chance of a "
                "rejection.",
            ),
        ],
    )


if __name__ == "__main__":
    app.run()
