"""How a classifier learns from label maps and predicts with its tokens, and the record of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmbatch.errors import InputError, check_choice, check_number

#: The record's key in a state dict.
RECORD = 'token_settings'
_CLASS_TARGETS = ('label', 'teacher')


class TokenSettings(NamedTuple):
    """``TokenLabelClassifier``'s three arguments of these names."""

    class_target: str = 'label'
    temperature: float = 4.0
    token_vote: float = 0.0

    def overridden(
        self, class_target: str | None, temperature: float | None, token_vote: float | None
    ) -> 'TokenSettings':
        """These settings, with those that are not None in their places."""
        given = zip(self, (class_target, temperature, token_vote), strict=True)
        target, heat, vote = (own if new is None else new for own, new in given)
        return TokenSettings(
            check_choice('class_target', target, _CLASS_TARGETS),
            check_number('temperature', heat, 0.01, 100),
            check_number('token_vote', vote),
        )

    def record(self) -> Tensor:
        """As a tensor, which is all that weight averaging and safetensors take."""
        values = _CLASS_TARGETS.index(self.class_target), self.temperature, self.token_vote
        return torch.tensor(values, dtype=torch.float64, device='cpu')

    @classmethod
    def from_record(cls, record: Tensor | None) -> 'TokenSettings':
        """Weights without a record were trained with LV-ViT's settings."""
        if record is None:
            return LV_VIT
        if record.shape != (3,) or float(record[0]) not in (0, 1):
            raise InputError(
                f"The checkpoint's {RECORD} must be a class target of 0 or 1, a temperature and a "
                f'vote, but is {record.tolist()!s:.80}.'
            )
        target, temperature, vote = record.tolist()
        return cls().overridden(_CLASS_TARGETS[int(target)], temperature, vote)


#: Those of Jiang et al. 2021.
LV_VIT = TokenSettings('teacher', 1.0, 0.5)
