"""RoIAlign and its back ends."""
