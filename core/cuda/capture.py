"""Keeping one thread from breaking another's CUDA graph capture."""

import threading

CAPTURE_LOCK = threading.RLock()
"""Held while capturing, and for what would break a capture, such as waiting for the device."""
