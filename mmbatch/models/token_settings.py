"""The settings by which a classifier uses its tokens, and their form in a checkpoint."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmbatch.errors import InputError, check_choice, check_number

#: The key under which a state dict stores the settings.
SETTINGS_KEY = 'token_settings'
_CLASS_TARGETS = ('label', 'teacher')
_MIX_TOKEN = (False, True, None)


class TokenSettings(NamedTuple):
    """The three arguments of ``TokenLabelClassifier`` that have these names."""

    class_target: str = 'label'
    temperature: float = 4.0
    token_vote: float = 0.0

    def override(
        self, class_target: str | None, temperature: float | None, token_vote: float | None
    ) -> 'TokenSettings':
        """Return a copy in which each argument that is not None replaces the current value."""
        class_target = self.class_target if class_target is None else class_target
        temperature = self.temperature if temperature is None else temperature
        token_vote = self.token_vote if token_vote is None else token_vote
        return TokenSettings(
            check_choice('class_target', class_target, _CLASS_TARGETS),
            check_number('temperature', temperature, 0.01, 100),
            check_number('token_vote', token_vote),
        )


#: The settings of LV-ViT (Jiang et al. 2021).
LV_VIT = TokenSettings('teacher', 1.0, 0.5)


def settings_to_tensor(settings: TokenSettings, mix_token: bool | None) -> Tensor:
    """Encode the settings as a tensor, since weight averaging and safetensors take only tensors."""
    target, mixing = _CLASS_TARGETS.index(settings.class_target), _MIX_TOKEN.index(mix_token)
    return torch.tensor([target, *settings[1:], mixing], dtype=torch.float64, device='cpu')


def settings_from_tensor(record: Tensor | None) -> tuple[TokenSettings, bool | None]:
    """Decode the settings and ``mix_token``. Those that a checkpoint lacks get LV-ViT's values."""
    if record is None:
        return LV_VIT, True
    values = record.tolist() if record.ndim == 1 else []
    if len(values) == 3:
        values.append(_MIX_TOKEN.index(True))
    if len(values) != 4 or values[0] not in (0, 1) or values[3] not in (0, 1, 2):
        raise InputError(
            f"The checkpoint's {SETTINGS_KEY} must be a class target of 0 or 1, a temperature, a "
            f'vote and a mix_token of 0 to 2, but is {record.tolist()!s:.80}.'
        )
    target, temperature, vote, mixing = values
    settings = TokenSettings().override(_CLASS_TARGETS[int(target)], temperature, vote)
    return settings, _MIX_TOKEN[int(mixing)]
