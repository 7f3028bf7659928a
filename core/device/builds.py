"""Which published build of torch runs on which card and driver.

`make install` runs this file before anything is installed, so it imports only the standard
library. It then prints the requirement for this machine's GPUs, if there is one.
"""

import platform
import subprocess
from typing import NamedTuple

Capability = tuple[int, int]


class TorchBuild(NamedTuple):
    requirement: str
    cuda: int
    """CUDA's major version, which the driver must support too."""

    driver: int
    oldest: Capability

    def __str__(self) -> str:
        return f"{self.requirement} (CUDA {self.cuda}), NVIDIA driver {self.driver} or later"


CUDA_13 = TorchBuild("torch>=2.11", cuda=13, driver=580, oldest=(7, 5))
CUDA_12 = TorchBuild("torch==2.10.*", cuda=12, driver=525, oldest=(7, 0))
"""The last default build with code for Volta. On Arm, that release has no CUDA at all."""

TRITON_3_8 = CUDA_13._replace(requirement="torch>=2.14")
"""The first build that brings Triton 3.8."""

_JETSONS = {(7, 2), (8, 7)}  # Xavier and Orin; from Thor on, the Arm server builds run


def needs_jetson_build(capability: Capability) -> bool:
    return capability in _JETSONS


def has_tcgen05(capability: Capability) -> bool:
    """Whether a GPU has tcgen05 tensor cores, on which `tl.dot` races before Triton 3.8.

    See triton-lang/triton#9871 and #10590. Data-centre Blackwell and Thor have them, and RTX cards
    and the GB10 do not.
    """
    return capability[0] in (10, 11)


def builds_for(capability: Capability, machine: str = "x86_64") -> list[TorchBuild]:
    """Return the builds for a GPU that a plain pip command installs, the newest first."""
    newest = TRITON_3_8 if has_tcgen05(capability) else CUDA_13
    builds = [newest, CUDA_12] if machine == "x86_64" else [newest]
    return [b for b in builds if capability >= b.oldest and not needs_jetson_build(capability)]


def special_build(capability: Capability) -> str:
    """Say what to install for a GPU that none of the published builds supports."""
    if needs_jetson_build(capability):
        return "NVIDIA's torch for this JetPack, or a build for CUDA 13.2 or later"
    return "a torch that was built for sm_{}{}, such as one for CUDA 12.6".format(*capability)


def requirement_for(listing: str, machine: str) -> str:
    """Return the torch for the oldest GPU in nvidia-smi's lines of "capability, driver version"."""
    try:
        cards = [[field.split(".") for field in line.split(",")] for line in listing.splitlines()]
        capability, driver = min(((int(cc[0]), int(cc[1])), int(v[0])) for cc, v in cards)
    except (ValueError, IndexError):  # no GPU, or "[N/A]"
        return ""
    return next((b.requirement for b in builds_for(capability, machine) if driver >= b.driver), "")


def _list_gpus() -> str:
    command = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


if __name__ == "__main__":
    print(requirement_for(_list_gpus(), platform.machine()))
