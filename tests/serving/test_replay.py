import json
from dataclasses import replace

import numpy as np
import pytest

import tilescope as ts
from tilescope.serving.classes import RequestClass
from tilescope.serving.opened_step import describe_step, open_step
from tilescope.serving.replay import replay, set_up
from tilescope.serving.report import api_cost, summarise
from tilescope.serving.request import make_scenario, make_trace
from tilescope.serving.scheduler import Scheduler
from tilescope.serving.speculation import speedups
from tilescope.serving.step import ServedModel
from tilescope.serving.workload import Workload, generate_trace
from tilescope.spec.models import MODEL_PRESETS, load_model
from vllm_run import vllm_run

LLAMA = make_scenario("llama-3.1-8b", "h100")
CHAT = generate_trace(Workload(requests=60, rate=40, output_tokens=64))


def figures(trace=CHAT, scenario=LLAMA, **settings):
    return summarise(replay(trace, scenario.change(**settings)))


def test_the_real_vllm_run_on_an_rtx_4090(reference_data):
    workload, settings, real = vllm_run(reference_data)
    scenario = make_scenario("llama-3.1-8b", "rtx4090", **settings)
    found = figures(make_trace(workload, scenario), scenario)
    assert found["ttft_ms_mean"] == pytest.approx(real["ttft_ms_mean"], rel=0.15)
    assert found["tpot_ms_mean"] == pytest.approx(real["tpot_ms_mean"], rel=0.10)


@pytest.mark.parametrize("settings", [{}, {"pages": 150}, {"batching": "static"}, {"max_seqs": 3}])
def test_taking_many_steps_at_once_changes_nothing(monkeypatch, settings):
    quick = replay(CHAT, LLAMA.change(**settings))
    monkeypatch.setattr(Scheduler, "steady_steps", lambda self, batch: 1)
    slow = replay(CHAT, LLAMA.change(**settings))
    for name in ("first_token", "finish"):
        np.testing.assert_allclose(
            getattr(quick.outcomes, name), getattr(slow.outcomes, name), rtol=1e-3, equal_nan=False
        )
    assert quick.replicas[0].steps == slow.replicas[0].steps
    assert quick.replicas[0].preemptions == slow.replicas[0].preemptions >= ("pages" in settings)
    assert quick.replicas[0].output_tokens == CHAT.outputs.sum()


@pytest.mark.parametrize(("model", "drafts"), [("llama-3.1-8b", 0), ("gemma-2-9b", 3)])
def test_steps_read_off_the_ladders_cost_what_the_simulator_says(model, drafts):
    scenario = make_scenario(model, "a100", draft_tokens=drafts, draft_cost=0)
    (replica,) = set_up(generate_trace(Workload(requests=60, prompt_tokens=1500)), scenario)[1]
    steps = [
        describe_step(scenario, replica, batch, seconds, batch.steps // 2)
        for number, (batch, seconds) in enumerate(replica.batches())
        if number % 41 == 0
    ]
    ratios = np.array([step.replayed_us / sum(us for *_, us in step.parts) for step in steps])
    assert len(ratios) > 8
    assert abs(ratios.mean() - 1) < 0.02
    assert abs(ratios - 1).max() < 0.08


def test_a_lone_request_takes_the_sum_of_its_steps():
    trace = replace(CHAT.take(slice(1)), prompts=np.array([3000], np.int32), outputs=np.array([3], np.int32))
    steps = [open_step(trace, LLAMA, number) for number in range(4)]
    assert [step.lengths for step in steps] == [
        [(2048, 2048, 0)],
        [(952, 3000, 1)],
        [(1, 3001, 1)],
        [(1, 3002, 1)],
    ]
    exact, found = [sum(us for *_, us in step.parts) / 1e3 for step in steps], figures(trace)
    assert found["ttft_ms_mean"] == pytest.approx(sum(exact[:2]), rel=0.03)
    assert found["tpot_ms_mean"] == pytest.approx(np.mean(exact[2:]), rel=0.03)
    assert open_step(trace, LLAMA, time=steps[2].start_s + 1e-4).number == 2
    with pytest.raises(ts.InputError, match="has 4 steps"):
        open_step(trace, LLAMA, 4)


def test_an_opened_step_runs_on_its_own_shared_block_table():
    small = generate_trace(Workload(requests=12, rate=1e3, prompt_tokens=20, prefix_tokens=32, prefixes=1))
    step = open_step(small, make_scenario("qwen3-0.6b"), 20)
    experiment = ts.from_link(ts.to_link(step.experiments["full attention"]))
    assert experiment.problem.kv_lens.tolist() == [kv_len for _, kv_len, _ in step.lengths]
    assert len(experiment.block_table) == 12
    assert {row[:2] for row in experiment.block_table} == {(0, 1)}
    assert ts.run_experiment(experiment).ok


@pytest.mark.parametrize(
    "model", ["mistral-7b", "gemma-4-26b", "llama-4-scout", "deepseek-v3.2", "qwen3-next-80b", "gpt-oss-20b"]
)
def test_every_kind_of_model_is_served_and_opens(model):
    trace = replace(
        CHAT.take(slice(2)), prompts=np.array([9000, 300], np.int32), outputs=np.array([4, 9], np.int32)
    )
    step = open_step(trace, make_scenario(model, pages=2000, max_tokens=8192), 2)
    assert [q_len for q_len, _, _ in step.lengths] == [1, 1]
    assert step.replayed_us == pytest.approx(sum(us for *_, us in step.parts), rel=0.1)
    for kind in load_model(model).kinds:
        assert (step.experiments[f"{kind.name} attention"].block_table[0][0] == -1) == bool(kind.window)


def test_weights_and_cache_take_their_published_sizes():
    billions = {"llama-3.1-8b": 8.03, "deepseek-v3": 671, "qwen3-30b-a3b": 30.5, "qwen3-0.6b": 0.596}
    for name, size in billions.items():
        assert ServedModel(load_model(name)).weight_bytes / 2e9 == pytest.approx(size, rel=0.01)
    for model in map(load_model, MODEL_PRESETS):
        assert ServedModel(model).bytes_per_token == model.kv_bytes_per_token
    with pytest.raises(ts.InputError, match="leaves no room for a page of 16 tokens on h100"):
        figures(scenario=make_scenario("llama-3.1-70b"))


def test_a_refused_request_is_named_and_the_others_finish():
    prompts = CHAT.prompts.copy()
    prompts[[2, 5, 7]] = 100_000, 0, 2_000_000
    found = figures(replace(CHAT, prompts=prompts), pages=400)
    assert (found["finished"], found["refused"]) == (57, 3)
    assert [refusal["line"] for refusal in found["refusals"]] == [2, 5, 7]
    for refusal, words in zip(
        found["refusals"], ("the pool has 400", "empty", "max_context is 131,072"), strict=True
    ):
        assert words in refusal["reason"]
    assert json.loads(json.dumps(figures(pages=1), allow_nan=False))["ttft_ms_mean"] is None


def test_each_idea_pays_where_it_should():
    plain, static, uncached = figures(), figures(batching="static"), figures(prefix_cache=False)
    assert static["waste"] > 0.5 > 0.02 > plain["waste"] > 0
    assert static["ttft_ms_mean"] > 5 * plain["ttft_ms_mean"]
    assert plain["cached_prompt_tokens"] == plain["reusable_prompt_tokens"] == 56 * 256
    assert uncached["prefix_hit_rate"] == 0
    assert uncached["ttft_ms_mean"] > plain["ttft_ms_mean"]
    assert figures(cache_dtype="fp8")["replicas"][0]["pages"] == pytest.approx(
        plain["replicas"][0]["pages"] * 256 / 132, abs=2
    )


def test_speculation_gains_what_its_formula_says():
    trace = replace(
        CHAT.take(slice(1)), prompts=np.array([500], np.int32), outputs=np.array([2000], np.int32)
    )
    gain = figures(trace)["tpot_ms_mean"] / figures(trace, draft_tokens=4)["tpot_ms_mean"]
    never, expected = speedups(LLAMA, LLAMA.model, 1, 1500, [4], [0, 0.7])[:, 0]
    assert gain == pytest.approx(expected, rel=0.06)
    assert never < 1 < expected
    assert speedups(LLAMA, LLAMA.model, 256, 1500, [4], [0.7]) < expected
    drafted = make_scenario("llama-3.1-8b", draft_model="qwen3-0.6b", draft_tokens=4)
    assert 1 < figures(trace)["tpot_ms_mean"] / figures(trace, drafted)["tpot_ms_mean"] != gain


def test_repeats_are_answered_from_the_result_cache_while_they_live():
    trace = generate_trace(Workload(requests=60, rate=0.1, burstiness=0, repeats=0.5, output_tokens=8))
    repeats = 1 - len({(*trace.blocks_of(n), trace.prompts[n], trace.outputs[n]) for n in range(60)}) / 60
    assert figures(trace, result_ttl=1e4)["result_hit_rate"] == pytest.approx(repeats)
    assert figures(trace, result_ttl=1)["result_hit_rate"] == 0 < repeats


def test_classes_get_their_own_models_limits_and_samples():
    small = RequestClass(
        name="short", model=load_model("qwen3-0.6b"), max_prompt=700, max_output=5, samples=3
    )
    found, short = figures(scenario=LLAMA.replace(classes=[small])), CHAT.prompts <= 700
    assert [(row["model"], row["requests"]) for row in found["classes"]] == [
        ("qwen3-0.6b", short.sum()), ("llama-3.1-8b", (~short).sum()),
    ]  # fmt: skip
    assert found["output_tokens"] == 15 * short.sum() + CHAT.outputs[~short].sum()
    assert found["replicas"][1]["page_copies"] == 2 * (CHAT.prompts[short] % 16 > 0).sum()


def test_costs():
    dear, cheap = (api_cost(5000 * 768, 5000 * 256, *prices) for prices in ((3, 15), (0.8, 3)))
    assert (dear, cheap, 365 * (dear - cheap)) == pytest.approx((30.72, 6.912, 8689.92))
    found, inputs, outputs = figures(), CHAT.prompts.sum(), CHAT.outputs.sum()
    bill = 2.5 * found["duration_s"] / 3600
    assert found["cost_per_million_tokens"] == pytest.approx(1e6 * bill / (inputs + outputs))
    assert api_cost(
        inputs, outputs, found["cost_per_million_input"], found["cost_per_million_output"]
    ) == pytest.approx(bill)
    assert found["api_cost_per_day"] == pytest.approx(api_cost(inputs, outputs, 3, 15) * 5000 / 60)


@pytest.mark.parametrize("settings", [{"pages": 150}, {"pages": 70, "page_size": 48, "replicas": 2}])
def test_pages_that_no_other_request_wants_need_no_keys(monkeypatch, settings):
    scenario = ts.make_scenario("llama-3.1-8b", "h100", **settings)
    trace = ts.make_trace("chat", scenario, ts.Workload(requests=200, repeats=0.5)).take(slice(60))
    assert 0 < trace.recurring_blocks().sum() < len(trace.blocks)

    def replayed():
        found = ts.replay(trace, scenario)
        return ts.summarise(found), [replica.history.rows for replica in found.replicas]

    without = replayed()
    monkeypatch.setattr(type(trace), "recurring_blocks", lambda self: np.diff(self.block_ends, prepend=0))
    assert replayed() == without
    assert without[0]["preemptions"] and without[0]["cached_prompt_tokens"]
