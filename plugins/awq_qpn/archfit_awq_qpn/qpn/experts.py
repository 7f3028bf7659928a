"""The two-stage MoE operator, which writes into buffers that its caller owns."""

from core.cuda.qpn.experts import Experts

__all__ = ["Experts"]
