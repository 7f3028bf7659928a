"""Using an LLM from another process, whose Python then never holds the engine's GIL."""
