"""The manual's recipes for accelerate and Lightning, and what accelerate's `prepare` would otherwise change."""

import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader

import shardwright.torch as sw
from harness import assert_same_bits, on_ranks
from models import causal_lm
from test_leaves_loop import one_step
from test_manual import recipe

STEPS = 3


def under_torchrun(ranks, work, folder):
    def before(rank):
        os.chdir(folder)
        os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "job"}
        os.environ |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}

    return on_ranks(ranks, work, before=before)


def readers_own_names(ranks):
    model = causal_lm(num_hidden_layers=1)
    tokens = torch.randint(53, (100, 4), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return {
        "sw": sw,
        "torch": torch,
        "model": model,
        "dataset": [{"input_ids": row, "labels": row} for row in tokens],
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        "steps": STEPS,
        "ranks": ranks,
    }


def stock_loader(dataset):
    """The same micro-batches, for one process to accumulate."""
    batches = list(sw.LeafSampler(sw.Leaves(nn.Linear(1, 1), 24), dataset, 2, stop=STEPS))
    return DataLoader(dataset, batch_sampler=batches)


def stock_accelerate(model, optimizer, scheduler, dataset, **_):
    accelerator = Accelerator(gradient_accumulation_steps=24)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, stock_loader(dataset))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def stock_lightning(model, optimizer, dataset, **_):
    import lightning

    class Stock(lightning.LightningModule):
        def configure_optimizers(self):
            return optimizer

        def training_step(self, batch):
            return self.model(**batch).loss

    module = Stock()
    module.model = model
    trainer = lightning.Trainer(max_steps=STEPS, accumulate_grad_batches=24, gradient_clip_val=1.0, barebones=True)
    trainer.fit(module, stock_loader(dataset))


@pytest.mark.parametrize(("heading", "stock"), [("accelerate", stock_accelerate), ("Lightning", stock_lightning)])
def test_a_recipe_has_the_same_bits_on_any_ranks_and_the_stock_result(heading, stock, tmp_path):
    pytest.importorskip(heading.lower())

    def weights(ranks, train):
        def work(_):
            names = readers_own_names(ranks)
            model = names["model"]
            train(names)
            return dict(model.state_dict())

        return under_torchrun(ranks, work, tmp_path)

    alone, *others = [one for ranks in (1, 2, 3) for one in weights(ranks, lambda names: exec(recipe(heading), names))]
    assert_same_bits(others, [alone] * 5)
    torch.testing.assert_close([alone], weights(1, lambda names: stock(**names)), rtol=0, atol=1e-6)
    assert (alone["lm_head.weight"] - readers_own_names(1)["model"].lm_head.weight).abs().max() > 1e-3


@pytest.mark.parametrize("options", [{}, {"split_batches": True}, {"dispatch_batches": True}])
def test_prepare_leaves_a_leaf_samplers_batches_as_they_are(options, tmp_path):
    def work(_):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**options))
        sampler = sw.LeafSampler(sw.Leaves(nn.Linear(1, 1), 3), range(12), 2)
        for loader in (sampler.loader(), DataLoader(range(12), batch_sampler=sampler)):
            prepared = accelerator.prepare(accelerator.prepare(loader))
            assert [batch.tolist() for batch in prepared] == list(sampler) and len(prepared) == len(sampler)

    under_torchrun(2, work, tmp_path)


def test_a_scheduler_or_a_loader_that_follows_the_ranks_is_refused_before_the_first_update(tmp_path):
    def work(_):
        accelerator, model = Accelerator(), nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        leaves, before = sw.Leaves(model, 2), sw.fingerprint(model)
        one_step(model, leaves)
        with pytest.raises(ValueError, match="step_scheduler_with_optimizer=False"):
            optimizer.step()
        assert sw.fingerprint(model) == before
        batches = iter(accelerator.prepare(DataLoader(torch.ones(8, 2))))
        with pytest.raises(ValueError, match="take them from an sw.LeafSampler"):
            for _ in leaves:
                leaves.backward(model(next(batches)).sum())

    under_torchrun(2, work, tmp_path)
