import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

import tilescope as ts
from checkpoints import VOCABULARY, write_checkpoint
from tilescope.serving.checkpoint import open_checkpoint
from tilescope.serving.engine import Engine
from tilescope.serving.network import Network
from tilescope.serving.quality import compare_formats, logits_of, sample_texts, save_layer
from tilescope.serving.sampling import Sampling
from tilescope.serving.settings import Policy
from tilescope.serving.text import Text

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}},
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
}
STEM = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
PROMPTS = [STEM[:17], [*STEM[:13], 5, 6], STEM[30:31], STEM[:16]]


def network_of(folder, weights=None, **changes):
    return Network(open_checkpoint(write_checkpoint(folder, **changes)), weights)


def all_logits(network, tokens):
    return np.concatenate(list(logits_of(network, tokens)))


def served(network, prompts, count, draft=None, sampling=None, **policy):
    engine = Engine(network, Policy(**{"page_size": 4, "pages": 200} | policy), draft=draft)
    for cache in (*engine.caches, *engine.draft_caches):
        cache.fill_nan()
    generations = engine.generate(prompts, count, sampling)
    assert engine.scheduler.pool.available == engine.scheduler.pool.pages
    return generations


def check_every_way_gives_the_same_tokens(network, prompts, count, drafts, few_pages):
    alone, sure = [served(network, [prompt], count, prefix_cache=False)[0].tokens for prompt in prompts], []
    for prompt, tokens in zip(prompts, alone, strict=True):
        logits = all_logits(network, prompt + tokens)[len(prompt) - 1 : -1]
        second, first = np.sort(logits)[:, -2:].T
        sure.append(int(np.append(first - second < 1e-4, True).argmax()))
        assert tokens[: sure[-1]] == logits.argmax(axis=1)[: sure[-1]].tolist()
    assert min(sure) > count / 2

    def check(generations):
        assert [one.tokens[:n] for one, n in zip(generations, sure, strict=True)] == [
            tokens[:n] for tokens, n in zip(alone, sure, strict=True)
        ]
        return generations

    check(served(network, prompts, count, prefix_cache=False))
    check(served(network, prompts, count, batching="static", max_context=90, max_tokens=33))
    assert any(one.sequence.reused for one in check(served(network, prompts, count, max_tokens=19)))
    for prefix_cache in (False, True):
        assert any(
            one.preemptions
            for one in check(served(network, prompts, count, pages=few_pages, prefix_cache=prefix_cache))
        )
    for draft in drafts:
        speculated = check(served(network, prompts, count, draft, draft_tokens=3, pages=few_pages))
        assert 0 < sum(one.accepted for one in speculated) < sum(one.drafted for one in speculated)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(need_module, tmp_path, family):
    torch, transformers = need_module("torch"), need_module("transformers")
    ours = all_logits(network_of(tmp_path, **FAMILIES[family]), STEM)
    with torch.inference_mode():
        theirs = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([STEM]))
            .logits[0]
            .numpy()
        )
    assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()


@pytest.mark.parametrize(("family", "few_pages"), [("llama", 12), ("mistral", 6), ("qwen2", 9)])
def test_greedy_tokens_are_the_same_however_they_are_served(tmp_path, family, few_pages):
    network = network_of(tmp_path, **FAMILIES[family])
    drafts = [Network(checkpoint, "w4a16") for checkpoint in (network.checkpoint, open_checkpoint(tmp_path))]
    check_every_way_gives_the_same_tokens(network, PROMPTS, 20, drafts, few_pages)


def test_a_draft_with_its_own_cache_misses_no_token(tmp_path):
    network = network_of(tmp_path)
    for one in served(network, PROMPTS, 20, Network(open_checkpoint(tmp_path)), draft_tokens=4, pages=14):
        assert one.accepted == one.drafted > 0


def test_sampled_tokens_depend_on_the_seed_and_not_on_the_batch(tmp_path):
    network, sampling = network_of(tmp_path), Sampling(temperature=1, top_p=0.9, seed=3)
    together = served(network, PROMPTS, 12, sampling=sampling, pages=9)
    assert [one.tokens for one in together] == [
        served(network, [one], 12, sampling=sampling)[0].tokens for one in PROMPTS
    ]
    assert served(network, PROMPTS[:1], 12, sampling=sampling.replace(seed=4))[0].tokens != together[0].tokens


def test_the_engine_speculates_without_bending_the_distribution(tmp_path):
    network, sampling = network_of(tmp_path / "target"), Sampling(temperature=1, top_k=4)
    engine = Engine(
        network, Policy(page_size=4, draft_tokens=1, max_seqs=1500), draft=Network(network.checkpoint, "w4a8")
    )
    generations = engine.submit(STEM[:6], 3, sampling, samples=1500)
    list(engine.steps())
    first = sampling.probabilities(all_logits(network, STEM[:6])[-1])
    second = {
        token: sampling.probabilities(all_logits(network, [*STEM[:6], token])[-1])
        for token in first.nonzero()[0]
    }
    chances = {(a, b): first[a] * after[b] for a, after in second.items() for b in after.nonzero()[0]}
    pairs = [tuple(one.tokens[:2]) for one in generations]
    assert (
        chisquare(
            [pairs.count(pair) for pair in chances], [1500 * chance for chance in chances.values()]
        ).pvalue
        > 0.01
    )
    assert 0 < sum(one.accepted for one in generations) < 1400


def test_samples_share_a_prompt_and_copy_its_last_page_to_write(tmp_path):
    network = network_of(tmp_path)
    engine = Engine(network, Policy(page_size=4))
    generations = engine.submit(STEM[:10], 6, Sampling(temperature=5, top_k=2), samples=3)
    engine.step()
    assert engine.scheduler.pool.counts()[2:] == (0, 3)
    assert sum(len(batch.copies) for batch in engine.steps()) == 2
    assert len({tuple(one.tokens) for one in generations}) == 3
    for one in generations:  # had one written over another's keys, it would stray from its own top two
        likeliest = np.argsort(all_logits(network, STEM[:10] + one.tokens)[9:-1])[:, -2:]
        assert (likeliest == np.array(one.tokens)[:, None]).any(axis=1).all()


def test_stops_refusals_adapters_and_cached_answers(tmp_path):
    network = network_of(tmp_path)
    engine = Engine(network, Policy(pages=8, page_size=4, result_ttl=1e6, draft_tokens=4), draft=network)
    refused, whole = engine.generate([STEM, STEM[:9]], 12)
    assert (refused.finish, whole.finish, len(whole.tokens)) == ("refused", "length", 12)
    assert "the pool has 8" in refused.reason
    (again,), (stopped,) = engine.submit(STEM[:9], 12), engine.submit(STEM[:9], 12, stop=whole.tokens[2:3])
    (other,) = engine.submit(STEM[:9], 12, adapter="other")
    list(engine.steps())
    assert (again.finish, again.tokens) == ("cached", whole.tokens)
    assert (stopped.finish, stopped.tokens) == (
        "stop",
        whole.tokens[: whole.tokens.index(whole.tokens[2]) + 1],
    )
    assert (stopped.sequence.reused, other.sequence.reused) == (8, 0)
    for prompt in ([VOCABULARY], [-1], "text", [[1]], [0.5]):
        with pytest.raises(ts.InputError, match="token ids"):
            engine.submit(prompt, 1)


def test_each_format_loses_more_than_a_wider_one(tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path))
    rows = {(row.part, row.format): row for row in compare_formats(checkpoint, STEM, STEM[::-1])}
    for part, names in (
        ("cache", ["f32", "bf16", "int8", "int4"]),
        ("weights", ["f32", "bf16", "w8a16", "w8a8", "w4a16"]),
    ):
        losses = [rows[part, name].kl_divergence for name in names]
        assert losses == sorted(set(losses))
        assert losses[0] == 0

    def logs(weights):
        logits = all_logits(Network(checkpoint, weights), STEM).astype(float)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    exact, coarse, row = logs("f32"), logs("w4a16"), rows["weights", "w4a16"]
    assert row.kl_divergence == pytest.approx((np.exp(exact) * (exact - coarse)).sum(axis=1).mean(), rel=1e-4)
    assert row.perplexity == pytest.approx(np.exp(-coarse[np.arange(39), STEM[1:]].mean()), rel=1e-5)


def test_a_layer_opens_as_an_experiment(tmp_path):
    save_layer(network_of(tmp_path), STEM, 1, tmp_path / "qkv.safetensors")
    experiment = ts.make_experiment(tensors=tmp_path / "qkv.safetensors")
    assert (experiment.problem.heads, experiment.problem.kv_heads, experiment.problem.kv_len) == (6, 2, 40)
    assert ts.run_experiment(experiment).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "this engine runs llama"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"intermediate_size": 64}, "has 144 rows"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        (None, "not a whole safetensors file"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_refused(tmp_path, change, message):
    config = write_checkpoint(tmp_path) / "config.json"
    if change:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    else:
        (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ts.InputError, match=message):
        Network(open_checkpoint(tmp_path))


def test_the_real_model_matches_transformers(need_module, real_checkpoint):
    torch, transformers = need_module("torch"), need_module("transformers")
    text, message = Text(real_checkpoint), sample_texts()[0][:200]
    tokens = text.encode(message, chat=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_checkpoint.folder)
    assert (
        tokens
        == tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)[
            "input_ids"
        ]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(real_checkpoint.folder, dtype=torch.float32)
    with torch.inference_mode():
        theirs = model(torch.tensor([tokens])).logits[0].numpy()
    assert np.abs(all_logits(Network(real_checkpoint), tokens) - theirs).max() < 1e-3 * np.abs(theirs).max()


def test_the_real_model_says_the_same_however_it_is_served(real_checkpoint):
    text = Text(real_checkpoint)
    prompts = [
        text.encode(f"The capital of France is {ending}") for ending in ("a city that", "famous for its")
    ]
    draft = Network(real_checkpoint, "w4a8", quantised_head=True)
    check_every_way_gives_the_same_tokens(Network(real_checkpoint, "f32"), prompts, 10, [draft], 6)


def test_the_manual_s_examples_run(real_checkpoint, capsys):
    manual, names = (Path(__file__).parents[2] / "docs" / "real-model.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.S):
        exec(example, names)
    assert "Paris" in capsys.readouterr().out
