"""Races the engine's decode steps against Hugging Face transformers, on one checkpoint and one precision.

    uv run python tests/benchmarks/serving_decode.py [--model NAME] [--rounds N] [--threads N]

Each side keeps weights and cache in the row's format, decodes greedily after the same prompts, and takes its
turn in every round. transformers runs a bare loop over its forward pass, which is quicker than its generate.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from statistics import median

sys.path.pop(0)  # transformers would take the kernels.py here for a package of its own
sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import peers
from tilescope.plan.defaults import available_threads
from tilescope.serving.checkpoint import DEFAULT_CHECKPOINT, open_checkpoint
from tilescope.serving.engine import Engine
from tilescope.serving.network import Network

if not importlib.util.find_spec("transformers"):
    sys.path.insert(0, str(peers.install("torch", "transformers")))
import torch
import transformers

TARGET = 2.0
PROMPT, STEPS = 100, 8  # tokens; and decode steps in each turn
SETTLE_SECONDS = 0.05  # lets the last contestant's threads stop spinning


def ours(network, prompts, dtype):
    engine = Engine(network, cache_dtype=dtype)
    answers = [engine.submit(prompt, 4096, stop=())[0] for prompt in prompts]
    for _ in engine.steps():
        yield [answer.tokens[-1] for answer in answers]


def theirs(model, prompts):
    tokens, cache = torch.tensor(prompts), None
    while True:
        with torch.inference_mode():
            result = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits[:, -1:].argmax(-1), result.cache
        yield tokens[:, 0].tolist()


def race(contestants, rounds):
    """The median seconds of a step for each, and whether their first tokens agree."""
    first = [[next(steps) for _ in range(2)] for steps in contestants]
    seconds = [[] for _ in contestants]
    for _ in range(rounds):
        for steps, times in zip(contestants, seconds, strict=True):
            time.sleep(SETTLE_SECONDS)
            for _ in range(STEPS):
                start = time.perf_counter()
                next(steps)
                times.append(time.perf_counter() - start)
    return [median(times) for times in seconds], first[0] == first[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--threads", type=int, default=available_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    checkpoint, met = open_checkpoint(options.model), True
    print(f"{options.model}, {options.threads} threads; measured tokens a second\n")
    print(f"{'format':8}{'batch':>6}{'tilescope':>11}{'transformers':>14}{'ratio':>8}")
    for dtype, torch_dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        network = Network(checkpoint, dtype, options.threads)
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch_dtype)
        for batch in (1, 8):
            prompts = np.random.default_rng(batch).integers(100, 10_000, (batch, PROMPT)).tolist()
            (own, other), agree = race(
                [ours(network, prompts, dtype), theirs(model, prompts)], options.rounds
            )
            assert agree or dtype != "f32", "the two sides made different tokens"
            print(f"{dtype:8}{batch:>6}{batch / own:>11.1f}{batch / other:>14.1f}{other / own:>7.2f}x")
            met &= other / own >= TARGET
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
