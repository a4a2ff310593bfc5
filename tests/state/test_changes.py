"""Loading into a model that has changed: other names, other shapes, or no storage yet."""

import ast
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from distckpt.format.memory import region
from distckpt.format.snapshot import Piece, TensorSpec
from distckpt.loading.composites import Composite, chunks, joined, stacked
from tests.cli.support import flip
from tests.state.harness import build, load, on, save
from tests.support.models import VOCABULARY, WIDTH, Net, assert_same, seed_all, train, whole

LAYOUTS = [("none", 0), ("fsdp2", 2), ("fsdp1-orig", 2), ("fsdp1", 2)]


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Net()

    def forward(self, tokens):
        return self.backbone(tokens)


def grown(vocabulary=VOCABULARY + 4):
    model = Net()
    model.embedding = nn.Embedding(vocabulary, WIDTH)
    model.head = nn.Linear(WIDTH, vocabulary, bias=False)
    model.head.weight = model.embedding.weight
    return model


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


def trained(root):
    state = build()
    train(state, 2)
    save(root, state, 2)
    return whole(state)


def suggested(text):
    return ast.literal_eval(re.search(r"rename=(\{.*\})", str(text))[1])


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_a_wrapped_backbone_gets_its_weights_and_optimizer_state_by_the_suggested_rename(
    tmp_path, strategy, ranks
):
    saved = trained(tmp_path)

    def run():
        state = build(strategy, 7, model=Wrapped)
        with pytest.raises(StateMismatchError) as refusal:
            load(tmp_path, state)
        assert suggested(refusal.value) == {"": "backbone."}
        with CheckpointManager(tmp_path, state) as manager:
            manager.load(rename=suggested(refusal.value))
        return whole(state)

    for found in on(ranks, run):
        assert_same(found["model"], {f"backbone.{key}": each for key, each in saved["model"].items()})
        moments = saved["optimizer"]["state"]
        assert_same(found["optimizer"]["state"], {f"backbone.{key}": each for key, each in moments.items()})


def layers(**sizes):
    return nn.ModuleDict(
        {name: nn.Linear(3, size) if type(size) is int else size for name, size in sizes.items()}
    )


def test_the_longest_prefix_counts_and_none_drops(tmp_path):
    old = layers(body=layers(a=3, b=4), head=5)
    save(tmp_path, {"model": old})
    for rename in (
        {"body.": "trunk.", "body.b.": "top.", "head.": None},
        lambda key: None if "head" in key else key.replace("body.b", "top").replace("body", "trunk"),
    ):
        load(tmp_path, {"model": (new := layers(trunk=layers(a=3), top=4))}, rename=rename)
        assert_same(list(new.parameters()), list(old.body.parameters()))


def test_the_warning_suggests_prefixes_that_spare_what_fits(tmp_path, caplog):
    old = layers(encoder=layers(a=3, b=3), fc=4, head=5)
    save(tmp_path, {"model": old})
    new = layers(model=layers(encoder=layers(a=3, b=3)), classifier=4, head=5)
    load(tmp_path, {"model": new}, strict=False)
    load(tmp_path, {"model": new}, rename=suggested(caplog.text))
    assert_same(list(new.parameters()), list(old.parameters()))


def test_no_rename_is_suggested_where_none_would_help(tmp_path):
    save(tmp_path, {"model": layers(a=3, old=4)})
    with pytest.raises(StateMismatchError) as refusal:
        load(tmp_path, {"model": layers(a=3, new=5)})
    assert "rename=" not in str(refusal.value)


def test_an_optimizer_over_several_modules_follows_a_rename_alone(tmp_path):
    def state_of(child):
        modules = {"one": layers(**{child: 2}), "two": layers(**{child: 4})}
        return modules | {"optimizer": torch.optim.Adam(nn.ModuleDict(modules).parameters())}

    old, new = state_of("a"), state_of("b")
    sum(old[name].a(torch.rand(3)).sum() for name in ("one", "two")).backward()
    old["optimizer"].step()
    save(tmp_path, old)
    load(tmp_path, new, only="optimizer", rename={"a.": "b."})
    assert_same(new["optimizer"].state_dict()["state"], old["optimizer"].state_dict()["state"])


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"rename": {"a.": "b."}}, StateMismatchError, "'a.weight' and 'b.weight' would both"),
        ({"rename": lambda key: 3}, TypeError, "rename gave 3"),
        ({"rename": "backbone."}, TypeError, "rename must map"),
        ({"rename": {"a": 1}}, TypeError, "rename must map"),
        ({"allow_shape_change": True}, TypeError, "must list globs"),
    ],
)
def test_bad_changes_are_refused_with_nothing_loaded(tmp_path, options, kind, text):
    save(tmp_path, {"model": layers(a=3, b=3)})
    before = whole(state := {"model": layers(a=3, b=3)})
    with pytest.raises(kind, match=text):
        load(tmp_path, state, **options)
    assert_same(whole(state), before)


@pytest.mark.parametrize("vocabulary", [VOCABULARY + 14, VOCABULARY])
@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS[:3])
def test_a_resized_vocabulary_keeps_the_shared_rows_and_starts_its_moments_afresh(
    tmp_path, caplog, strategy, ranks, vocabulary
):
    state = build(model=grown)
    train(state, 2)
    save(tmp_path, state)
    saved, rows = whole(state), min(vocabulary, VOCABULARY + 4)

    def run():
        state = build(strategy, 7, model=lambda: grown(vocabulary))
        train(state)
        before = whole(state)["model"]["head.weight"]
        with pytest.raises(StateMismatchError, match="expected"):
            load(tmp_path, state, allow_shape_change="blocks.*")
        load(tmp_path, state, allow_shape_change=["head.*"])
        after = whole(state)
        train(state)
        return before, after, caplog.text

    before, after, log = on(ranks, run)[0]
    assert f"model/embedding.weight (15, 7) to ({vocabulary}, 7)" in log
    table = torch.cat([saved["model"]["head.weight"][:rows], before[rows:]])
    assert_same(after["model"], saved["model"] | {"head.weight": table, "embedding.weight": table})
    del saved["optimizer"]["state"]["embedding.weight"]
    assert_same(after["optimizer"], saved["optimizer"])


class Hooked(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize("kind", [nn.Linear, Hooked])
def test_a_shape_may_grow_on_one_axis_and_shrink_on_another(tmp_path, kind):
    def state_of(model):
        return {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}

    save(tmp_path, state_of(old := kind(5, 2).bfloat16()))
    state = state_of(new := kind(3, 4))
    expected = new.weight.detach().clone()
    expected[:2] = old.weight.detach()[:, :3]
    load(tmp_path, state, allow_shape_change="*")
    assert torch.equal(new.weight, expected)
    new(torch.rand(3)).sum().backward()
    state["optimizer"].step()
    assert state["optimizer"].state[new.weight]["sum"].shape == (4, 3)


@settings(max_examples=40)
@given(st.data())
def test_any_box_of_a_made_up_tensor_reads_as_torch_makes_it(data):
    saved = {str(number): torch.rand(3, 4) for number in range(4)}
    parts = [Composite.of(key, TensorSpec(torch.float32, (3, 4))) for key in saved]
    tensors, join, cut = list(saved.values()), data.draw(st.integers(-3, 2)), data.draw(st.integers(-3, 2))
    made = chunks(joined([stacked(parts[:2]), stacked(parts[2:])], join), 2, cut)[1]
    expected = torch.cat([torch.stack(tensors[:2]), torch.stack(tensors[2:])], join).chunk(2, cut)[1]
    offsets = tuple(data.draw(st.integers(0, size - 1)) for size in expected.shape)
    sizes = [data.draw(st.integers(1, size - at)) for size, at in zip(expected.shape, offsets, strict=True)]
    found = torch.full(sizes, torch.nan)
    for key, (start, target) in made.reads(Piece(offsets, found)):
        target.copy_(region(saved[key], start, target.shape))
    assert torch.equal(found, region(expected, offsets, sizes))


@pytest.mark.parametrize(
    ("strategy", "ranks", "options"),
    [("none", 0, {}), ("fsdp2", 2, {}), ("fsdp2", 2, {"offload_policy": CPUOffloadPolicy(pin_memory=False)})],
)
def test_a_run_resumes_exactly_into_a_model_on_the_meta_device(tmp_path, strategy, ranks, options):
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.02, foreach=False)

    def run():
        state = build(strategy, optimizer=adamw, **options)
        train(state, 2)
        save(tmp_path, state, 2)
        expected = train(state, 2), whole(state)
        state = build(strategy, 7, model=on_meta, optimizer=adamw, **options)
        with CheckpointManager(tmp_path, state) as manager:
            assert manager.resume() == 2
        assert state["model"].head.weight is state["model"].embedding.weight
        assert_same((train(state, 2), whole(state)), expected)

    on(ranks, run)


def test_a_meta_parameter_keeps_its_class_attributes_and_hooks(tmp_path):
    class Marked(nn.Parameter):
        pass

    save(tmp_path, {"model": nn.Linear(2, 2)})
    model, calls = nn.Linear(2, 2, device="meta"), []
    model.weight = weight = Marked(torch.empty(2, 2, device="meta"))
    weight.no_decay = True
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    model.bias.requires_grad_(False)
    with torch.inference_mode():
        load(tmp_path, {"model": model})
    model(torch.rand(2)).sum().backward()
    assert model.weight is weight and type(weight) is Marked and weight.no_decay
    assert calls == ["gradient", "accumulated"] and model.bias.grad is None


def test_what_a_load_does_not_fill_stays_on_the_meta_device(tmp_path, caplog):
    save(tmp_path, {"model": (old := layers(a=3))})
    model = on_meta(lambda: layers(a=3, new=2))
    with pytest.raises(StateMismatchError, match="Nothing was changed"):
        load(tmp_path, {"model": model})
    assert all(each.is_meta for each in model.parameters())
    load(tmp_path, {"model": model}, strict=False)
    assert "model/new.weight, model/new.bias, which stay on the meta device" in caplog.text
    assert model.new.weight.is_meta and torch.equal(model.a.weight, old.a.weight)


def test_a_load_that_fails_on_damage_gives_no_storage_to_what_it_had_nothing_for(tmp_path):
    save(tmp_path, {"model": layers(a=3)})
    flip(next(tmp_path.glob("*/model/*.safetensors")))
    model = on_meta(lambda: layers(a=3, new=2))
    with pytest.raises(distckpt.CorruptCheckpointError):
        load(tmp_path, {"model": model}, strict=False)
    assert model.new.weight.is_meta


def test_a_meta_tensor_cannot_grow_until_it_has_values(tmp_path):
    save(tmp_path, {"model": (old := layers(a=3, head=2))})
    model = on_meta(lambda: layers(a=3, head=4))
    with pytest.raises(StateMismatchError, match=r"head\.weight.*initialise it"):
        load(tmp_path, {"model": model}, allow_shape_change="head.*")
    model.head.to_empty(device="cpu").reset_parameters()
    load(tmp_path, {"model": model}, allow_shape_change="head.*")
    assert torch.equal(model.head.weight[:2], old.head.weight)


@pytest.mark.parametrize("as_buffer", [True, False])
def test_a_tensor_that_no_checkpoint_holds_is_refused_by_name_until_it_has_a_value(tmp_path, as_buffer):
    def make():
        seed_all(0)
        model = layers(a=3)
        model.a.register_buffer("table", None, persistent=False) if as_buffer else None
        model.a.table = torch.arange(3)
        return model

    save(tmp_path, {"model": make()})
    model = on_meta(make)
    with pytest.raises(StateMismatchError, match=r"values: a\.table\. Nothing"):
        distckpt.load(tmp_path, {"model": model}, strict=False)
    assert model.a.weight.is_meta
    model.a.table = torch.arange(3)
    load(tmp_path, {"model": model})
    assert torch.equal(model.a.weight, make().a.weight)


def test_a_trainable_checkpoint_finds_its_base_under_the_new_names(tmp_path):
    def tuned(seed):
        seed_all(seed)
        model = layers(base=3, head=2)
        model.base.requires_grad_(False)
        return model

    old = tuned(0)
    with CheckpointManager(tmp_path, {"model": distckpt.Trainable(old)}) as manager:
        nn.init.ones_(old.head.weight)
        manager.save(1)
    with pytest.raises(StateMismatchError, match=r"other base weights.*net\.base"):
        load(tmp_path, {"model": layers(net=tuned(1))}, rename={"": "net."})
    load(tmp_path, {"model": (new := layers(net=tuned(0)))}, rename={"": "net."})
    assert_same(list(new.parameters()), list(old.parameters()))
