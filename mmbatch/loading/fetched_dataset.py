"""The dataset that a planned loader's workers read."""

from itertools import count
from numbers import Integral
from typing import Any

from mmbatch.errors import InputError
from mmbatch.hosts.wrappers import holders
from mmbatch.loading.damage import damaged_file, stand_ins
from mmbatch.loading.planned_dataset import PlannedDataset
from mmbatch.loading.seeding import OwnGenerators
from mmbatch.plan.hashing import make_key
from mmbatch.samplers.planned_batch import PlannedBatch
from mmbatch.step import SampleContext

#: What a worker tells of a batch, as the fields of its ``Handover``.
Report = dict[str, Any]


class FetchedDataset(PlannedDataset):
    """Leaves the generators seeded for the collate function, and the scale to the caller.

    Args:
        skips: Whether another sample takes the place of one whose file is damaged.
    """

    _skips: bool
    _damaged: list[str]

    def __init__(self, planned: PlannedDataset, skips: bool) -> None:
        super().__init__(planned.dataset, planned.model_resizes)
        is_test = any(getattr(part, 'test_mode', False) for part in holders(self.dataset))
        vars(self).update(_skips=skips and not is_test, _damaged=[])

    def __getitems__(self, indices: Any) -> tuple[Report, PlannedBatch]:
        self._damaged.clear()
        samples, scale_owed = self.load(indices)
        return {'scale_owed': scale_owed, 'damaged': tuple(self._damaged)}, samples

    def _load_seeded(self, context: SampleContext, key: int, own: list[OwnGenerators]) -> object:
        first, others = context.index, None
        for attempt in count(1):
            try:
                return super()._load_seeded(context, key, own)
            except Exception as error:
                may_skip = self._skips and isinstance(first, Integral)
                if not may_skip or (path := damaged_file(error)) is None:
                    raise
            self._damaged.append(path)
            others = others or stand_ins(self, self.partners, context.epoch, first, key)
            if (index := next(others, None)) is None:
                break
            context.index, key = index, make_key(key, attempt)
        raise InputError(
            f"{path} can't be decoded, and nor can any other file of its source that was tried. "
            'Check how the source was copied or unpacked.'
        )
