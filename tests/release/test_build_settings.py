"""What the build makes of a toolkit, the cards and a jaxlib. Shell scripts stand in for nvcc and nvidia-smi."""

import os
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jax_ops import extend
from jax_ops.core.versions import OLDEST

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
TOOLKITS = {
    "11.8": "35 37 50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    "12.0": "50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    "12.1": "50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    "12.8": "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}


def tool(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def nvcc(path, toolkit):
    """It answers questions, and fails to compile."""
    codes = "".join(f"echo sm_{number}; " for number in TOOLKITS[toolkit].split())
    version = f"echo 'Cuda compilation tools, release {toolkit}, V{toolkit}.88'"
    tool(path, f'case "$1" in --version) {version};; --list-gpu-code) {codes};; *) exit 1;; esac')


@pytest.fixture
def cmake(tmp_path):
    """Runs a script where only the given toolkit and cards exist. Returns whether it passed, and its messages."""

    def run(script, toolkit=None, cards=None, *options, **environment):
        if toolkit:
            nvcc(tmp_path / "nvcc", toolkit)
        if cards is not None:
            answer = "".join(f"echo {card}; " for card in cards.split()) or "echo 'Driver 580.65 is not loaded'; exit 9"
            tool(tmp_path / "nvidia-smi", answer)
        (tmp_path / "script.cmake").write_text(f"cmake_minimum_required(VERSION 3.24)\n{script}\n")
        command = [CMAKE, *options, "-P", "script.cmake"]
        done = subprocess.run(
            command, cwd=tmp_path, env={"PATH": str(tmp_path)} | environment, capture_output=True, text=True
        )
        return done.returncode == 0, " ".join(done.stderr.split())

    return run


PLATFORMS = f"include([[{extend.cmake_dir()}/platforms.cmake]])\n"
PLAN = PLATFORMS + 'jax_ops_plan_cuda()\nmessage("=> ${jax_ops_architectures}")'
ENABLE = PLATFORMS + 'jax_ops_enable_cuda()\nmessage("=> ${jax_ops_has_cuda}")'


@pytest.mark.parametrize(
    ("toolkit", "cards", "expected", "notice"),
    [
        ("13.0", "9.0 9.0", "90", ""),
        ("13.0", "12.0 7.5 8.6", "75;86;120", ""),
        ("12.1", "7.0", "70", ""),
        ("13.0", "7.0 8.0", "80", "leaving out architecture 70: with CUDA 13.0 the oldest is 75"),
        ("12.8", "6.1 8.9", "89", "leaving out architecture 61: with CUDA 12.8 the oldest is 70"),
        ("12.1", "12.0", "90-virtual", "CUDA 12.1 does not know architecture 120, so that gets the PTX of 90"),
        ("13.0", "14.0", "120-virtual", "CUDA 13.0 does not know architecture 140, so that gets the PTX of 120"),
        ("12.8", "10.3", "100", ""),
        ("13.0", None, "75-real;80-real;90-real;100;120-real", ""),
        ("12.8", "", "75-real;80-real;90-real;100;120-real", ""),
        ("12.1", "[N/A]", "75-real;80-real;90", "does not know architecture 100"),
    ],
)
def test_the_cards_get_what_the_toolkit_can_compile(cmake, toolkit, cards, expected, notice):
    passed, messages = cmake(PLAN, toolkit, cards)
    notices, _, chosen = messages.partition("=> ")
    assert (passed, chosen) == (True, expected)
    assert notice in notices and bool(notice) == bool(notices)


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ("80-real;90a-real;90-virtual", "80-real;90-virtual;90a-real"),
        ("50-real;70-real;120", "70-real;120"),
        ("8.0 8.6,9.0", "80;86;90"),
        ("native", "89"),
        ("all-major", "70-real;80-real;90-real;100-real;120"),
        ("all", "70-real;72-real;75-real;80-real;86-real;87-real;89-real;90-real;100-real;101-real;120"),
    ],
)
def test_cudaarchs_comes_before_the_cards(cmake, named, expected):
    assert cmake(PLAN, "12.8", "8.9", CUDAARCHS=named)[1].endswith(f"=> {expected}")


def test_cmakes_own_setting_comes_before_cudaarchs(cmake):
    given = (PLAN, "13.0", "8.9", "-DCMAKE_CUDA_ARCHITECTURES=80")
    assert cmake(*given, CUDAARCHS="75") == (True, "=> 80")
    assert cmake(*given, CUDAARCHS="75", CMAKE_CUDA_ARCHITECTURES="90") == (True, "=> 90")


def test_a_misspelt_architecture_is_an_error(cmake):
    passed, messages = cmake(PLAN, "13.0", CUDAARCHS="sm_90")
    assert not passed and "'sm_90' is not a CUDA architecture" in messages


def test_the_named_nvcc_is_the_one_asked(cmake, tmp_path):
    nvcc(tmp_path / "other", "12.1")
    assert cmake(PLAN, "13.0", "7.0", CUDACXX=f"{tmp_path}/other -allow-unsupported-compiler") == (True, "=> 70")
    assert cmake(PLAN, "13.0", "7.0", f"-DCMAKE_CUDA_COMPILER={tmp_path}/other") == (True, "=> 70")
    assert "no nvcc was found" in cmake(ENABLE, "13.0", CUDACXX="none")[1]


@pytest.mark.parametrize(
    ("toolkit", "cards", "cause"),
    [
        (None, "9.0", "no nvcc was found. Put one of CUDA 12.1 or later on the PATH"),
        ("11.8", "8.0", "nvcc is from CUDA 11.8, which is too old. Put one of CUDA 12.1 or later on the PATH"),
        ("12.0", None, "nvcc is from CUDA 12.0, which is too old"),
        ("12.8", "6.1", "with CUDA 12.8 the kernels need architecture 70 or later, not 61"),
        ("13.0", "7.0", "need architecture 75 or later, not 70. Set CUDAARCHS for a newer GPU (or use CUDA 12"),
    ],
)
def test_what_cannot_be_compiled_gives_a_cpu_build_unless_cuda_was_asked_for(cmake, toolkit, cards, cause):
    passed, messages = cmake(ENABLE, toolkit, cards)
    assert passed and "building only the CPU kernels" in messages and cause in messages and messages.endswith("=> OFF")
    passed, messages = cmake(ENABLE, toolkit, cards, "-DJAX_OPS_CUDA=ON")
    assert not passed and "JAX_OPS_CUDA is on, but" in messages and cause in messages


@pytest.mark.parametrize(
    ("toolkit", "cause"), [("11.8", "nvcc is from CUDA 11.8"), ("13.0", "nvcc cannot compile a test program")]
)
def test_the_kit_says_why_it_cannot_build_cuda(tmp_path, monkeypatch, toolkit, cause):
    nvcc(tmp_path / "nvcc", toolkit)
    (tmp_path / "kernel.cu").touch()
    for name, value in {"CUDACXX": tmp_path / "nvcc", "CMAKE_CUDA_ARCHITECTURES": 90, "CMAKE_ARGS": ""}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(RuntimeError, match=f"^build: all the files are for CUDA, but {cause}"):
        extend.build(cuda=[tmp_path / "kernel.cu"])


@pytest.mark.parametrize(
    ("version", "accepted", "message"),
    [
        (OLDEST, True, f"=> {OLDEST}"),
        ("0.12.0.1", True, "=> 0.12.0.1"),
        ("0.9.2", False, f"needs the headers of jaxlib {OLDEST} or later, got '0.9.2'"),
        (None, False, "is not a jaxlib package"),
    ],
)
def test_any_supported_jaxlib_may_give_the_headers(cmake, tmp_path, version, accepted, message):
    (tmp_path / "include/xla/ffi/api").mkdir(parents=True)
    (tmp_path / "include/xla/ffi/api/ffi.h").touch()
    if version:
        (tmp_path / "version.py").write_text(f'_version = "{version}"\n_minimum_jaxlib_version = "0.1.2"\n')
    script = f'include([[{ROOT}/cmake/jaxlib.cmake]])\nmessage("=> ${{jax_ops_jaxlib_version}}")'
    passed, messages = cmake(script, None, None, f"-DJAX_OPS_JAXLIB_DIR={tmp_path}")
    assert passed == accepted and message in messages


@pytest.mark.parametrize(
    ("python", "expected"),
    [("3.11", f"=={OLDEST}"), ("3.14", f"=={OLDEST}"), ("3.15", "==0.11.1"), ("3.16", ">=0.11.1")],
)
def test_each_python_builds_with_one_jaxlib(python, expected):
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"])
    chosen = [each for each in required if each.name == "jaxlib" and each.marker.evaluate({"python_version": python})]
    assert [str(each.specifier) for each in chosen] == [expected]
