"""Triton's interpreter spends a third of its time or more on work whose result nobody sees."""

import dataclasses
import functools

import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    # It repeats all int32 arithmetic in int64, for an assertion that only `debug` turns on.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It builds its table of dtypes anew for every look-up.
    look_up = interpreter._get_np_dtype
    known = functools.cache(look_up)
    monkeypatch.setattr(
        interpreter, "_get_np_dtype", lambda t: look_up(t) if t.scalar.is_ptr() else known(t.scalar)
    )

    # It patches the language again at every call of a helper, though a patch lasts for the launch.
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
