"""What is public is permanent: a line here may be added, and never changed or removed."""

import dataclasses
import inspect
import operator

import pytest

import distckpt

SHARED = "storage_options=None, timeout=600, process_group=None, distributed=True"
SIGNATURES = {
    "CheckpointManager": (
        "(root, state, *, format='auto', keep_last=None, keep_best=None, keep_every=None, metric=None, "
        "mode='min', slim_to=None, "
        "save_every=None, save_on_signals=(), async_save=False, reuse_unchanged=False, "
        "mirror=None, disk_copies=None, on_resize='error', timeout=600, process_group=None, "
        "distributed=True, storage_options=None, allow_pickle=False)"
    ),
    "CheckpointManager.save": "(self, step, metrics=None)",
    "CheckpointManager.maybe_save": "(self, step, metrics=None)",
    "CheckpointManager.resume": "(self, *, strict=True, keep_options=None)",
    "CheckpointManager.load": (
        "(self, which='latest', *, only=None, strict=True, rename=None, allow_shape_change=None)"
    ),
    "CheckpointManager.checkpoints": "(self)",
    "CheckpointManager.latest": "(self)",
    "CheckpointManager.best": "(self)",
    "CheckpointManager.stats": "(self)",
    "CheckpointManager.wait": "(self)",
    "CheckpointManager.close": "(self)",
    "load": (
        "(path, state, *, only=None, strict=True, rename=None, allow_shape_change=None, "
        f"on_resize='error', allow_pickle=False, {SHARED})"
    ),
    "read": "(path, *, only=None, allow_pickle=False, storage_options=None)",
    "check_resume": "(build, *, steps=3, **options)",
    "add_metrics": "(path, metrics, *, storage_options=None)",
    "pin": "(path, *, storage_options=None)",
    "unpin": "(path, *, storage_options=None)",
    "watch": "(root, *, metric=None, timeout=None, storage_options=None)",
    "list_checkpoints": "(root, *, storage_options=None)",
    "save_file": f"(obj, path, *, {SHARED})",
    "PerRank": "(obj)",
    "Trainable": "(module)",
    "Replicated": "(obj)",
    "ResumableLoader": (
        "(dataset, batch_size, *, shuffle=False, seed=0, process_group=None, distributed=True, "
        "**dataloader_options)"
    ),
}
ERRORS = {
    "CheckpointError": Exception,
    "CheckpointPathError": ValueError,
    "CheckpointNotFoundError": FileNotFoundError,
    "CorruptCheckpointError": ValueError,
    "StateMismatchError": ValueError,
    "UnsupportedValueError": TypeError,
    "StepConflictError": RuntimeError,
    "StorageError": OSError,
    "RankTimeoutError": TimeoutError,
}


def bare_signature(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_the_public_names():
    assert set(distckpt.__all__) == {
        *ERRORS,
        "Preempted",
        "Checkpoint",
        *(n for n in SIGNATURES if "." not in n),
    }
    methods = {f"CheckpointManager.{name}" for name in dir(distckpt.CheckpointManager) if name[0] != "_"}
    assert methods == {name for name in SIGNATURES if "." in name}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    owner, _, method = name.partition(".")
    public = getattr(distckpt, owner)
    assert bare_signature(getattr(public, method) if method else public) == SIGNATURES[name]


@pytest.mark.parametrize("name", sorted(SIGNATURES.keys() - {"PerRank", "Replicated", "Trainable"}))
def test_a_docstring_describes_every_argument(name):
    public = operator.attrgetter(name)(distckpt)
    assert public.__doc__
    arguments = inspect.signature(public).parameters.keys() - {"self"}
    assert [each for each in arguments if f"{each}: " not in public.__doc__] == []


def test_the_trainer_integrations_signatures():
    pytest.importorskip("transformers")
    from distckpt.integrations import transformers

    assert {name: bare_signature(getattr(transformers, name)) for name in transformers.__all__} == {
        "CheckpointCallback": "(*, keep_last=None, keep_best=None, metric=None, mode='min')",
        "attach": "(trainer, root=None, **options)",
        "latest_checkpoint": "(output_dir, *, timeout=600, distributed=True)",
    }


def test_the_lightning_integrations_signature():
    from distckpt.integrations import lightning

    assert lightning.__all__ == ["attach"]
    assert bare_signature(lightning.attach) == "(trainer, root=None, **options)"


def test_the_errors_bases():
    for name, builtin in ERRORS.items():
        assert issubclass(getattr(distckpt, name), builtin)
        assert issubclass(getattr(distckpt, name), distckpt.CheckpointError)
    assert issubclass(distckpt.Preempted, SystemExit)


def test_the_records_fields():
    assert {field.name for field in dataclasses.fields(distckpt.Checkpoint)} == {
        *("step", "path", "metrics", "format", "world_size", "size_bytes", "created", "committed"),
        *("missing", "unexpected", "mismatched", "pinned"),
    }
