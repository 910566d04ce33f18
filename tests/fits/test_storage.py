"""`save` and `load`. `stored/` keeps files of every version, with what they showed."""

import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optsolve as ox

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")

STORED = Path(__file__).parent / "stored"
RNG, T = np.random.default_rng(0), np.arange(5.0)
Y = RNG.normal(3, 1, (8, 1)) + np.outer(RNG.normal(1, 0.5, 8), T)
Y = Y + RNG.normal(0, 0.2, Y.shape)
P0 = {"a": 1.0, "β/h": 1.0}


def line(t, p):
    return p["a"] + p["β/h"] * t


def _with_a_failure(fit, y):
    return jax.jit(jax.vmap(fit))(np.stack([y, y + 1, y * np.nan]))


KINDS = {
    "solution": lambda y: ox.least_squares(
        lambda p, y: line(T, p) - y[0], ox.LevenbergMarquardt(), P0, y, throw=False
    ),
    "curve": lambda y: ox.curve_fit(
        line, T, y[0], P0, interval="profile", bounds=(0, None), throw=False
    ),
    "censored": lambda y: ox.curve_fit(line, T, y[0], P0, below=T == 0, throw=False),
    "likelihood": lambda y: ox.likelihood_fit(
        lambda p, y: -((line(T, p) - y) ** 2), P0, y, throw=False
    ),
    "global": lambda y: ox.global_fit(line, T, y, P0, shared={"a": True}, throw=False),
    "mixed": lambda y: ox.mixed_fit(
        line, T, y, P0, random=P0, correlated=True, throw=False
    ),
}
_SHOW = """
import sys, jax, optsolve
jax.config.update("jax_enable_x64", True)
for path in sys.argv[1:]:
    result = optsolve.load(path)
    print(optsolve.summary(result), result.to_frame().to_csv(), sep="\\n")
"""


@pytest.mark.slow
def test_each_kind_shows_the_same_in_a_new_process(tmp_path):
    batches = [_with_a_failure(fit, Y) for fit in KINDS.values()]
    results = [*batches, *(batch[0] for batch in batches)]
    paths = [tmp_path / f"{i}.npz" for i in range(len(results))]
    for path, result in zip(paths, results, strict=True):
        ox.save(path, result)
    command = [sys.executable, "-X", "utf8", "-c", _SHOW, *paths]
    shown = subprocess.run(command, capture_output=True, encoding="utf8")
    expected = [f"{ox.summary(x)}\n{x.to_frame().to_csv()}\n" for x in results]
    assert shown.stdout == "".join(expected), shown.stderr


@pytest.mark.parametrize("path", sorted(STORED.glob("*.npz")), ids=lambda x: x.stem)
def test_every_version_opens_whole(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    result = ox.load(path)
    frame = result.to_frame()
    for name, column in expected.items():
        assert frame[name].tolist() == pytest.approx(column, nan_ok=True)
    with jax.enable_x64(False):
        assert_array_equal(ox.load(path).value["a"], result.value["a"], strict=True)


def test_a_loaded_population_simulates_and_forecasts():
    fit = ox.load(STORED / "1_mixed.npz")
    own = ox.fit_individuals(line, T, Y, fit)
    assert_allclose(own.value["a"], fit.value["a"] + fit.effects["a"], 1e-6)
    assert repr(own[0]).startswith("Fit(successful, value=")


class Params(eqx.Module):
    size: jax.Array
    link: object


def test_a_pytree_of_ones_own_needs_like(tmp_path):
    p0 = Params(jnp.float32(1), jnp.exp)
    fit = ox.curve_fit(lambda t, p: p.link(p.size) * t, T, Y[0], p0)
    ox.save(tmp_path / "fit", fit)
    with pytest.raises(ValueError, match="Pass `like=`"):
        ox.load(tmp_path / "fit")
    loaded = ox.load(tmp_path / "fit", like=p0)
    assert eqx.tree_equal((loaded.value, loaded.stderr), (fit.value, fit.stderr))


def test_a_cut_foreign_or_newer_file_is_refused(tmp_path):
    path, whole = tmp_path / "fit.npz", (STORED / "1_curve.npz").read_bytes()
    flipped = whole[:300] + bytes([whole[300] ^ 1]) + whole[301:]
    for content in (b"", b"a,b\n", whole[: len(whole) // 2], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole file"):
            ox.load(path)
    for arrays in ({"x": T}, {"header": np.array([{}], object)}):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match="not a whole file"):
            ox.load(path)
    np.savez(path, header=json.dumps({"format": "optsolve", "version": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        ox.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    fit, path = ox.load(STORED / "1_curve.npz"), tmp_path / "fit.npz"
    ox.save(path, fit)
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        ox.save(path, fit)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    path = tmp_path / "fit.npz"
    path.touch(0o600)
    ox.save(path, ox.load(STORED / "1_curve.npz"))
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["absent/fit.npz", "folder"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError) as caught:
        ox.save(tmp_path / name, ox.load(STORED / "1_curve.npz"))
    assert caught.value.filename == str(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
