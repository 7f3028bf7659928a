import pytest

from core import ops, testing

INT4 = [
    ops.GemmRequest(dtype="float16", max_rows=40, in_features=128, out_features=72, **weights)
    for weights in ({"format": "int4"}, {"format": "int4", "group_size": 32, "zero_points": True})
]
CASES = testing.cases("example.matmul") + testing.cases("example.int4", INT4)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_contract(case):
    case.run()
