"""From installed plugins to a `Selection`: discovery, judging, the memory plan and the report."""
