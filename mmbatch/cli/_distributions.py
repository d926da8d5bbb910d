"""What pip has installed, read from its records. None of it is imported."""

import re
from collections import defaultdict
from importlib import metadata


def release_of(distribution: str) -> str | None:
    """The installed version's numbers, such as 2.1.0 for 2.1.0+cpu and for 2.1.0.post17."""
    found = next(iter(metadata.distributions(name=distribution)), None)
    numbers = found and re.match(r'\d+(\.\d+)*', found.version or '')
    return numbers[0] if numbers else None


def shared_modules() -> dict[str, dict[str, str]]:
    """Each of OpenMMLab's modules that several distributions wrote, with their versions by name.

    pip lets a fork and its original write over each other, as their names differ.
    """
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    homes: dict[str, str] = {}
    for found in metadata.distributions():
        record, folder = found.read_text('RECORD') or '', str(found.locate_file(''))
        for module in re.findall(r'^(mm\w+)/__init__\.py,', record, re.MULTILINE):
            if homes.setdefault(module, folder) == folder:  # The first on the path is imported.
                name = re.sub(r'[_.]', '-', found.metadata['Name']).lower()
                owners[module][name] = found.version
    return {module: names for module, names in owners.items() if len(names) > 1}
