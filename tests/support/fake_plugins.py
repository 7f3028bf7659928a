"""Plugins of the tests' own making, laid out on sys.path as pip would install them."""

import itertools

_serial = itertools.count()

HEADER = """
import core

ARCHFIT_API = 1

def product(request, weights, device):
    assert not (request.norm or request.bias or request.swiglu or request.residual or weights.bias)
    return lambda x, residual=None: x @ weights.weight.values.T

def backend(name="fast", **changes):
    declared = dict(
        build=product, priority=1000, targets=["cpu", "sm_70"], capturable=True,
        dtypes=["float32", "bfloat16", "float16"], tested_on=["cpu", "sm_90"],
    )
    return core.Backend(name=name, **declared | changes)
"""


def offering(*backends, hook="gemm_backends"):
    """The source of a plugin with these `backend(...)` expressions."""
    return f"{HEADER}\n@core.hookimpl\ndef {hook}():\n    return [{', '.join(backends)}]\n"


def install(site, name, source, project=None):
    module, project = f"fake_plugin_{next(_serial)}", project or f"fake_{name}"
    info = site / f"{project}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[archfit.backends]\n{name} = {module}\n")
    (site / f"{module}.py").write_text(source)
