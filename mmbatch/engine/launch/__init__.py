"""The parts of ``engine.launcher``: reading a config, checking it, and swapping stock parts."""
