"""`archfit serve`: an LLM behind OpenAI's and Anthropic's HTTP protocols."""
