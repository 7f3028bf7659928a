"""What a device is, which one is here, and which compile targets reach it."""

from core.device.device import Device
from core.device.profiles import PROFILES
from core.device.resolve import DeviceLike, resolve_device
from core.device.targets import Target

__all__ = ["PROFILES", "Device", "DeviceLike", "Target", "resolve_device"]
