"""Whether a CUDA library can run on a GPU, with stand-ins for the library's record, the device and the driver."""

import ctypes
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops import __main__ as main
from jax_ops.core import builds, compat, implementation, library

WHEEL = "75-real 80-real 90-real 100 120-real"


def card(capability):
    return SimpleNamespace(compute_capability=capability, device_kind="Card")


@pytest.fixture
def install(monkeypatch):
    """Pretends that our CUDA library is there. Returns a list that grows whenever the driver is asked."""

    def pretend(architectures, toolkit="13.0.88", driver=13000):
        asked = []

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
        def get_version(version):
            asked.append(True)
            version[0] = driver
            return 0

        def open_library(name):
            if name != "libcuda.so.1" or driver is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=get_version)

        monkeypatch.setattr(ctypes, "CDLL", open_library)
        monkeypatch.setattr(library, "_failures", {})
        monkeypatch.setitem(library._builds, "cuda", builds.Build("0.10.2", f"CUDA {toolkit}", architectures))
        builds._why_unusable.cache_clear()
        return asked

    yield pretend
    builds._why_unusable.cache_clear()


@pytest.mark.parametrize(
    ("architectures", "runs", "does_not"),
    [
        (WHEEL, "7.5 8.0 8.6 8.9 9.0 10.0 10.3 11.0 12.0 12.1 14.0", "7.0"),
        ("90", "9.0 10.0 12.0", "7.5 8.9"),
        ("86-real", "8.6 8.9", "8.0 9.0"),
        ("80-virtual", "8.0 12.0", "7.5"),
        ("90a", "9.0", "10.0"),
        ("100a 120f", "10.0 12.0 12.1", "10.3 13.0"),
    ],
)
def test_machine_code_serves_its_major_version_and_ptx_every_later_card(install, architectures, runs, does_not):
    install(architectures)
    reasons = {each: library.why_missing("nms", "cuda", [card(each)]) for each in f"{runs} {does_not}".split()}
    assert [each for each, reason in reasons.items() if reason is None] == runs.split()
    for each in does_not.split():
        cause = f"The Card has compute capability {each}, and the build is for architectures {architectures}"
        assert f"{cause}: rebuild from source with CUDAARCHS={each.replace('.', '')}" in reasons[each]


@pytest.mark.parametrize(
    ("architectures", "toolkit", "driver", "capability", "message"),
    [
        ("70", "12.9.86", 12090, "6.1", "compute capability 6.1, and the kernels need 7.0: use a newer GPU."),
        (WHEEL, "13.0.88", 13000, "7.0", "CUDAARCHS=70 and the nvcc of CUDA 12."),
        ("90", "13.0.88", 12080, "9.0", "driver runs CUDA 12.8, and the build is from CUDA 13.0: update the driver"),
        ("90", "12.1.105", 12000, "9.0", "driver runs CUDA 12.0, and the kernels need 12.1: update the driver."),
        ("90", "13.0.88", 11080, "9.0", "driver runs CUDA 11.8, and the kernels need 13.0: update the driver."),
        ("80", "12.9.86", 12020, "9.0", "only the PTX of CUDA 12.9: update the driver, or rebuild from source with"),
    ],
)
def test_the_cause_and_the_cure_are_named(install, architectures, toolkit, driver, capability, message):
    install(architectures, toolkit, driver)
    assert message in library.why_missing("nms", "cuda", [card(capability)])


@pytest.mark.parametrize(
    ("architectures", "toolkit", "driver"),
    [("90", "12.9.86", 12020), ("90", "13.1.80", 13000), ("80", "12.1.105", 12010), ("80", "12.9.86", 13000)],
)
def test_a_driver_need_not_match_the_toolkit(install, architectures, toolkit, driver):
    install(architectures, toolkit, driver)
    assert library.why_missing("nms", "cuda", [card("9.0")]) is None


@pytest.mark.parametrize(
    ("architectures", "driver", "devices"),
    [
        ("native", 13000, [card("7.5")]),
        ("", 13000, [card("7.5")]),
        ("90", None, [card("9.0")]),
        ("90", 0, [card("9.0")]),
        ("90", 13000, [card("unknown")]),
        ("90", 13000, [SimpleNamespace(device_kind="cpu")]),
        ("90", 13000, []),
    ],
)
def test_in_doubt_the_kernel_is_tried(install, architectures, driver, devices):
    install(architectures, driver=driver)
    assert library.why_missing("nms", "cuda", devices) is None


def test_one_card_of_several_decides_and_the_driver_is_asked_once(install):
    asked = install("90")
    for kernel in ("nms", "box_iou"):
        assert "capability 8.0" in library.why_missing(kernel, "cuda", [card("9.0"), card("9.0"), card("8.0")])
    assert len(asked) == 1


@pytest.mark.kernels
def test_a_card_without_code_gets_the_plain_form(install, monkeypatch):
    def lower(capability):
        monkeypatch.setattr(compat, "lowering_devices", lambda _: [card(capability)])
        boxes = np.zeros((3, 4), np.float32)
        return jax.jit(lambda x: jo.box_iou(x, x)).trace(boxes).lower(lowering_platforms=("cuda",)).as_text()

    install("90")
    monkeypatch.setattr(implementation, "_warned", set())
    with pytest.warns(RuntimeWarning, match=r"box_iou: .* compute capability 7\.5.*CUDAARCHS=75\. Until then"):
        assert "jax_ops_box_iou" not in lower("7.5")
    with jo.options(implementation="kernel"), pytest.raises(NotImplementedError, match="CUDAARCHS=75"):
        lower("7.5")
    assert "jax_ops_box_iou" in lower("9.0")


def test_an_outside_kernel_is_judged_by_its_own_library(install, monkeypatch):
    install("75")
    monkeypatch.setitem(library._builds_of_handlers, 1, builds.Build("0.10.2", "CUDA 13.0.88", "90"))
    for name, address in {"recorded": 1, "capsule": 2}.items():
        monkeypatch.setitem(library._outside, f"extend.{name}", {"cuda": (address, ())})
    reason = library.why_missing("extend.recorded", "cuda", [card("7.5")])
    assert reason.startswith("the cuda kernel for recorded cannot run here. The Card has compute capability 7.5")
    assert library.why_missing("extend.recorded", "cuda", [card("9.0")]) is None
    assert library.why_missing("extend.capsule", "cuda", [card("7.5")]) is None


@pytest.mark.parametrize(("capability", "end"), [("9.0", ""), ("7.5", ". They cannot run here. The Card has")])
def test_the_module_says_so(install, monkeypatch, capsys, capability, end):
    install("80-real 90")
    monkeypatch.setattr(jax, "local_devices", lambda: [card(capability)])
    main._main()
    cpu, cuda = (line for line in capsys.readouterr().out.splitlines() if " kernels: " in line)
    assert "cannot" not in cpu and ("cannot" in cuda) == bool(end)
    assert cuda.startswith(f"cuda kernels: CUDA 13.0.88 for 80-real 90, with the headers of jaxlib 0.10.2{end}")
