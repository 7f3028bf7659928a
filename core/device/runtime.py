"""Whether the installed torch and driver can run on a card, and what to do if not."""

import platform

import torch

from core.device.builds import builds_for, needs_jetson_build, special_build
from core.device.device import Device
from core.device.targets import Target


def obstacle(device: Device, driver_cuda: int) -> str | None:
    """Say why torch cannot run on the device and what to do, or return None if it can.

    `driver_cuda` is the newest major version of CUDA that the driver runs.
    """
    if (problem := _problem(device, driver_cuda)) is None:
        return None
    remedy = _remedy(device, driver_cuda)
    return f"torch {torch.__version__} cannot run on {device}: {problem}. {remedy}"


def _problem(device: Device, driver_cuda: int) -> str | None:
    if torch.version.cuda is None or device.capability is None:
        return "it was built without CUDA"
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    if major > driver_cuda:
        return f"it needs CUDA {major}, and the driver stops at CUDA {driver_cuda}"
    if not torch.cuda.is_available():
        return "it finds no GPU that it can use"
    code = torch.cuda.get_arch_list()
    if needs_jetson_build(device.capability) and (major, minor) < (13, 2):
        runs = device.arch in code  # A Jetson's libraries differ from other cards'.
    else:
        runs = any(Target.of_code(name).reaches(device) for name in code)
    return None if runs else f"it holds code only for {', '.join(code)}"


def _remedy(device: Device, driver_cuda: int) -> str:
    assert device.capability is not None
    if platform.system() == "Windows":  # where the default build has no CUDA
        return "Install a CUDA build of torch from PyTorch's own index, or use WSL."
    builds = builds_for(device.capability, platform.machine())
    if not builds:
        return f"Install {special_build(device.capability)}."
    build = next((build for build in builds if build.cuda <= driver_cuda), builds[0])
    # The reinstall is forced, since the wrong build may still meet the requirement.
    command = f'pip install --force-reinstall "{build.requirement}"'
    if build.cuda > driver_cuda:
        return f"Update the NVIDIA driver to {build.driver} or later, and run: {command}"
    return f"Run: {command}"
