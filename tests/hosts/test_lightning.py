"""Lightning with several planned loaders, in one process."""

import pytest
import torch

import mmbatch

lightning = pytest.importorskip('lightning')
CombinedLoader = lightning.pytorch.utilities.CombinedLoader
QUIET = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, accelerator='cpu')


def loader_of(batches, side=None):
    dataset = [torch.full((1, 8, 8), float(index)) for index in range(2 * batches)]
    sampler = mmbatch.MultiSourceSampler(dataset, 2, seed=batches)
    sampler = mmbatch.MultiScaleSampler(sampler, scales=[side]) if side else sampler
    return mmbatch.PlannedLoader(dataset, sampler)


class Module(lightning.LightningModule):
    def __init__(self, describe):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.describe, self.seen = describe, []

    def training_step(self, batch):
        self.seen.append(self.describe(batch))
        return self.weight**2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(folder, mode, lengths, checkpoint=None):
    def indices(batches):
        return [None if batch is None else batch[:, 0, 0, 0].tolist() for batch in batches]

    module = Module(indices)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, '{step}', every_n_train_steps=1, save_top_k=-1
    )
    trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], **QUIET)
    trainer.fit(module, CombinedLoader(list(map(loader_of, lengths)), mode), ckpt_path=checkpoint)
    return module.seen


@pytest.mark.parametrize(
    ('mode', 'lengths'),
    [('max_size_cycle', (6, 4)), ('max_size_cycle', (2, 6)), ('max_size', (6, 4))],
)
def test_combined_loaders_of_two_lengths_resume_exactly_at_any_step(mode, lengths, tmp_path):
    whole = fit(tmp_path, mode, lengths)
    assert len(whole) == 18
    for step in range(1, 13):
        resumed = fit(tmp_path / str(step), mode, lengths, tmp_path / f'step={step}.ckpt')
        assert resumed == whole[step:], step
    # A run that was resumed while it repeated the short loader resumes again.
    assert fit(tmp_path / 'again', mode, lengths, tmp_path / '4' / 'step=5.ckpt') == whole[5:]


def test_combined_loaders_keep_their_own_scales():
    loaders = [loader_of(3, 16), loader_of(2, 32)]
    resizes = [mmbatch.BatchSyncRandomResize(loader=loader) for loader in loaders]
    module = Module(lambda both: [resizes[i](both[i])[0].shape[-1] for i in (0, 1)])
    trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
    trainer.fit(module, CombinedLoader(loaders, 'max_size_cycle'))
    assert module.seen == [[16, 32]] * 6


def test_a_planned_validation_loader_that_is_left_early_needs_no_loader_argument():
    resize = mmbatch.BatchSyncRandomResize()
    module = Module(lambda images: resize(images)[0].shape[-1])
    limits = dict(max_epochs=2, limit_val_batches=2, val_check_interval=2, limit_train_batches=3)
    trainer = lightning.Trainer(enable_checkpointing=False, **limits, **QUIET)
    trainer.fit(module, loader_of(4, 16), loader_of(5))
    assert module.seen == [16] * 6


def test_a_sampler_without_a_seed_resumes_exactly_from_the_end_of_an_epoch(tmp_path, monkeypatch):
    monkeypatch.delenv('PL_GLOBAL_SEED', raising=False)

    def run(checkpoint=None):
        module = Module(torch.Tensor.tolist)
        loader = mmbatch.PlannedLoader(range(16), mmbatch.MultiSourceSampler(range(16), 8))
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, '{epoch}', save_top_k=-1)
        trainer = lightning.Trainer(max_epochs=3, callbacks=[saving], **QUIET)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        return module.seen

    assert run()[2:] == run(tmp_path / 'epoch=0.ckpt')
