"""The test of an import: live objects resume from it, and train on as the old run would have."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_model
from torch.distributed.checkpoint.state_dict import get_state_dict

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from distckpt.convert.foreign.importing import import_checkpoint
from tests.importing.sources import dcp_folder
from tests.support.models import Net, assert_same, build, seed_all, train, whole
from tests.support.ranks import run_alone, run_ranks


def train_on(state):
    seed_all(77 + (dist.get_rank() if dist.is_initialized() else 0))
    return train(state, 4), whole(state)


def resumed(root, strategy="none", **options):
    state = build(strategy, seed=5, **options)
    with CheckpointManager(root, state) as manager:
        return state, manager.resume()


def state_dicts(state):
    return {name: each if isinstance(each, dict) else each.state_dict() for name, each in state.items()}


def grouped(model):
    """Positions that differ from the model's order."""
    parameters = list(model.parameters())
    groups = [[each for each in parameters if each.ndim == ndim] for ndim in (1, 2)]
    return torch.optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], lr=0.02)


OPTIMIZERS = {
    "groups": grouped,
    "named": lambda model: torch.optim.AdamW(model.named_parameters(), lr=0.02),
    "stateless": lambda model: torch.optim.SGD(model.parameters(), lr=0.02),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("tool", ["torch.save", "old format", "dcp"])
def test_training_goes_on_identically(tmp_path, tool, optimizer):
    old = build(optimizer=OPTIMIZERS[optimizer])
    train(old, 2)
    if tool == "dcp":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save(state_dicts(old), checkpoint_id=tmp_path / "old")
    else:
        torch.save(state_dicts(old), tmp_path / "old", _use_new_zipfile_serialization=tool == "torch.save")
    # torch 2.16 has no safe way to load its old format.
    trusted = tool == "old format" and torch.__version__ >= "2.14"
    report = import_checkpoint(tmp_path / "old", tmp_path / "run", allow_pickle=trusted)
    assert not report.omitted
    assert f"by {'name' if optimizer == 'named' else 'position'}" in report.carried[1].detail

    new, step = resumed(tmp_path / "run", optimizer=OPTIMIZERS[optimizer])
    assert step == 2
    assert_same(train_on(new), train_on(old))


def test_the_milestones_of_a_nested_scheduler_come_through_dcp(tmp_path):
    def scheduler():
        optimizer, kinds = torch.optim.SGD(Net().parameters(), lr=1), torch.optim.lr_scheduler
        return kinds.ChainedScheduler([kinds.MultiStepLR(optimizer, [2], 0.5)])

    import_checkpoint(dcp_folder(tmp_path, {"scheduler": scheduler()}), tmp_path / "run")
    distckpt.load(tmp_path / "run", {"scheduler": (new := scheduler())})
    for _ in range(2):
        new.optimizer.step()
        new.step()
    assert new.get_last_lr() == [0.5]


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1-orig"])
def test_a_ddp_scripts_file_resumes_under_fsdp(tmp_path, strategy):
    def job(rank):
        old = build("ddp", optimizer=grouped if strategy == "fsdp2" else None)
        train(old, 2)
        if rank == 0:
            torch.save(state_dicts(old), tmp_path / "old.pt")
            assert "'module.'" in import_checkpoint(tmp_path / "old.pt", tmp_path / "run").notes[0]
        dist.barrier()
        new, _ = resumed(tmp_path / "run", strategy, optimizer=grouped if strategy == "fsdp2" else None)
        loaded, saved = whole(new), whole(old)
        if rank == 0:
            assert_same(loaded, saved)
        return train(new, 2)

    assert all(0 < loss < 10 for losses in run_ranks(2, job) for loss in losses)


def test_fsdp2s_dcp_directory_goes_on_identically(tmp_path):
    def job(rank):
        old = build("fsdp2")
        train(old, 2)
        dist.broadcast(old["model"].mean, 0)  # DCP keeps one rank's buffers
        model, optimizer = get_state_dict(old["model"], old["optimizer"])
        saved = {"app": {"model": model, "optim": optimizer}, "lr_scheduler": old["scheduler"]}
        dcp.save({**saved, "progress": old["progress"]}, checkpoint_id=tmp_path / "old")
        if rank == 0:
            import_checkpoint(tmp_path / "old", tmp_path / "run")
        dist.barrier()
        new, step = resumed(tmp_path / "run", "fsdp2")
        assert step == 2
        assert_same(train_on(new), train_on(old))

    run_ranks(2, job)


@pytest.mark.parametrize(
    "other",
    [
        lambda model: torch.optim.AdamW(list(model.parameters())[:-1]),
        lambda model: torch.optim.AdamW(list(model.parameters())[::-1]),
        grouped,
    ],
    ids=["fewer", "reordered", "regrouped"],
)
def test_positions_that_do_not_fit_are_refused(tmp_path, other):
    old = build()
    train(old)
    torch.save(state_dicts(old), tmp_path / "old.pt")
    import_checkpoint(tmp_path / "old.pt", tmp_path / "run")
    with pytest.raises(StateMismatchError, match="optimizer"):
        resumed(tmp_path / "run", optimizer=other)


def test_a_safetensors_file_without_its_tied_key_fills_the_model(tmp_path):
    old, new = Net(), Net()
    save_model(old, tmp_path / "model.safetensors")
    assert len(load_file(tmp_path / "model.safetensors")) < len(old.state_dict())
    import_checkpoint(tmp_path / "model.safetensors", tmp_path / "run")
    distckpt.load(tmp_path / "run", {"model": new})
    assert_same(new.state_dict(), old.state_dict())


def test_equal_tensors_are_not_tied_and_unequal_ones_do_not_pass_for_tied(tmp_path):
    copies = {key: value.clone() for key, value in Net().state_dict().items()}
    torch.save(copies, tmp_path / "equal.pt")
    import_checkpoint(tmp_path / "equal.pt", tmp_path / "equal")
    read = distckpt.read(tmp_path / "equal")["model"]
    assert read["head.weight"].data_ptr() != read["embedding.weight"].data_ptr()
    distckpt.load(tmp_path / "equal", {"model": (model := Net())})
    assert_same(dict(model.state_dict()), copies)

    copies["head.weight"][-1, -1] += 1
    torch.save(copies, tmp_path / "unequal.pt")
    import_checkpoint(tmp_path / "unequal.pt", tmp_path / "unequal")
    with pytest.raises(StateMismatchError, match="ties the two"):
        distckpt.load(tmp_path / "unequal", {"model": Net()})


def test_the_importing_process_leaves_no_random_state(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "old.pt")
    import_checkpoint(tmp_path / "old.pt", tmp_path / "run")
    assert list(distckpt.read(tmp_path / "run")) == ["model"]


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_an_accelerate_folder_goes_on_identically(tmp_path, safe_serialization):
    accelerate = pytest.importorskip("accelerate")

    def prepared(seed):
        accelerator, state = accelerate.Accelerator(cpu=True), build(seed=seed)
        names = ("model", "optimizer", "scheduler")
        return accelerator, state | dict(zip(names, accelerator.prepare(*map(state.get, names)), strict=True))

    def job():
        accelerator, old = prepared(0)
        train(old, 2)
        accelerator.register_for_checkpointing(extra := torch.nn.Linear(2, 2))
        accelerator.save_state(tmp_path / "old", safe_serialization=safe_serialization)
        report = import_checkpoint(tmp_path / "old", tmp_path / "run")
        assert report.kind == "accelerate folder"
        assert [each.source for each in report.omitted] == ["random_states_0.pkl"]

        _, new = prepared(5)
        state = {name: new[name] for name in ("model", "optimizer", "scheduler")}
        with CheckpointManager(
            tmp_path / "run", state | {"custom_0": (again := torch.nn.Linear(2, 2))}
        ) as manager:
            new["progress"]["steps"] = manager.resume()
        assert_same(again.state_dict(), extra.state_dict())
        assert_same(train_on(new), train_on(old))

    run_alone(job)


@pytest.mark.parametrize("sealed", [False, True])
def test_a_trainer_folder_goes_on_identically(tmp_path, sealed):
    from tests.trainer.runs import CheckpointCallback, make_trainer, texts, tiny_model

    def steps_on(trainer):
        seed_all(3)
        batch = torch.stack([row["input_ids"] for row in texts(1, 6, 4)])
        for _ in range(2):
            trainer.model.train()(batch, labels=batch).loss.backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
            trainer.lr_scheduler.step()
        return trainer.model.state_dict(), trainer.lr_scheduler.get_last_lr()

    def job():
        options = {
            "max_steps": 4,
            "lr_scheduler_type": "inverse_sqrt",
            "warmup_steps": 2,
            "weight_decay": 0.1,
        }
        old = make_trainer(tmp_path / "old", [CheckpointCallback()] * sealed, **options)
        old.train()
        report = import_checkpoint(tmp_path / "old" / "checkpoint-4", tmp_path / "run")
        assert report.checkpoint.metrics["eval_loss"] == old.state.log_history[-2]["eval_loss"]
        assert {"rng_state.pth", "training_args.bin"} <= {each.source for each in report.omitted}

        new = make_trainer(tmp_path / "new", model=tiny_model(seed=9), **options)
        new.create_optimizer_and_scheduler(4)
        state = {"model": new.model, "optimizer": new.optimizer, "scheduler": new.lr_scheduler}
        with CheckpointManager(tmp_path / "run", state) as manager:
            assert manager.resume() == 4
        assert_same(steps_on(new), steps_on(old))

    run_alone(job)


def test_a_sharded_model_folder_keeps_its_weights_and_its_config(tmp_path):
    from distckpt.format.reader import CheckpointReader
    from distckpt.loading.selection import find
    from distckpt.storage import open_directory
    from tests.trainer.runs import tiny_model

    old = tiny_model()
    old.save_pretrained(tmp_path / "old", max_shard_size=1500)
    assert len([name for name in os.listdir(tmp_path / "old") if name.endswith(".safetensors")]) > 2
    for name, source in (("a", tmp_path / "old/model.safetensors.index.json"), ("b", tmp_path / "old")):
        report = import_checkpoint(source, tmp_path / name)
        distckpt.load(tmp_path / name, {"model": (new := tiny_model(seed=1))})
        assert_same(new.state_dict(), old.state_dict())
    assert [each.source for each in report.omitted] == ["generation_config.json"]
    notes = CheckpointReader(find(open_directory(tmp_path / "b")).open()).item("model").notes
    assert notes["config.json"] == (tmp_path / "old/config.json").read_text()


def test_a_peft_adapter_loads_the_way_that_the_report_says(tmp_path):
    from tests.trainer.runs import tiny_model

    peft = pytest.importorskip("peft")

    def lora(seed):
        model = tiny_model()
        torch.manual_seed(seed)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        )

    old, new = lora(1), lora(2)
    old.save_pretrained(tmp_path / "old")
    assert "set_peft_model_state_dict" in import_checkpoint(tmp_path / "old", tmp_path / "run").notes[0]
    peft.set_peft_model_state_dict(new, distckpt.read(tmp_path / "run")["adapter"])
    assert_same(new.state_dict(), old.state_dict())
