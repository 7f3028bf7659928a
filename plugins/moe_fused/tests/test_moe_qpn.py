"""The kit's cases for `moe_fused.qpn`. Core's tests have the details of QPN in every format."""

import pytest

from core import testing
from support.architectures import compiled_on
from support.qpn import MIXTURES
from support.rig import needs_nvrtc

pytestmark = needs_nvrtc

REQUESTS = [MIXTURES[name] for name in ("dense", "fp8", "fp8_block", "mxfp4", "nvfp4")]
CASES = testing.cases("moe_fused.qpn", REQUESTS, compiled=compiled_on(t4=REQUESTS[-1:]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_contract(case):
    case.run()
