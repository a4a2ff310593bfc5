"""Sparse and quantized tensors and tensor subclasses, in modules, optimizers and values."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

import distckpt
from distckpt import CorruptCheckpointError, Replicated, StateMismatchError, UnsupportedValueError
from distckpt.cli import main
from distckpt.convert.foreign.importing import import_checkpoint
from tests.state.harness import FORMATS, check_resume, load, on, save
from tests.support.bits import bits
from tests.support.models import assert_same, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|invariant checks)")


def stepper(draw):
    def step(state):
        state["optimizer"].zero_grad()
        loss = (state["model"](draw()).float() - 1).square().mean()
        loss.backward()
        state["optimizer"].step()
        return loss.item()

    return step


def rank_seed(seed):
    seed_all(seed + (dist.get_rank() if dist.is_initialized() else 0))


class Scaled(torch.Tensor):
    """A subclass of a user's own, with a part of another shape, and a number in its context."""

    def __new__(cls, codes, scales, offset):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales, offset):
        self.codes, self.scales, self.offset = codes.clone(), scales, offset
        self.largest = scales.max().item()

    def __tensor_flatten__(self):
        return ["codes", "scales"], {"offset": self.offset}

    @staticmethod
    def __tensor_unflatten__(parts, context, size, strides):
        return Scaled(parts["codes"], parts["scales"], context["offset"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        assert operator is torch.ops.aten.detach.default, operator
        return Scaled(args[0].codes, args[0].scales, args[0].offset)

    def __repr__(self):
        return "Scaled"


def scaled(rows=3):
    return Scaled(torch.randint(9, (rows, 2), dtype=torch.int8), torch.rand(rows), torch.rand(()).item())


def graph(density):
    return torch.rand(4, 6) * (torch.rand(4, 6) < density)


KINDS = {
    "coo": lambda density: graph(density).to_sparse(),
    "uncoalesced": lambda density: torch.sparse_coo_tensor(
        torch.randint(2, (1, count := int(9 * density))), torch.rand(count, 6), (4, 6)
    ),
    "csr": lambda density: graph(density).to_sparse_csr(),
    "csc": lambda density: graph(density).to_sparse_csc(),
    "bsr": lambda density: graph(density).to_sparse_bsr((2, 3)),
    "bsc": lambda density: graph(density).to_sparse_bsc((2, 3)),
    "per tensor": lambda density: torch.quantize_per_tensor(graph(1), density + 0.01, 3, torch.qint8),
    "per channel": lambda _: torch.quantize_per_channel(
        graph(1), torch.rand(4) / 9, torch.randint(5, (4,)), 0, torch.quint8
    ),
    "two": lambda _: TwoTensor(torch.rand(2), torch.rand(2)),
    "nested subclasses": lambda _: TwoTensor(*(TwoTensor(torch.rand(2), torch.rand(2)) for _ in "ab")),
    "scaled": lambda _: scaled(),
}


@pytest.mark.parametrize("densities", [(0.8, 0), (0, 0.5)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_returns_in_place_as_a_buffer_a_value_and_an_item(tmp_path, kind, densities):
    def make(density):
        model, tied = nn.Module(), KINDS[kind](density)
        model.register_buffer("held", KINDS[kind](density))
        return {"model": model, "notes": {"deep": [tied], "again": tied}, "bare": KINDS[kind](density)}

    state, fresh = map(make, densities)
    held, tied, bare = fresh["model"].held, fresh["notes"]["again"], fresh["bare"]
    state["notes"]["new"] = KINDS[kind](1)
    save(tmp_path, state)
    load(tmp_path, fresh)
    assert bits(fresh) == bits(state)
    assert fresh["model"].held is held and fresh["bare"] is bare
    assert fresh["notes"]["deep"][0] is fresh["notes"]["again"] is tied
    if kind == "scaled":
        assert (held.largest, fresh["notes"]["new"].largest) == (
            held.scales.max(),
            state["notes"]["new"].largest,
        )
    with torch.serialization.safe_globals([TwoTensor, Scaled]):
        assert bits(distckpt.read(tmp_path, only=list(state))) == bits(state)


@pytest.mark.parametrize("ranks", [0, 2])
def test_momentum_on_a_sparse_embedding_resumes(tmp_path, ranks):
    def make(seed):
        seed_all(seed)
        model = nn.EmbeddingBag(30, 4, sparse=True)
        model = nn.parallel.DistributedDataParallel(model) if ranks else model
        rank_seed(seed)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    check_resume(tmp_path, ranks, make, step=stepper(lambda: torch.randint(30, (4, 3))), observe=bits)
    assert distckpt.read(tmp_path)["optimizer"]["state"]["weight"]["momentum_buffer"].is_sparse


def test_a_sparse_parameter_that_only_the_optimizer_holds_returns(tmp_path):
    saved, fresh = (nn.Parameter(graph(density).to_sparse()) for density in (0.9, 0.2))
    save(tmp_path, {"optimizer": torch.optim.SGD([saved])})
    load(tmp_path, {"optimizer": torch.optim.SGD([fresh])})
    assert bits(fresh) == bits(saved)


def test_sparse_buffers_that_differ_return_to_their_ranks_and_on_a_resize_are_the_first(tmp_path):
    def make(density):
        rank_seed(0)
        (model := nn.Module()).register_buffer("held", graph(density).to_sparse())
        return {"model": model}

    def write():
        save(tmp_path, state := make(0.7))
        return bits(state)

    def read():
        load(tmp_path, state := make(0.2))
        return bits(state)

    saved = on(2, write)
    assert on(2, read) == saved and saved[0] != saved[1]
    assert read() == saved[0]


def test_the_remedies_for_a_weight_that_cannot_take_what_was_saved_work(tmp_path):
    def model(weight):
        return {"model": nn.ParameterDict({"it": nn.Parameter(weight, False)})}

    def into_shards():
        with pytest.raises(StateMismatchError, match="Load it before sharding"):
            load(tmp_path / "packed", model(sharded(lambda rows: scaled(len(rows)))))

    save(tmp_path / "dense", dense := model(torch.rand(6, 2)))
    save(tmp_path / "packed", packed := model(scaled(6)))
    with pytest.raises(StateMismatchError, match="before quantizing or converting"):
        load(tmp_path / "dense", model(scaled(6)))
    on(2, into_shards)
    for name, saved, fresh in (("dense", dense, torch.rand(6, 2)), ("packed", packed, scaled(6))):
        load(tmp_path / name, state := model(fresh))
        assert bits(state) == bits(saved)


def test_a_subclass_that_has_changed_is_no_damage(tmp_path, monkeypatch):
    save(tmp_path, saved := {"notes": {"it": scaled()}})
    with monkeypatch.context() as patch, pytest.raises(StateMismatchError, match="version of that class"):
        patch.setattr(Scaled, "__tensor_unflatten__", lambda parts, *_: parts["renamed"])
        load(tmp_path, {"notes": {"it": scaled()}})
    load(tmp_path, fresh := {"notes": {"it": scaled()}})
    assert bits(fresh) == bits(saved)


def test_the_remedy_for_a_nested_tensor_works(tmp_path):
    ragged = torch.nested.nested_tensor([torch.rand(2), torch.rand(3)], layout=torch.jagged)
    with pytest.raises(UnsupportedValueError, match=r"'ragged'.*unbind"):
        save(tmp_path, {"notes": {"ragged": ragged}})
    save(tmp_path, {"notes": {"ragged": ragged.unbind()}})
    assert bits(distckpt.read(tmp_path)["notes"]["ragged"]) == bits(ragged.unbind())


def test_the_remedies_for_one_file_work(tmp_path):
    weights = {"adjacency": graph(1).to_sparse()}
    with pytest.raises(UnsupportedValueError, match=r"'adjacency'.*ends in \.pt"):
        distckpt.save_file(weights, tmp_path / "it.safetensors")
    distckpt.save_file(weights, tmp_path / "it.pt")
    assert bits(torch.load(tmp_path / "it.pt")) == bits(weights)


def dynamic(layer):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer, nn.LayerNorm(4)), {type(layer)})


@pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: {"model": it, "epoch": 3}], ids=["bare", "in a dict"]
)
def test_a_dynamically_quantized_model_is_imported_with_its_weights_or_not_at_all(tmp_path, wrap):
    saved, fresh, x = dynamic(nn.Linear(4, 4)), dynamic(nn.Linear(4, 4)), torch.rand(2, 4)
    torch.save(wrap(saved.state_dict()), tmp_path / "linear.pt")
    import_checkpoint(tmp_path / "linear.pt", tmp_path / "linear")
    load(tmp_path / "linear", {"model": fresh}, only=["model"])
    assert torch.equal(fresh(x), saved(x))
    assert main(["export", str(tmp_path / "linear"), str(tmp_path / "out.safetensors")]) != 0
    assert main(["export", str(tmp_path / "linear"), str(tmp_path / "out.pt")]) == 0
    assert bits(torch.load(tmp_path / "out.pt", weights_only=False)) == bits(saved.state_dict())
    torch.save(wrap(dynamic(nn.LSTM(4, 4)).state_dict()), tmp_path / "lstm.pt")
    with pytest.raises(UnsupportedValueError, match=r"cannot be imported.*_all_weight_values"):
        import_checkpoint(tmp_path / "lstm.pt", tmp_path / "lstm", allow_pickle=True)


def test_a_dynamically_quantized_model_returns(tmp_path):
    saved, fresh, x = dynamic(nn.Linear(4, 4)), dynamic(nn.Linear(4, 4)), torch.rand(2, 4)
    save(tmp_path, {"model": saved})
    load(tmp_path, {"model": fresh})
    assert torch.equal(fresh(x), saved(x))


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_narrow_floats_go_into_one_safetensors_file_under_their_own_names(tmp_path, name):
    library = pytest.importorskip("safetensors.torch")
    pytest.importorskip("safetensors", minversion="0.8" if name.endswith("uz") else "0.7")
    weights = {"it": torch.arange(6, dtype=torch.uint8).view(2, 3).view(getattr(torch, name))}
    distckpt.save_file(weights, tmp_path / "saved.safetensors")
    save(tmp_path / "run", {"model": weights})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported.safetensors")]) == 0
    for file in (tmp_path / "saved.safetensors", tmp_path / "exported.safetensors"):
        assert bits(library.load_file(file)) == bits(weights)
        assert main(["verify", str(file)]) == 0


def test_sparse_indices_out_of_range_are_damage(tmp_path):
    wrong = torch.sparse_coo_tensor([[10**9]], [1.0], (3,), check_invariants=False)
    save(tmp_path, {"notes": {"wrong": wrong}})
    for call in (lambda: distckpt.read(tmp_path), lambda: load(tmp_path, {"notes": {}})):
        with pytest.raises(CorruptCheckpointError, match="sparse"):
            call()


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (graph(1).to_sparse(), graph(1)),
        (graph(1), graph(1).to_sparse()),
        (graph(1).to_sparse(), torch.eye(2).to_sparse()),
        (scaled(), TwoTensor(torch.rand(3, 2), torch.rand(3, 2))),
        (scaled(), Scaled(torch.ones(3, 2, dtype=torch.int8), torch.rand(1), 0.0)),
    ],
    ids=range(5),
)
def test_a_buffer_of_another_kind_is_a_mismatch_and_stays_as_it_is(tmp_path, saved, fresh):
    models = nn.Module(), nn.Module()
    for model, tensor in zip(models, (saved, fresh), strict=True):
        model.register_buffer("held", tensor)
    before = bits(fresh)
    save(tmp_path, {"model": models[0]})
    with pytest.raises(StateMismatchError, match="model/held"):
        load(tmp_path, {"model": models[1]})
    assert load(tmp_path, {"model": models[1]}, strict=False).mismatched == ("model/held",)
    assert bits(models[1].held) == before


def test_an_unknown_subclass_is_read_as_its_parts_and_loads_once_it_is_registered(tmp_path, capsys):
    save(tmp_path / "run", {"notes": {"q": (saved := scaled()), "adjacency": graph(1).to_sparse()}})
    assert_same(distckpt.read(tmp_path / "run")["notes"]["q"], {"codes": saved.codes, "scales": saved.scales})
    assert main(["inspect", str(tmp_path / "run"), "--item", "notes"]) == 0
    assert "q.codes" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "notes.pt")]) == 0
    assert bits(torch.load(tmp_path / "notes.pt")) == bits(distckpt.read(tmp_path / "run")["notes"])
    with pytest.raises(UnsupportedValueError, match=r"add_safe_globals\(\[Scaled\]\)"):
        load(tmp_path / "run", {"notes": (fresh := {})})
    with torch.serialization.safe_globals([Scaled]):
        load(tmp_path / "run", {"notes": fresh})
    assert bits(fresh["q"]) == bits(saved)


def sharded(make_local, rows=6):
    mesh, rank = init_device_mesh("cpu", (dist.get_world_size(),)), dist.get_rank()
    local = make_local(torch.arange(rows * 2.0).view(rows, 2).chunk(mesh.size())[rank])
    spec = DTensor.from_local(
        torch.empty(local.shape), mesh, [Shard(0)], shape=(rows, 2), stride=(2, 1)
    )._spec
    return DTensor(local, spec, requires_grad=False)


@pytest.mark.parametrize("format", FORMATS)
def test_a_sharded_subclass_reshards_if_its_parts_follow_it_and_else_needs_the_same_layout(tmp_path, format):
    def make(factor):
        rank_seed(factor)
        return {
            "follows": {"it": sharded(lambda rows: TwoTensor(rows * factor, -rows))},
            "packed": {"it": sharded(lambda rows: scaled(len(rows)), 5)},
        }

    def write():
        state, fresh = make(1), make(7)
        save(tmp_path, {name: Replicated(item) for name, item in state.items()}, format=format)
        load(tmp_path, fresh)
        assert bits(fresh) == bits(state)
        with pytest.raises(UnsupportedValueError, match=r"'it'.*CheckpointManager"):
            distckpt.save_file(state["packed"], tmp_path / "it.pt")

    def resize():
        fresh = make(7)
        with pytest.raises(StateMismatchError, match=r"packed/it.*the sharding that saved it"):
            load(tmp_path, fresh, on_resize="reset")
        assert bits(fresh) == bits(make(7))
        load(tmp_path, fresh, only=["follows"])
        assert bits(fresh["follows"]) == bits(make(1)["follows"])

    on(2, write)
    on(3, resize)
    found = distckpt.read(tmp_path)
    assert found["follows"]["it"]["a"].flatten().tolist() == list(range(12))
    assert {name: len(shard["scales"]) for name, shard in found["packed"]["it"].items()} == {
        "0:3,0:2": 3,
        "3:5,0:2": 2,
    }
    assert main(["diff", str(tmp_path), str(tmp_path)]) == 0


def test_a_subclass_in_shards_is_kept_by_trainable_and_follows_a_rename(tmp_path):
    def make(seed, name):
        rank_seed(seed)
        return nn.ParameterDict({name: nn.Parameter(sharded(lambda rows: scaled(len(rows))), False)})

    def run():
        saved, fresh, renamed = make(1, "old"), make(7, "old"), make(7, "new")
        save(tmp_path, {"model": distckpt.Trainable(saved)})
        load(tmp_path, {"model": distckpt.Trainable(fresh)})
        load(tmp_path, {"model": renamed}, rename={"old": "new"})
        assert bits(fresh["old"]) == bits(renamed["new"]) == bits(saved["old"])

    on(2, run)


@pytest.fixture(scope="module")
def torchao():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("optim", "float8", "quantization", "prototype.quantized_training"):
            pytest.importorskip(f"torchao.{name}")
    with torch.compiler.set_stance("force_eager"):
        yield pytest.importorskip("torchao")


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


@pytest.mark.parametrize(
    ("name", "ranks", "rows"),
    [("AdamW8bit", 0, 64), ("AdamWFp8", 0, 64), ("AdamW4bit", 2, 128), ("AdamW8bit", 2, 129)],
)
def test_low_bit_optimizers_resume(tmp_path, torchao, name, ranks, rows):
    """With 129 rows, one rank's state is quantized and the other's is not."""

    def make(seed):
        seed_all(seed)
        model = shard(nn.Linear(64, rows)) if dist.is_initialized() else nn.Linear(64, rows)
        rank_seed(seed)
        return {"model": model, "optimizer": getattr(torchao.optim, name)(model.parameters())}

    def resize():
        with pytest.raises(StateMismatchError, match="the sharding that saved it"):
            load(tmp_path, make(7))
        load(tmp_path, state := make(7), strict=False)
        assert list(map(len, state["optimizer"].state.values())) == [3]  # the bias has ordinary state
        stepper(lambda: torch.randn(4, 64))(state)

    end = check_resume(tmp_path, ranks, make, step=stepper(lambda: torch.randn(4, 64)), observe=bits)
    assert "OptimState" in repr(end["optimizer"])
    if ranks:
        on(0, resize)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_low_bit_optimizer_resumes_under_fsdp1(tmp_path, torchao, use_orig_params):
    """With `use_orig_params`, one rank's run of the weight has quantized state, and the other's has not."""

    def make(seed):
        seed_all(seed)
        layer = nn.Linear(63, 128)
        model = FullyShardedDataParallel(
            layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        rank_seed(seed)
        return {"model": model, "optimizer": torchao.optim.AdamW8bit(model.parameters())}

    step = stepper(lambda: torch.randn(4, 63))
    check_resume(tmp_path, 2, make, step=step, observe=lambda it: bits(it["optimizer"]))
    assert (
        type(distckpt.read(tmp_path)["optimizer"]["state"]["weight"]["exp_avg"]).__name__ == "OptimState8bit"
    )


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"]
)
def test_quantized_weights_return(tmp_path, torchao, config):
    def make():
        torchao.quantization.quantize_(
            model := nn.Sequential(nn.Linear(32, 8)), getattr(torchao.quantization, config)()
        )
        return model

    saved, fresh, other, x = make(), make(), make(), torch.rand(2, 32)
    save(tmp_path, {"model": saved})
    load(tmp_path, {"model": fresh})
    other.load_state_dict(distckpt.read(tmp_path)["model"])
    assert bits(fresh) == bits(other) == bits(saved) and torch.equal(fresh(x), saved(x))


def test_nf4_weights_return(tmp_path, torchao):
    to_nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor").to_nf4
    saved, fresh = (nn.ParameterList([nn.Parameter(to_nf4(torch.rand(64, 256)), False)]) for _ in "ab")
    save(tmp_path, {"model": saved})
    load(tmp_path, {"model": fresh})
    assert torch.equal(fresh[0].get_original_weight(), saved[0].get_original_weight())


def test_int8_weights_train_on_under_fsdp2(tmp_path, torchao):
    def make(seed):
        seed_all(seed)
        model = nn.Sequential(nn.Linear(32, 8))
        torchao.quantization.quantize_(
            model, torchao.prototype.quantized_training.int8_weight_only_quantized_training()
        )
        model = shard(model)
        rank_seed(seed)
        return {"model": model, "optimizer": torchao.optim._AdamW(model.parameters(), 0.05)}

    end = check_resume(tmp_path, 2, make, step=stepper(lambda: torch.randn(4, 32)), observe=bits)
    assert "Int8QuantizedTraining" in repr(end["model"])


def test_float8_all_gather_resumes_reshards_and_is_an_ordinary_weight_to_others(tmp_path, torchao):
    def make(seed):
        seed_all(seed)
        config = torchao.float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = shard(
            torchao.float8.convert_to_float8_training(nn.Sequential(nn.Linear(16, 48)), config=config)
        )
        rank_seed(seed)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(state):
        loss = stepper(lambda: torch.randn(16, 16))(state)
        torchao.float8.precompute_float8_dynamic_scale_for_fsdp(state["model"])
        return loss

    def resize(root):
        load(root, state := make(7), only=["model"])
        distckpt.save_file(state["model"].state_dict(), tmp_path / "gathered.safetensors")
        return state["model"][0].weight._local_tensor._tensor

    run, plain = tmp_path / "run", nn.Sequential(nn.Linear(16, 48))
    end = check_resume(run, 2, make, step=step, observe=bits, before=1, after=1)
    assert "_precomputed_scale" in repr(end["model"])
    load(run, {"model": plain}, only=["model"])
    save(tmp_path / "plain", {"model": plain})
    for shards in zip(*on(3, lambda: [resize(run), resize(tmp_path / "plain")]), strict=True):
        assert torch.equal(torch.cat(shards), plain[0].weight)
    assert main(["export", str(run), str(tmp_path / "model.safetensors")]) == 0
    for name in ("model", "gathered"):
        found = pytest.importorskip("safetensors.torch").load_file(tmp_path / f"{name}.safetensors")
        assert_same(found["0.weight"], plain[0].weight.data)
