import numpy as np
import pytest

import tilescope as ts
from tilescope.check.sharded_reference import gates_of
from tilescope.plan.expert_load import expert_load
from tilescope.run.execution import execute
from tilescope.run.layer import steps_of
from tilescope.spec.experts import Router
from tilescope.spec.models import parse_config

SMALL = {"op": "experts", "tokens": 23, "hidden": 50, "inner": 37, "experts": 12, "machine": "h100"}
DEEPSEEK = {
    "scoring": "sigmoid",
    "groups": 4,
    "top_groups": 2,
    "group_best": 2,
    "per_token": 3,
    "gate_scale": 2.5,
}
COMMON = {"hidden_size": 50, "num_attention_heads": 5, "num_key_value_heads": 5, "num_hidden_layers": 1}
MODULES = {
    "deepseek_v3": ("DeepseekV3Config", "DeepseekV3MoE", {
        "moe_intermediate_size": 37, "n_routed_experts": 24, "num_experts_per_tok": 5, "n_group": 4,
        "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 0,
    }),
    "mixtral": ("MixtralConfig", "MixtralSparseMoeBlock", {"intermediate_size": 37, "num_local_experts": 7}),
}  # fmt: skip


@pytest.mark.parametrize("tokens", [1, 41])  # one token leaves most experts with none
@pytest.mark.parametrize("family", MODULES)
def test_routing_and_output_match_transformers(need_module, family, tokens):
    torch, source = need_module("torch"), need_module(f"transformers.models.{family}.modeling_{family}")
    config_name, module_name, sizes = MODULES[family]
    torch.manual_seed(0)
    config = getattr(source, config_name)(**COMMON, **sizes)
    module = getattr(source, module_name)(config).eval()
    for weight in module.state_dict().values():
        weight.normal_(0, weight.shape[-1] ** -0.5)
    x = torch.randn(tokens, 50)
    with torch.no_grad():
        wanted, (logits, gates, chosen) = module(x[None])[0].numpy(), module.gate(x)
    model = parse_config(config.to_json_string(use_diff=False).encode(), family)

    settings = model.experts.model_dump(include=set(Router.model_fields))
    routing = ts.route(logits, bias=module.state_dict().get("gate.e_score_correction_bias"), **settings)
    ours, theirs = routing.experts.argsort(), chosen.numpy().argsort()
    assert (np.sort(routing.experts) == np.sort(chosen.numpy())).all()
    np.testing.assert_allclose(
        np.take_along_axis(routing.gates, ours, 1), np.take_along_axis(gates.numpy(), theirs, 1), 1e-5
    )
    for dtype, share in (("f32", 1e-5), ("bf16", 2e-2), ("w8a8", 5e-2), ("w4a16", 0.3)):
        runner = ts.ExpertsRunner.from_model(model, module.state_dict(), ts.Schedule(tile_m=3), dtype=dtype)
        assert np.abs(runner(x) - wanted).max() < share * np.abs(wanted).max()


def test_ties_go_to_the_lower_expert_and_the_lower_group():
    assert ts.route(np.zeros((1, 8)), 3).experts.tolist() == [[0, 1, 2]]
    assert ts.route([[0, 1, 1, 0, 1, 1]], 2, groups=3, top_groups=1).experts.tolist() == [[1, 0]]
    logits, router = np.random.default_rng(0).integers(-1, 2, (200, 12)) * 1.0, Router(experts=12, **DEEPSEEK)
    for row, experts, gates in zip(logits, *ts.route(logits, **DEEPSEEK), strict=True):
        assert dict(zip(experts.tolist(), gates.tolist(), strict=True)) == pytest.approx(
            gates_of(router, row, None)
        )


def test_a_group_scores_its_maximum_or_the_sum_of_its_best():
    scores = [[9, 1, 6, 5]]
    assert ts.group_top_k(scores, 2, 1).tolist() == [[9, 1, 0, 0]]
    assert ts.group_top_k(scores, 2, 1, group_best=2).tolist() == [[0, 0, 6, 5]]


def test_lists_by_expert_with_a_limit_and_a_subset():
    chosen = [[2, 0], [0, 3], [0, 2]]
    tokens, rows, places = ts.expert_lists(chosen, 4)
    assert (tokens.tolist(), rows.tolist()) == ([0, 1, 2, 0, 2, 1], [3, 0, 2, 1])
    assert (tokens[places] == np.arange(3)[:, None]).all()
    tokens, rows, places = ts.expert_lists(chosen, 4, owned=[3, 0], limit=2)
    assert (tokens.tolist(), rows.tolist(), places.tolist()) == (
        [1, 0, 1],
        [1, 2],
        [[-1, 1], [2, 0], [-1, -1]],
    )
    assert ts.combine([[1], [10], [100]], places, [[5, 1], [2, 3], [7, 7]]).tolist() == [[10], [203], [0]]


def depth_runner(**fields):
    rng, shapes = np.random.default_rng(0), {"gate.weight": (4, 9), "depth.weight": (1, 9)}
    shapes |= {"experts.gate_up_proj": (4, 10, 9), "experts.down_proj": (4, 9, 5)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    x = rng.normal(size=(100, 9)).astype(np.float32)
    layer = ts.ExpertsLayer(experts=4, hidden=9, inner=5, dtype="f32", **fields)
    return ts.ExpertsRunner(layer, weights), x, x @ weights["depth.weight"][0]


@pytest.mark.parametrize(("capacity", "entering"), [(0.29, 29), (0.001, 1), (1, 100)])
def test_tokens_that_skip_a_depth_block_come_out_unchanged(capacity, entering):
    runner, x, scores = depth_runner(capacity=capacity)
    changed = (runner(x) != x).any(axis=1)
    assert set(np.flatnonzero(changed)) == set(np.argsort(-scores)[:entering])


def test_with_a_threshold_a_token_needs_no_other():
    runner, x, scores = depth_runner(threshold=1.0)
    whole = runner(x)
    assert ((whole != x).any(axis=1) == (scores > 1)).all()
    np.testing.assert_allclose(np.vstack([runner(row[None]) for row in x[:12]]), whole[:12], 1e-4, 1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "f32"},
        {"dtype": "w4a8", "shared_inner": 20, "skew": 2, "machine": "ascend910b", **DEEPSEEK},
        {"dtype": "f16", "capacity": 0.4, "expert_capacity": 1, "tile_m": 16, "down.tile_n": 32},
        {"threshold": 99},
        {"dtype": "f32", "devices": 4, "shared_inner": 20},
        {"dtype": "w8a16", "devices": 12, "skew": 4, "link_dtype": "int8"},  # some devices get no rows
    ],
)
def test_an_experiment_is_correct_and_travels(fields):
    experiment = ts.make_experiment(**SMALL | fields)
    result = ts.run_experiment(experiment)
    assert result.ok, result.execution.verdict.summary
    assert fields.get("dtype") != "f32" or result.execution.verdict.total_error < 1e-5
    assert ts.from_link(ts.to_link(experiment)) == experiment


def test_a_wrong_combine_is_caught(monkeypatch):
    monkeypatch.setattr(
        "tilescope.layers.experts.combine", lambda x, places, gates: ts.combine(x, places, gates[:, ::-1])
    )
    assert not execute(ts.make_experiment(**SMALL)).verdict.ok


def test_a_grouped_matmul_is_an_experiment_by_itself():
    experiment = ts.make_experiment(op="matmul", n=40, k=70, expert_rows="3,0,20", accumulate=True, tile_m=8)
    done = execute(experiment.change(expert_rows="3,0,21"))
    assert done.verdict.ok and done.error_map.row_borders.tolist() == [0, 3, 11, 19]


def test_sizes_come_from_the_model_and_skew_unbalances():
    experiment = ts.make_experiment(model="deepseek-v3", layer="experts", tokens=512, machine="h100")
    layer = experiment.problem
    assert (layer.experts, layer.per_token, layer.inner, layer.shared_inner) == (256, 8, 2048, 2048)
    assert (layer.scoring, layer.groups, layer.top_groups, layer.gate_scale) == ("sigmoid", 8, 4, 2.5)
    even, skewed = (
        expert_load(steps_of(experiment.change(skew=skew))["gate_up"].problem, 16) for skew in (0, 2)
    )
    assert even.rows.sum() == skewed.rows.sum() == 512 * 8
    assert skewed.imbalance > 3 * even.imbalance and skewed.busy < even.busy


def test_padding_and_traffic_by_hand():
    load = expert_load(ts.Matmul(expert_rows=(5, 0, 1), n=10, k=10, dtype="f16"), 4)
    assert (load.busy, load.padding, load.imbalance, load.weight_bytes) == (2, 0.5, 2.5, 600)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"devices": 5}, "devices may be 1, 2, 3, 4, 6, 12"),
        ({"groups": 5}, "it may be 1, 2, 3, 4, 6, 12"),
        ({"groups": 4, "top_groups": 1, "per_token": 4}, "at most the 3 experts"),
        ({"capacity": 0.5, "threshold": 0}, "give one"),
        ({"tokens": 1 << 24}, "at most"),
    ],
)
def test_what_cannot_work_is_refused(fields, words):
    with pytest.raises(ts.InputError, match=words):
        ts.make_experiment(**SMALL | fields)
