"""The manual's examples for other trainers, on two ranks with workers."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch

import mmbatch
from tests.harness import ROOT
from tests.harness.processes import output, run_script
from tests.harness.recorder import digest
from tests.test_docs import examples

SETUP, *REST = examples(ROOT / 'docs' / 'trainers.md')
EXAMPLES = dict(zip(['torch', 'lightning', 'accelerate', 'transformers'], REST, strict=True))
# mmpretrain can't be imported beside transformers, so `make install` keeps that apart.
APART = Path(sys.prefix, 'apart')
STEPS = 8


def watch():
    """List each mixed batch, and copy the folder as it is after each number of steps in COPIES."""
    sys.path.insert(0, str(APART))
    forward, taken = mmbatch.TokenLabelMixup.forward, []

    def watched(self, images, labels):
        if str(len(taken)) in os.environ['COPIES'].split():
            torch.distributed.barrier()
            if torch.distributed.get_rank() == 0:
                left_out = shutil.ignore_patterns('*.jsonl')
                shutil.copytree('.', f'../after{len(taken)}', ignore=left_out)
            torch.distributed.barrier()
        ids = images[:, 0, 0, 0].int().tolist()
        seed = sys.modules['__main__'].sampler.seed
        taken.append({'ids': ids, 'side': images.shape[-1], 'pixels': digest(images), 'seed': seed})
        images, targets = forward(self, images, labels)
        with open(f'rank{torch.distributed.get_rank()}.jsonl', 'a') as file:
            print(json.dumps(taken[-1] | {'mixed': digest(images) + digest(targets)}), file=file)
        return images, targets

    mmbatch.TokenLabelMixup.forward = watched


def run(folder, trainer, code, copies=()):
    """Returns the exit statuses, and what each rank trained on."""
    if not (find_spec(trainer) or (APART / trainer).exists()):
        pytest.skip(f'needs {trainer}')
    folder.mkdir(exist_ok=True)
    ending = 'mmbatch.hosts.torch.let_gloo_settle()'
    (folder / 'run.py').write_text(f'import {__name__}\n{__name__}.watch()\n{code}\n{ending}')
    variables = {'COPIES': ' '.join(map(str, copies)), 'ACCELERATE_USE_CPU': 'true'}
    statuses = run_script(['run.py'], folder, folder, 2, LOCAL_WORLD_SIZE='2', **variables)
    files = sorted(folder.glob('rank*.jsonl'))
    return statuses, [list(map(json.loads, file.read_text().splitlines())) for file in files]


def planned(seed, rank):
    names = {}
    exec(
        SETUP.replace('balance=1,', f'balance=1, seed={seed}, num_replicas=2, rank={rank},'), names
    )
    batches = [batch for epoch in (0, 1) for batch in names['sampler'].batches(epoch)]
    return [(list(batch), batch.scale[0]) for batch in batches]


@pytest.mark.parametrize(
    ('trainer', 'option', 'copies'),
    [
        ('torch', '', [3, STEPS]),
        ('lightning', '', [3, STEPS]),
        ('accelerate', '', [STEPS + 3]),
        ('transformers', '', [STEPS + 3]),
        ('transformers', 'gradient_accumulation_steps=3,', [3, STEPS]),
    ],
)
def test_each_trainer_gets_the_plans_batches_and_resumes_exactly(tmp_path, trainer, option, copies):
    code = SETUP + EXAMPLES[trainer].replace('save_steps=1,', f'save_steps=1, {option}')
    statuses, ranks = run(tmp_path / 'whole', trainer, code, copies)
    assert statuses == [0, 0], output(tmp_path / 'whole')
    for rank, steps in enumerate(ranks):
        assert [(s['ids'], s['side']) for s in steps] == planned(ranks[0][0]['seed'], rank)
        assert len({step['pixels'] for step in steps}) == len(steps) == 2 * STEPS
        assert {len(step['ids']) for step in steps} == {4, 9}
    for taken in copies:
        statuses, resumed = run(tmp_path / f'after{taken}', trainer, code)
        assert statuses == [0, 0], output(tmp_path / f'after{taken}')
        assert resumed == [steps[taken:] for steps in ranks]


# All that transformers 4 does to go on in the middle of an epoch.
OLDER_TRAINER = """
from types import SimpleNamespace
from accelerate import skip_first_batches

class Trainer:
    state = SimpleNamespace(epoch=1.5)
    _save_optimizer_and_scheduler = _load_optimizer_and_scheduler = None

    def train(self):
        return list(skip_first_batches(self.get_train_dataloader(), 2))
"""


def test_a_trainer_that_skips_batches_by_accelerates_function_resumes_too(monkeypatch):
    skip_first_batches = pytest.importorskip('accelerate').skip_first_batches
    module = ModuleType('transformers.trainer')
    exec(OLDER_TRAINER, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class Trainer(mmbatch.PlannedTrainerMixin, module.Trainer):
        pass

    sampler = mmbatch.MultiSourceSampler(range(16), 4, seed=0)
    loader = mmbatch.PlannedLoader(range(16), sampler, collate_fn=list)
    assert Trainer(train_loader=loader).train() == list(sampler.batches(1))[2:]
    assert module.skip_first_batches is skip_first_batches


LIGHTNING = {
    'its defaults': ({}, {}),
    'accumulation': ({'accumulate_grad_batches': 2}, {'every_n_train_steps': 1}),
    'a limit': ({'limit_train_batches': 2}, {}),
    'a limit, by step': ({'limit_train_batches': 2}, {'every_n_train_steps': 1}),
    'validation in mid-epoch': ({'val_check_interval': 2}, {}),
    'a schedule that counts the steps': ({'counts_steps': True}, {'every_n_train_steps': 1}),
}


@pytest.mark.parametrize(('options', 'saving'), LIGHTNING.values(), ids=LIGHTNING)
def test_lightning_goes_on_from_each_checkpoint_of_a_run_that_validates(
    tmp_path, monkeypatch, options, saving
):
    monkeypatch.setattr(os, 'environ', os.environ.copy())
    pytest.importorskip('lightning').seed_everything(5)
    whole, sampler = fit(tmp_path / 'whole', options, saving)
    steps = options.get('limit_train_batches')
    assert whole == [batch for epoch in (0, 1) for batch in list(sampler.batches(epoch))[:steps]]
    assert len(checkpoints := list(tmp_path.glob('whole/*.ckpt'))) > 1
    for path in checkpoints:
        resumed, _ = fit(tmp_path / path.stem, options, saving, path)
        assert resumed == whole[torch.load(path)['taken'] :]


def test_a_loop_that_begins_at_a_later_epoch_is_warned_of_its_random_seed():
    loader = mmbatch.PlannedLoader(range(8), mmbatch.MultiSourceSampler(range(8), 4))
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match='begins at epoch 1 with no seed'):
        list(loader)


def fit(folder, options, saving, checkpoint=None):
    """Two epochs of Lightning in this process. Returns the batches, and their unseeded sampler."""
    lightning = pytest.importorskip('lightning.pytorch')
    counts_steps = (options := dict(options)).pop('counts_steps', False)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * batch.sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            if counts_steps:
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_save_checkpoint(self, checkpoint):
            checkpoint['taken'] = len(self.seen)

    module, sampler = Module(), mmbatch.MultiSourceSampler(range(12), 4)
    callback = lightning.callbacks.ModelCheckpoint(folder, save_top_k=-1, **saving)
    own = dict(max_epochs=2, accelerator='cpu', logger=False, callbacks=[callback])
    loaders = mmbatch.PlannedLoader(range(12), sampler), torch.utils.data.DataLoader(range(2))
    lightning.Trainer(**own, **options).fit(module, *loaders, ckpt_path=checkpoint)
    return module.seen, sampler


PLAIN = """
sampler = mmbatch.MultiSourceSampler(dataset, 4, [3, 1])
loader = torch.utils.data.DataLoader(dataset, 4, sampler=sampler)
"""
FIXED_SIZE = SETUP.replace('Resize()', 'Resize((32, 32))') + PLAIN


@pytest.mark.parametrize(
    ('trainer', 'code'),
    [
        ('lightning', EXAMPLES['lightning']),
        ('accelerate', 'import accelerate\nlist(accelerate.Accelerator().prepare(loader))'),
    ],
    ids=['lightning', 'accelerate'],
)
def test_a_trainer_that_would_shard_the_sampler_again_is_refused(tmp_path, trainer, code):
    statuses, trained = run(tmp_path, trainer, FIXED_SIZE + code)
    assert statuses == [1, 1] and not trained
    assert 'Use mmbatch.PlannedLoader in place of DataLoader' in output(tmp_path)


def test_a_sampler_built_before_the_process_group_gives_each_rank_its_half(tmp_path):
    code = EXAMPLES['lightning'].replace(
        'max_epochs=2', 'max_epochs=1, use_distributed_sampler=False'
    )
    statuses, ranks = run(tmp_path, 'lightning', FIXED_SIZE + code)
    assert statuses == [0, 0], output(tmp_path)
    batches = [step['ids'] for steps in ranks for step in steps]
    assert sorted(sum(batches, [])) == list(range(96))
    assert {sum(index >= 72 for index in batch) for batch in batches} == {1}
