"""The kit's cases for `nvfp4.qpn`. Core's tests have the details of QPN in every format."""

import pytest

from core import testing
from support.architectures import compiled_on
from support.qpn import GEMMS
from support.rig import needs_nvrtc

pytestmark = needs_nvrtc

REQUESTS = [GEMMS[name] for name in ("mxfp4", "nvfp4")]
CASES = testing.cases("nvfp4.qpn", REQUESTS, compiled=compiled_on(t4=REQUESTS[-1:]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_contract(case):
    case.run()
