"""`make test` compiles each code path for one architecture, and `make test-all` for every one."""

import os

EVERY = os.environ.get("EVERY_ARCHITECTURE") == "1"


def compiled_on(**requests):
    """For the kit's `compiled`: by profile, the requests that take a path of their own there.

    With `make test-all`, every profile gets all of them.
    """
    if EVERY:
        return list(dict.fromkeys(request for listed in requests.values() for request in listed))
    return requests


def repeats(*parameters):
    """Those that compile a path again for another architecture, which `make test` leaves out."""
    return parameters if EVERY else ()
