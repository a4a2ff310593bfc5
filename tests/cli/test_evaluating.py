import shlex
import sys

from tests.cli.support import at, run_of


def test_late_metrics_and_pins_show_in_ls_and_count_in_path_and_prune(cli, tmp_path):
    root = run_of(tmp_path / "run", {1: 0.9, 2: 0.8, 3: 0.7, 4: 0.6}, metric="loss")
    assert cli("add-metrics", root, "loss=0.1", "a=b=2", "--step=2", "--json").json["metrics"] == {
        "loss": 0.1,
        "a=b": 2,
    }
    assert cli("path", root, "--step=best").out == f"{at(root, 2)}\n"
    assert cli("path", root).out == f"{at(root, 4)}\n"
    cli("pin", at(root, 1))
    assert cli("ls", root).rows[1][-2:] == ["ok", "pinned"]
    for kept in ([1, 2, 4], [2, 4]):
        assert [each["step"] for each in cli("prune", root, "--keep-best=1", "--json").json["kept"]] == kept
        cli("unpin", root, "--step", kept[0])
    assert "--step" in cli("pin", root, status=2).err
    assert "val_loss=2.31" in cli("add-metrics", at(root, 2), "0.5", status=2).err


def test_watch_runs_a_command_on_each_checkpoint_that_lacks_the_metric(cli, tmp_path):
    root = run_of(tmp_path / "run", {1: 0.9, 2: 0.8})
    cli("add-metrics", at(root, 1), "val=1")
    script = (
        "import distckpt as d, sys; d.add_metrics(sys.argv[1], {'val': 2}); assert 'torch' not in sys.modules"
    )
    options = ["--metric=val", "--timeout=0"]
    assert "status 1" in cli("watch", root, *options, "--run=false", status=3).err
    assert (
        cli("watch", root, *options, "--run", shlex.join([sys.executable, "-c", script])).out
        == f"{at(root, 2)}\n"
    )
    assert cli("watch", root, *options).out == ""
