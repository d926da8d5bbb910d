"""The two layouts in which a checkpoint holds each rank's buffers and gradients."""

from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from mmbatch.engine.checkpoint.rank_state import pack_state, restore_rank_state, unpack_state
from mmbatch.engine.checkpoint.reading import read_checkpoint
from mmbatch.errors import InputError
from tests.harness import ROOT
from tests.harness.toys import TinyNet


def stored_states(name):
    return read_checkpoint(str(ROOT / 'tests/engine/stored' / name))['mmbatch']['ranks']


@pytest.mark.parametrize('name', ['plan-v1.pth', 'ranks-v2.pth'])
def test_each_stored_version_gives_rank_1_its_own_tensors_exactly(name):
    """Every release must pass this on the stored files as they are."""
    model, wanted = TinyNet(), stored_states(name)[1]
    if name == 'ranks-v2.pth':
        wanted = safetensors.torch.load(bytes(wanted['packed'].tolist()))
    runner = SimpleNamespace(model=model, hooks=[], rank=1, world_size=2)
    restore_rank_state(runner, stored_states(name))
    found = {f'gradient/{key}': value.grad for key, value in model.named_parameters()}
    found |= {f'buffer/0/{key}': b for key, b in model.named_buffers() if b.is_floating_point()}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_the_usual_tensors_become_one_and_all_come_back():
    shared = torch.rand(3, 4)
    usual = dict(a=shared, b=shared, c=shared.T, d=shared.bfloat16(), e=torch.tensor(7))
    others = dict(f=shared.to_sparse(), g=shared.cdouble(), h=torch.zeros(0, 2))
    packed = pack_state(usual | others)
    assert packed.keys() == {'version', 'packed', *others}
    torch.testing.assert_close(unpack_state(packed), usual | others, rtol=0, atol=0)
    with pytest.raises(InputError, match='version 3.*Upgrade'):
        unpack_state(packed | {'version': 3})
