"""What a device is, which one is here, and which compile targets reach it."""

from core.device.detect import resolve_device
from core.device.device import Device
from core.device.targets import Target

__all__ = ["Device", "Target", "resolve_device"]
