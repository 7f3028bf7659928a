"""The profiles, and the names that they go by."""

import pytest

import core
from core.device import PROFILES, resolve_device
from core.device.names import find_profile


def test_the_profiles(archfit):
    heading, _, *rows = archfit("devices")[1].splitlines()
    assert [row.split()[0] for row in rows] == list(PROFILES)
    assert {row.index("NVIDIA") for row in rows} == {heading.index("device")}
    assert [row.split()[0] for row in rows if "unified" in row] == ["gb10", "orin", "thor"]


def test_every_profile_goes_by_its_key_and_by_its_devices_name():
    for key, device in PROFILES.items():
        assert find_profile(key) is find_profile(device.name) is device


@pytest.mark.parametrize(
    ("profile", "names"),
    {
        "rtx3060": ["RTX 3060", "rtx-3060", "3060", "rtx3060-12gb", " RTX_3060 12G"],
        "rtx3060-8gb": ["3060 8GB", "rtx30608gb"],
        "rtx4060ti": ["NVIDIA GeForce RTX 4060 Ti", "4060ti 16 GB"],
        "gb10": ["dgx-spark", "DGX Spark", "NVIDIA DGX Spark 128 GB"],
        "v100": ["V100", "v100-32gb", "Tesla V100-SXM3-32GB"],
        "v100-16gb": ["V100 16 GB", "Tesla V100-SXM2-16GB", "Tesla V100-PCIE-16GB"],
        "t4": ["Tesla T4", "t4-16gb"],
        "l4": ["NVIDIA L4", "L4 24GB"],
        "a100": ["a100-80gb", "NVIDIA A100-SXM4-80GB", "A100-SXM-80GB"],
        "h100": ["NVIDIA H100 80GB HBM3"],
    }.items(),
)
def test_a_card_by_the_names_that_people_type(profile, names):
    for name in names:
        assert resolve_device(name) == (PROFILES[profile], []), name


@pytest.mark.parametrize(
    ("name", "nearest"),
    {
        "RTX 3060 Ti": "rtx3060",
        "4070 Ti": "rtx4070",
        "4080 Super": "rtx4080",
        "RTX 4060": "rtx4060ti",
        "RTX 4090 Laptop GPU": "rtx4090",
        "rtx3070": "rtx3060, rtx3060-8gb, rtx3090",
        "rtx3060-6gb": "rtx3060, rtx3060-8gb",
        "RTX 2080 Ti 22GB": "rtx2080ti",
        "A10G": "a10",
        "L40": "l40s",
        "A100 40GB": "a100",
        "H100 PCIe": "h100",
        "H100 94GB": "h100",
        "Tesla V100S-PCIE-32GB": "v100",
        "Jetson Orin Nano": "orin",
        "dgx-sprak": "gb10",
    }.items(),
)
def test_another_card_is_an_error_that_suggests_the_nearest(name, nearest):
    with pytest.raises(core.ArchfitError, match=f"not '{name}'. The nearest: {nearest}[,.]"):
        resolve_device(name)


@pytest.mark.parametrize("name", ["", "gpu", "NVIDIA", "mps"])
def test_a_name_like_no_cards_says_where_to_look(name):
    with pytest.raises(core.ArchfitError, match=f"'{name}'. `archfit devices` lists .* --dump"):
        resolve_device(name)


def test_a_plan_shows_the_size_of_a_card_that_has_two(archfit, hybrid):
    assert "RTX 3060 12 GB (sm_86)" in archfit("plan", hybrid, "--device", "3060")[1]
