import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tilescope.check import reference
from tilescope.run import tensor_files
from tilescope.run.execution import execute
from tilescope.run.prepared import prepare
from tilescope.run.request import make_experiment
from tilescope.spec.errors import InputError


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def saved(folder, suffix=".npz", **arrays):
    path = folder / f"dump{suffix}"
    np.savez(path, **arrays) if suffix == ".npz" else save_file(arrays, path)
    return path


def output_of(path, **fields):
    experiment = make_experiment(tensors=path, **fields)
    assert execute(experiment).verdict.ok
    return prepare(experiment).case.call.run()[0]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_kernel_runs_on_the_files_values(tmp_path, suffix, dtype):
    q, k, v = normal(3, 4, 8, dtype=dtype), normal(30, 2, 8, dtype=dtype), normal(30, 2, 5, dtype=dtype)
    path = saved(tmp_path, suffix, q=q, k=k, v=v, kv_lens=np.array([19, 11]), q_lens=np.array([1, 2]))
    wanted = [reference.attention(q[:1], k[:19], v[:19])[0], reference.attention(q[1:], k[19:], v[19:])[0]]
    np.testing.assert_allclose(output_of(path, dtype="f32"), np.concatenate(wanted), atol=1e-5)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_batched_tensors_in_either_axis_order_with_padding(tmp_path, order):
    q, k = normal(2, 1, 4, 8), normal(2, 9, 2, 8)
    k[0, 5:] = np.nan
    arrays = {"Query": q.transpose(order), "key": k.transpose(order), "V": -k.transpose(order)}
    out = output_of(saved(tmp_path, **arrays, kv_lens=[5, 9]), dtype="f32")
    np.testing.assert_allclose(out[:1], reference.attention(q[0], k[0, :5], -k[0, :5])[0], atol=1e-5)


def test_axes_that_could_be_either_must_be_named(tmp_path):
    k = normal(1, 4, 6, 8)
    path = saved(tmp_path, q=k, k=k, v=k)
    with pytest.raises(InputError, match="set axes"):
        make_experiment(tensors=path)
    assert make_experiment(tensors=path, axes="BNSD").problem.heads == 4
    assert make_experiment(tensors=path, axes="bsnd").problem.heads == 6


def test_mla_with_a_mask_sinks_and_indices(tmp_path):
    q, k = normal(2, 4, 12), normal(9, 1, 12)
    options = {"mask": normal(2, 9) > -0.5, "sinks": normal(4), "indices": np.array([[0, 5, 3], [8, 1, -1]])}
    out = output_of(saved(tmp_path, q=q, k=k, scale=0.2, **options), latent_dim=8, dtype="f32")
    np.testing.assert_allclose(out, reference.attention(q, k, k[..., :8], scale=0.2, **options)[0], atol=1e-5)


def test_matmul_and_a_file_that_changes(tmp_path):
    x, w, bias = normal(2, 3, 7), normal(5, 7), normal(5)
    for sign in (1, -1):
        out = output_of(saved(tmp_path, x=sign * x, w=w, bias=bias), dtype="f32")
        np.testing.assert_allclose(out[0], sign * x.reshape(6, 7) @ w.T + bias, atol=1e-5)


Q, K = normal(1, 4, 8), normal(9, 2, 8)


@pytest.mark.parametrize(
    ("arrays", "fields", "message"),
    [
        ({"q": Q, "v": K}, {}, "k is missing"),
        ({"q": Q, "k": K}, {}, "has no v"),
        ({"q": Q, "k": K[..., :7], "v": K}, {}, "do not match"),
        ({"q": Q[:, :3], "k": K, "v": K}, {}, "multiple of kv_heads"),
        ({"q": Q, "k": K, "v": K, "kv_len": [9]}, {}, "did you mean 'kv_lens'"),
        ({"q": Q, "k": K, "v": K, "kv_lens": [10]}, {}, "add up to 10"),
        ({"q": Q, "k": K, "v": K * np.nan}, {}, "v holds NaN"),
        ({"q": Q, "k": K, "v": K, "indices": [[9]]}, {}, "positions under 9"),
        ({"q": Q, "k": K, "v": K}, {"kv_len": 5}, "makes it 9"),
        ({"q": np.array([{}]), "k": K}, {}, "'q' is a pickled object"),
        ({"q": Q, "k": K, "v": K, "note": np.array("warm")}, {}, "'note' does not hold real numbers"),
        ({"Query States": Q, "K": K, "v": K, "window": 4}, {}, "set the experiment's window"),
        ({"q": Q, "query": Q, "k": K, "v": K}, {}, "both give q"),
        ({"q": Q, "k": K.view(np.uint16), "v": K}, {}, "may hold the bits"),
        ({"x": K[0] * 1e6, "w": K[0]}, {"dtype": "f16"}, "f16 cannot hold"),
        ({"x": K, "w": K[0, :, :3]}, {}, r"\[M, K\] and \[N, K\]"),
    ],
)
def test_bad_tensors_name_the_cause(tmp_path, arrays, fields, message):
    with pytest.raises(InputError, match=message):
        execute(make_experiment(tensors=saved(tmp_path, **arrays), **fields))


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_file_cut_short(tmp_path, suffix):
    path = saved(tmp_path, suffix, q=Q, k=K, v=K)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="not a whole"):
        make_experiment(tensors=path)


@pytest.mark.parametrize("name", ["objects.npz", "object.npy", "plain.pkl", "torch.pt"])
def test_nothing_is_unpickled(tmp_path, name):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "objects.npz", q=np.array(Marker()))
    np.save(tmp_path / "object.npy", np.array(Marker()))
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(Marker()))
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Marker()))
    with pytest.raises(InputError, match=r"pickle|numpy\.savez"):
        make_experiment(tensors=tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_a_small_archive_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_TENSOR_BYTES", 10_000)
    np.savez_compressed(tmp_path / "zeros.npz", q=np.zeros(10_000))
    with pytest.raises(InputError, match="over 10,000 bytes"):
        make_experiment(tensors=tmp_path / "zeros.npz")
