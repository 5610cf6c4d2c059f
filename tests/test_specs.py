"""No op escapes the shared tests. `test_contract.py` checks that the specs' cases also reach every kernel."""

import inspect

import jax_ops as jo
from tests.specs import ROOT, SPECS

NOT_OPS = {"export_checks", "register_with_flax", "export_program", "kernels", "load_program", "options", "run_program"}
NOT_OPS |= {"pad_ragged", "to_coco"}  # they run on the host
COLLECTIVES = {"send_recv"}  # they run only on a mesh, and have their own tests


def test_every_public_op_has_one_spec():
    functions = {name for name in jo.__all__ if inspect.isfunction(getattr(jo, name))}
    assert set(SPECS) == functions - NOT_OPS - COLLECTIVES
    assert len(list(ROOT.glob("tests/**/spec_*.py"))) == len(SPECS)


def test_every_op_with_a_case_has_a_large_call():
    assert {op for op, spec in SPECS.items() if spec.large} == {op for op, spec in SPECS.items() if spec.cases}


def test_every_op_with_a_kernel_has_paths_for_the_sanitizers():
    assert not [op for op, spec in SPECS.items() if any(case.kernels for case in spec.cases) and not spec.paths]


def test_no_two_cases_share_a_name():
    """A saved program goes by its case's name."""
    names = [case.name for spec in SPECS.values() for case in spec.cases]
    assert len(set(names)) == len(names)
