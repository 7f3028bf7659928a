"""Under torchrun, rank 0 deals with the user, and the other ranks follow it."""

import logging
import os
import signal
from collections.abc import Mapping
from typing import Any

import core


def is_follower(keywords: Mapping[str, Any]) -> bool:
    return bool(keywords["tensor_parallel"] > 1) and os.environ.get("RANK", "0") != "0"


def follow(model: str, keywords: Mapping[str, Any]) -> None:
    """Load this rank's part, and take part in rank 0's replies until that closes its LLM."""
    logging.getLogger("archfit").setLevel(logging.ERROR)
    with core.LLM(model, **keywords) as llm:
        # torchrun signals every rank, and rank 0 needs the others until its replies have ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        llm.follow()
