"""Configs and weights, read into records that no longer show who wrote them."""
