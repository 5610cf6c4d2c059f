"""Building and loading, and the manual's code exactly as it is written."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib.version
import numpy as np
import pytest

from jax_ops import extend

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/extend.md").read_text()
FILES = dict(
    re.findall(r"Save this[\w ]* as `([\w.]+)`.*?```\w+\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
)


def run_tutorial(script, tmp_path, monkeypatch):
    assert list(FILES) == ["mish.cc", "mish.py", "try_mish.py", "rms_norm.cc", "try_rms_norm.py"]
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    monkeypatch.setenv("PYTHONPATH", str(Path(extend.__file__).parents[2]), prepend=":")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^build: compiling \w+\.cc for the CPU", done.stderr, re.M)
    return done.stdout.splitlines()


def test_the_tutorials_second_op_builds_and_runs(tmp_path, monkeypatch):
    passed, *skipped = run_tutorial("try_rms_norm.py", tmp_path, monkeypatch)
    assert int(passed.split()[0]) >= (22 if jax.default_backend() == "gpu" else 11)
    assert not any(re.match("Skipped (gradients|reference)", line) for line in skipped)


def test_the_tutorials_first_op_builds_and_runs(tmp_path, monkeypatch):
    assert sum(bool(line.strip()) for name in FILES if "mish" in name for line in FILES[name].splitlines()) <= 55
    gradients, passed, *skipped = run_tutorial("try_mish.py", tmp_path, monkeypatch)
    assert f"`{gradients}`" in (ROOT / "docs/tutorial.md").read_text()
    assert int(passed.split()[0]) >= (24 if jax.default_backend() == "gpu" else 12)
    assert all(re.match("Skipped (second order|platforms agree|sharding on cuda)", line) for line in skipped)


def test_the_notebook_has_the_tutorials_kernels():
    cells = json.loads((ROOT / "notebooks/own_op.ipynb").read_text())["cells"]
    assert f"%%writefile mish.cc\n{FILES['mish.cc']}".strip() in ["".join(cell["source"]).strip() for cell in cells]


def test_the_references_handler_builds_and_runs(tmp_path):
    (tmp_path / "row_sums.cc").write_text(re.search(r"```cpp\n(#include.*?)```", REFERENCE, re.S)[1])
    targets = extend.build(cpu=[tmp_path / "row_sums.cc"])["row_sums"]
    op = extend.define_op("row_sums", targets, core_ranks=(1,), out_shapes=lambda x: jax.ShapeDtypeStruct((), x.dtype))
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert op(jax.device_put(x, jax.devices("cpu")[0])).tolist() == [3, 12]


def test_the_references_cmake_is_the_examples():
    quoted = re.search(r"```cmake\n(.*?)```", REFERENCE, re.S)[1]
    assert quoted in (ROOT / "examples/feed_forward/CMakeLists.txt").read_text()


def test_an_edit_is_rebuilt_and_replaces_the_op_in_the_same_process(tmp_path):
    source = tmp_path / "with space" / "constant.cc"
    source.parent.mkdir()
    text = """#include "jax_ops.h"
    struct Constant {
      template <typename T>
      static void Run(const jo::Context&, const jo::Call& call) { *call.Output<T>(0, {}) = VALUE; }
    };
    std::vector<jo::Kernel> jo::Registry() { return {Declare<Constant>("constant", Types<float>())}; }
    """
    source.write_text(text)
    with pytest.raises(RuntimeError, match=r"(?s)^build: compiling failed.*constant\.cc:4.*VALUE"):
        extend.build(cpu=[source])
    ops = []
    for value in ("1", "2"):
        source.write_text(text.replace("VALUE", value))
        targets = extend.build(cpu=[source])["constant"]
        ops.append(extend.define_op("constant", targets, core_ranks=(0,), out_shapes=lambda x: x, replace=True))
    assert [op(jax.device_put(np.float32(0), jax.devices("cpu")[0])) for op in ops] == [1, 2]


def test_load_finds_the_platforms_that_are_there(kernels, probes_folder, tmp_path):
    shutil.copy(*probes_folder.glob("kernels_cpu-*.so"), tmp_path / "mine_cpu.so")
    found = extend.load("mine", [tmp_path / "absent", tmp_path])
    assert {name: list(targets) for name, targets in found.items()} == {
        name: ["cpu"] for name in ("scale", "blend", "echo")
    }
    with pytest.raises(FileNotFoundError, match=r"no yours_cpu\.so or yours_cuda\.so in"):
        extend.load("yours", tmp_path)


def test_load_refuses_a_jaxlib_older_than_the_librarys_headers(kernels, probes_folder, tmp_path, monkeypatch):
    shutil.copy(*probes_folder.glob("kernels_cpu-*.so"), tmp_path / "mine_cpu.so")
    headers = re.search(r"\d[\d.]+", Path(extend.cmake_dir(), "jaxlib_version.cmake").read_text())[0]
    monkeypatch.setattr(jaxlib.version, "__version__", "0.10.1")
    with pytest.raises(ImportError, match=rf"mine_cpu\.so was built against jaxlib {headers} and cannot run on"):
        extend.load("mine", tmp_path)


def test_a_mistyped_name_lists_the_kernels(kernels):
    with pytest.raises(KeyError, match=r"no kernel 'scael'. jo::Registry\(\) declares 'scale', "):
        kernels["scael"]


def test_wrong_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"there is no file .*absent\.cc"):
        extend.build(tmp_path / "absent.cc")
    (tmp_path / "kernel.cu").touch()
    with pytest.raises(ValueError, match="pass it in cuda="):
        extend.build(tmp_path / "kernel.cu")
