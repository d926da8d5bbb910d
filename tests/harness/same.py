"""Compares batches down to their types, and runs step by step."""

import numpy as np
import torch


def assert_same(got, wanted, path='batch'):
    assert type(got) is type(wanted), path
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda text: f'{path}: {text}')
        assert got.requires_grad == wanted.requires_grad, path
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, path, strict=True)
    elif isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), path
        for key in wanted:
            assert_same(got[key], wanted[key], f'{path}.{key}')
    elif isinstance(wanted, (list, tuple)):
        for i, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f'{path}[{i}]')
    elif hasattr(wanted, '__dict__'):
        assert_same(vars(got), vars(wanted), path)
    else:
        assert got == wanted, path


def assert_same_steps(resumed, unbroken):
    assert max(resumed) == max(unbroken)
    for number, step in resumed.items():
        assert torch.equal(step.inputs, unbroken[number].inputs), number
        assert step.loss == unbroken[number].loss, number
