"""archfit's backends inside other libraries."""
