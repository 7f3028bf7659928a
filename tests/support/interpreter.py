"""Triton's interpreter spends most of its time on work whose result nobody sees."""

import dataclasses
import functools
import os

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if os.environ.get("TRITON_INTERPRET") != "1":  # the compiler shares some of what is patched
        return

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

    # It works out and checks the same few shapes again for every value.
    block, tensor = interpreter.tl.block_type, interpreter.tl.tensor
    init_block, init_tensor = block.__init__, tensor.__init__
    blocks, tensors = {}, {}

    def block_again(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor_again(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    monkeypatch.setattr(block, "__init__", block_again)
    monkeypatch.setattr(tensor, "__init__", tensor_again)

    # For every operator, it works out anew what its two operands must be turned into.
    semantic = interpreter.interpreter_semantic
    monkeypatch.setattr(semantic, "binary_op_type_checking_impl", _remembering(interpreter))


def _remembering(interpreter):
    """Triton's own function decides once for each pair of types and constants.

    Where it only broadcast the tensors, the same is then done without it. A cast is left to it.
    """
    tensor = interpreter.tl.tensor
    convert = interpreter.interpreter_semantic.binary_op_type_checking_impl
    outcomes = {}

    def key_of(value):
        return (value.type.name, value.handle.data.dtype) if type(value) is tensor else repr(value)

    def is_cast(value, result):
        return type(value) is tensor and value.dtype != result.dtype

    def like(result, value):
        if type(value) is not tensor:  # a constant
            return result
        if value.type.name == result.type.name:
            return value
        data = np.empty_like(result.handle.data, order="C")
        data[...] = value.handle.data
        return tensor(interpreter.TensorHandle(data, result.handle.dtype), result.type)

    def converted(left, right, *options, **keywords):
        key = (key_of(left), key_of(right), options, *keywords.items())
        if outcome := outcomes.get(key):
            return like(outcome[0], left), like(outcome[1], right)
        outcome = convert(left, right, *options, **keywords)
        if not is_cast(left, outcome[0]) and not is_cast(right, outcome[1]):
            outcomes[key] = outcome
        return outcome

    return converted
