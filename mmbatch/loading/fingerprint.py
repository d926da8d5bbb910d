"""Tells a dataset from one that has been replaced or reordered. Its folder may move."""

import hashlib
import os
from collections.abc import Sized

from mmbatch.hosts.wrappers import holders, spread_infos
from mmbatch.samplers.state import Fingerprint

# Stored fingerprints depend on this number.
_FILES_CHECKED = 64


def dataset_fingerprint(dataset: Sized) -> Fingerprint:
    hashed = hashlib.sha256()
    for holder in holders(dataset):
        for info in spread_infos(holder, _FILES_CHECKED):
            hashed.update(os.fsencode(os.path.basename(str(info.get('img_path', '')))))
    return {'dataset size': len(dataset), 'file names': hashed.hexdigest()[:16]}
