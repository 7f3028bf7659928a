from support.interpreter import quick_interpreter  # noqa: F401
