"""Configs, weights and tokenizers, read into records that no longer show who wrote them."""
