"""From a config to a checked Runner."""
