"""Speculative decoding: two drafters, one verifier, and the choice of how many drafts to make."""
