"""How a classifier learns from label maps and predicts with its tokens, and the record of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmbatch.errors import InputError, check_choice, check_number

#: The record's key in a state dict.
RECORD = 'token_settings'
_CLASS_TARGETS = ('label', 'teacher')
_MIX_TOKEN = (False, True, None)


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


#: Those of Jiang et al. 2021.
LV_VIT = TokenSettings('teacher', 1.0, 0.5)


def make_record(settings: TokenSettings, mix_token: bool | None) -> Tensor:
    """As a tensor, which is all that weight averaging and safetensors take."""
    target, mixing = _CLASS_TARGETS.index(settings.class_target), _MIX_TOKEN.index(mix_token)
    return torch.tensor([target, *settings[1:], mixing], dtype=torch.float64, device='cpu')


def read_record(record: Tensor | None) -> tuple[TokenSettings, bool | None]:
    """The settings and ``mix_token``. What a record lacks was as in LV-ViT."""
    if record is None:
        return LV_VIT, True
    values = record.tolist() if record.ndim == 1 else []
    if len(values) == 3:
        values.append(_MIX_TOKEN.index(True))
    if len(values) != 4 or values[0] not in (0, 1) or values[3] not in (0, 1, 2):
        raise InputError(
            f"The checkpoint's {RECORD} must be a class target of 0 or 1, a temperature, a vote "
            f'and a mix_token of 0 to 2, but is {record.tolist()!s:.80}.'
        )
    target, temperature, vote, mixing = values
    settings = TokenSettings().overridden(_CLASS_TARGETS[int(target)], temperature, vote)
    return settings, _MIX_TOKEN[int(mixing)]
