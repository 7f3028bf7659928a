"""One module for each protocol: its requests, its replies and its streams."""
