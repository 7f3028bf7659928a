"""Cards by name, to plan for without having them.

Memory is what CUDA reports on Linux, which is less than nvidia-smi's or Windows' figure and varies
with the driver. So that a plan which fits does load, no figure is above the lowest found in
published printouts. Shared memory is from NVIDIA's tables per compute capability.

Of a card that is sold in two sizes, the larger has the bare name and the smaller adds its size.
No printout was found for the 8 GB RTX 3060 and 5060 Ti, so theirs are below those of other 8 GB
cards of the same architecture.
"""

from core.device.device import Device
from core.units import MiB

_SHARED_KIB = {
    (7, 0): 96,
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 7): 163,
    (8, 9): 99,
    (9, 0): 227,
    (10, 0): 227,
    (10, 3): 227,
    (11, 0): 227,
    (12, 0): 99,
    (12, 1): 99,
}


def _card(
    name: str, capability: tuple[int, int], mib: int, multiprocessors: int, unified: bool = False
) -> Device:
    return Device(
        name=f"NVIDIA {name}",
        capability=capability,
        total_bytes=mib * MiB,
        multiprocessors=multiprocessors,
        shared_memory=_SHARED_KIB[capability] * 1024,
        unified_memory=unified,
    )


PROFILES = {
    "v100": _card("V100 32 GB", (7, 0), 32_494, 80),
    "v100-16gb": _card("V100 16 GB", (7, 0), 16_112, 80),
    "t4": _card("T4", (7, 5), 14_912, 40),
    "rtx2080ti": _card("RTX 2080 Ti", (7, 5), 10_808, 68),
    "a100": _card("A100 80 GB", (8, 0), 81_034, 108),
    "a10": _card("A10", (8, 6), 22_500, 72),
    "rtx3060": _card("RTX 3060 12 GB", (8, 6), 11_888, 28),
    "rtx3060-8gb": _card("RTX 3060 8 GB", (8, 6), 7_790, 28),
    "rtx3090": _card("RTX 3090", (8, 6), 24_038, 82),
    "rtx4060ti": _card("RTX 4060 Ti 16 GB", (8, 9), 15_904, 34),
    "rtx4060ti-8gb": _card("RTX 4060 Ti 8 GB", (8, 9), 7_776, 34),
    "rtx4070": _card("RTX 4070", (8, 9), 11_832, 46),
    "rtx4080": _card("RTX 4080", (8, 9), 15_904, 76),
    "rtx4090": _card("RTX 4090", (8, 9), 24_048, 128),
    "l4": _card("L4", (8, 9), 22_470, 58),
    "l40s": _card("L40S", (8, 9), 45_450, 142),
    "h100": _card("H100", (9, 0), 80_993, 132),
    "h200": _card("H200", (9, 0), 143_068, 132),
    "gh200": _card("GH200 96 GB", (9, 0), 96_768, 132),  # coherent with its host, but not one pool
    "b200": _card("B200", (10, 0), 182_615, 148),
    "b300": _card("B300", (10, 3), 274_099, 148),
    "rtx5060ti": _card("RTX 5060 Ti 16 GB", (12, 0), 15_808, 36),
    "rtx5060ti-8gb": _card("RTX 5060 Ti 8 GB", (12, 0), 7_672, 36),
    "rtx5070": _card("RTX 5070", (12, 0), 11_760, 48),
    "rtx5070ti": _card("RTX 5070 Ti", (12, 0), 15_808, 70),
    "rtx5080": _card("RTX 5080", (12, 0), 15_808, 84),
    "rtx5090": _card("RTX 5090", (12, 0), 32_086, 170),
    "rtxpro6000": _card("RTX PRO 6000 Blackwell", (12, 0), 97_244, 188),
    "gb10": _card("GB10", (12, 1), 122_502, 48, unified=True),
    "orin": _card("Jetson AGX Orin 64 GB", (8, 7), 62_000, 16, unified=True),
    "thor": _card("Jetson AGX Thor", (11, 0), 125_748, 20, unified=True),
}
