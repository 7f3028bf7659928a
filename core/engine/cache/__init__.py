"""All state that outlives a step: KV pages, recurrent state, and the prefix cache of both."""
