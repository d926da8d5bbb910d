"""The three samplers, and the protocol by which a loader reads any plan."""
