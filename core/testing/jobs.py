"""What a child process does to reach a verdict."""

import contextlib

import attrs
import torch

from core.device import Device
from core.device.cap import capped
from core.isolation import Phase, Report
from core.testing.capture import check_capture
from core.testing.exercises import Reach
from core.testing.tactics import check_tactics
from core.testing.trial import SLACK, Trial, offer_for
from core.verification.verdicts import Job


def run_job(
    report: Report, job: Job, device: Device, memory_limit: int | None = None, slack: float = SLACK
) -> None:
    report("looking for the plugin", Phase.OURS)
    offer = attrs.evolve(offer_for(job.backend, job.request), chosen=job.options)
    if job.default_tactics:
        offer = attrs.evolve(offer, tuning="off")
    reach = Reach(rows=job.request.max_rows, sequences=job.max_batch)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        if device.is_gpu:
            report("starting CUDA", Phase.OURS)
            torch.cuda.set_device(device.torch_device)
            torch.cuda.empty_cache()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            stack.enter_context(capped(device, memory_limit))
        trial = Trial(offer, job.request, device, reach, report, slack)
        if job.captured:
            check_capture(trial)
        else:
            trial.check(trial.exercise.calls())
            trial.check_row_counts()
            if offer.backend.tactics and not job.default_tactics:
                check_tactics(trial, offer.tunable(device), job.request)
