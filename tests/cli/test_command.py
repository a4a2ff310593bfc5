"""What all subcommands share: usage errors, safe output, URLs and start-up."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch

from distckpt import CheckpointManager, read
from distckpt.cli import listing, main
from tests.cli.support import REPOSITORY, at, begin_save, data_file, flip, python, run_of, save
from tests.support.ranks import FORK

HOSTILE = "[red]a[/b]:smile:\x1b]0;b\x07\x9b2J\r\u202e"


def in_terminal(arguments, width):
    """What a command writes to a terminal of that width."""

    def run():
        sys.stdout = sys.stderr = os.fdopen(theirs, "w", encoding="utf-8")
        for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            os.environ.pop(name, None)
        os.environ.update(COLUMNS=str(width), TERM="xterm")
        main([str(each) for each in arguments])

    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    process = FORK.Process(target=run)
    process.start()
    os.close(theirs)
    data = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
        while piece := screen.read(65536):
            data += piece
    process.join()
    return data.decode()


def unstyled(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list run", "invalid choice: 'list'"),
        ("ls", "required: ROOT\n  See `distckpt ls --help`."),
        ("ls run --jsno", "unrecognized arguments: --jsno"),
        ("--hlep", "unrecognized arguments: --hlep"),
        ("prune run --keep-last=--", "--keep-last cannot be '--'"),
        ("import nowhere.pt new\udcff", "not valid UTF-8"),
        ("prune run --keep-l 1", "unrecognized arguments"),
        ("ls nowhere", "nowhere does not exist"),
        ("verify nowhere", "nowhere does not exist"),
        ("verify step-00000009", "does not exist"),
        ("prune nowhere", "nowhere does not exist"),
        ("verify empty", "no checkpoint of a kind"),
        ("inspect empty", "holds no checkpoint. Check the path."),
        ("inspect run/step-00000001/manifest.json", "is a file"),
        ("inspect run --step 7", "has no step 7. It has 1, 2."),
        ("inspect run --step -1", "is not a step"),
        ("inspect run --step " + "9" * 5000, "is not a step"),
        ("inspect run/step-00000001 --step 2", "is one checkpoint"),
        ("inspect run --item modle", "The items are: model, optimizer"),
        ("diff run run --step 1 --step 2 --step 1", "once for both"),
        ("prune run/step-00000001", "is one checkpoint's directory"),
        ("prune run --keep-last -1", "--keep-last"),
        ("export run out.pt --dtype int8", "not one of float32"),
        ("export run out --format onnx", "--format"),
        ("import nowhere.pt new", "nowhere.pt"),
        ("import nowhere.pt new.pt", "is named like a file"),
        ("import nowhere.pt run/step-00000001", "is one checkpoint's directory"),
        ("ls s3:/bucket/run", "lost a slash"),
        ("ls nonsense://bucket/run", "unknown protocol"),
    ],
    ids=lambda value: value[:40],
)
def test_a_users_mistake_gets_status_2_and_one_message(cli, sharded, monkeypatch, line, message):
    monkeypatch.chdir(sharded.parent)
    os.mkdir("empty")
    result = cli(*line.split(), status=2)
    assert message in result.err
    assert not result.out
    assert sorted(os.listdir()) == ["empty", "run"]


def test_a_bad_checkpoint_gets_status_1_and_advice_for_the_command_line(cli, tmp_path):
    root = run_of(run_of(tmp_path / "run", {1: 1.0, 5: 1.0}), {2: 1.0}, back_to=1)
    assert f"give its directory, '{at(root, 5)}'" in cli("inspect", root, "--step", 5, status=2).err
    data_file(at(root, 2)).unlink()
    begin_save(root, 3)
    for command, *rest in (["inspect"], ["diff", at(root, 1)], ["export", tmp_path / "out.pt"]):
        assert "Choose another with --step" in cli(command, root, *rest, status=1).err
        assert "is missing" in cli(command, at(root, 2), *rest, status=1).err
        assert "not complete" in cli(command, at(root, 3), *rest, status=1).err


@pytest.mark.parametrize("metric", [None, "accuracy"])
def test_a_root_with_no_best_checkpoint_says_what_to_type(cli, tmp_path, metric):
    run_of(tmp_path, {1: 1.0}, metric=metric)
    assert "Choose a step" in cli("inspect", tmp_path, "--step", "best", status=2).err


def test_a_bug_is_not_reported_as_a_bad_checkpoint(monkeypatch, capsys):
    monkeypatch.setattr(listing, "run", lambda *_: 1 / 0)
    assert main(["ls", "run"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_no_arguments_show_the_help(cli):
    assert cli(status=2).out == cli("--help").out


def test_a_command_runs_with_its_streams_closed(sharded, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert [main(["verify", str(sharded), *more]) for more in ([], ["--step", "9"])] == [0, 2]


def test_ctrl_c_gives_status_130_and_no_traceback(cli, monkeypatch):
    monkeypatch.setattr(listing, "run", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    cli("ls", "run", status=130)


def test_the_manual_names_every_command_and_option(cli):
    def options(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))

    manual = (REPOSITORY / "docs" / "cli.md").read_text()
    commands = re.findall(r"^    (\w[\w-]*)", cli("--help").out, re.MULTILINE)
    assert options(manual) == {name for each in commands for name in options(cli(each, "--help").out)}
    assert [name for name in commands if f"\n## {name}\n" not in manual] == []


@pytest.fixture
def hostile(tmp_path):
    """Command lines that show text from paths, keys, values and metrics."""
    root = tmp_path / HOSTILE
    notes = {HOSTILE: torch.zeros(1), f"{HOSTILE}\n": HOSTILE}
    with CheckpointManager(root, {"model": notes}, metric=HOSTILE) as manager:
        for step in (1, 2, 3):
            notes[HOSTILE] += 1
            manager.save(step, {HOSTILE: 1})
    flip(data_file(at(root, 3)))
    (at(root, 4) / "junk").mkdir(parents=True)
    (at(root, 4) / "junk" / "file").touch()
    return [
        (0, ["ls", root]),
        (0, ["inspect", at(root, 1)]),
        (1, ["verify", root]),
        (0, ["diff", at(root, 1), at(root, 2)]),
        (0, ["prune", root, "--keep-best", 1, "--dry-run"]),
        (0, ["export", at(root, 1), root / "out.pt", "--force"]),
        (2, ["export", at(root, 1), root / "out.safetensors"]),
        (2, ["ls", root, HOSTILE]),
        (2, ["ls", root / "missing\udcff"]),
    ]


def test_no_markup_or_escape_gets_through_a_pipe(cli, hostile):
    for status, arguments in hostile:
        for flags in ([], ["--json"]):
            result = cli(*arguments, *flags, status=status)
            text = result.out + result.err
            assert "[red]a[/b]:smile:" in text
            assert text.replace("\n", "").isprintable(), text


@pytest.mark.parametrize("width", [30, 300])
def test_no_markup_or_escape_gets_through_to_a_terminal(hostile, width):
    for _, arguments in hostile:
        text = in_terminal(arguments, width)
        assert "Traceback" not in text
        assert not re.search("\x1b]|\x07|\x9b|\u202e", text)
        assert width == 30 or "[red]a[/b]:smile:" in text


@pytest.mark.parametrize("width", [24, 60])
def test_a_narrow_terminal_folds_tables_and_cuts_nothing(sharded, width):
    lines = unstyled(in_terminal(["inspect", sharded, "--item", "optimizer"], width)).splitlines()[3:]
    assert max(map(len, lines)) <= width
    assert "…" not in "".join(lines)


def test_long_work_shows_a_bar_on_a_terminal_only(cli, sharded):
    assert "Verifying" in in_terminal(["verify", sharded], 80)
    assert cli("verify", sharded).err == ""


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_nothing_is_unpickled_without_the_flag(cli, tmp_path):
    sprung = tmp_path / "sprung"
    root = save(tmp_path / "run", {"model": {"w": torch.ones(1), "trap": Trap(sprung)}}, allow_pickle=True)
    torch.save({"model": {"w": torch.ones(1)}, "trap": Trap(sprung)}, tmp_path / "foreign.pt")
    assert "<pickled; not loaded>" in cli("inspect", root).out
    cli("verify", root)
    cli("diff", root, root)
    assert "--allow-pickle" in cli("export", root, tmp_path / "out.pt", status=2).err
    main(["verify", str(tmp_path / "foreign.pt")])
    main(["import", str(tmp_path / "foreign.pt"), str(tmp_path / "imported")])
    assert not sprung.exists()
    cli("export", root, tmp_path / "out.pt", "--allow-pickle")
    assert sprung.exists()


def test_import_reports_what_it_carried_over(cli, tmp_path):
    torch.save({"model": {"module.w": torch.ones(2)}, "step": 7}, tmp_path / "old.pt")
    report = cli("import", tmp_path / "old.pt", tmp_path / "run", "--json").json
    assert list(report) == ["kind", "path", "step", "size_bytes", "carried", "omitted", "notes"]
    assert (report["path"], report["step"]) == (str(at(tmp_path / "run", 7)), 7)
    assert report["carried"][0]["item"] == "model"
    assert read(report["path"])["model"]["w"].tolist() == [1, 1]
    assert "step-00000009" in cli("import", tmp_path / "old.pt", tmp_path / "run", "--step", 9).out
    (tmp_path / "old.pt").write_bytes((tmp_path / "old.pt").read_bytes()[:200])
    cli("import", tmp_path / "old.pt", tmp_path / "other", status=1)


@pytest.mark.parametrize("place", ["memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_every_command_works_on_a_url(cli, request, monkeypatch, place):
    protocol, place = place, request.getfixturevalue(place)
    monkeypatch.setitem(fsspec.config.conf, protocol, place.options)  # what FSSPEC_S3 sets
    root = run_of(place.url, {1: 0.1, 2: 0.2, 3: 0.3}, metric="loss")
    assert [row[-1] for row in cli("ls", root).rows] == ["STATUS", "best", "ok", "latest"]
    assert cli("inspect", root, "--step", "best", "--json").json["path"] == f"{root}/step-00000001"
    assert "Removed 1" in cli("prune", root, "--keep-last", 2).out
    assert "2 ok" in cli("verify", root).out
    for name, format in {"a.pt": "pt", "a.safetensors": "safetensors", "hf": "hf", "dcp": "dcp"}.items():
        out = f"{root}-exports/{name}"
        cli("export", root, out, "--step", 2, "--format", format)
        cli("export", root, out, "--format", format, status=2)
        cli("export", root, out, "--format", format, "--force")
        cli("verify", out)
        cli("import", out, f"{root}-{format}", "--step", 1)
        assert cli("diff", root, f"{root}-{format}", "--item", "model", "--json").json["same"]


def test_help_ls_inspect_verify_and_prune_do_not_import_torch(sharded):
    script = """if True:
        import sys
        from distckpt.cli import main
        assert main(["--help"]) == main(["export", "--help"]) == 0
        for command in ("ls", "inspect", "verify", "prune"):
            assert main([command, sys.argv[1]]) == 0
        assert not {"torch", "numpy", "fsspec"} & set(sys.modules)
    """
    assert python("-c", script, sharded, stdout=subprocess.DEVNULL).wait() == 0


@pytest.mark.slow
def test_a_closed_pipe_and_an_ascii_locale_leave_the_status_true(tmp_path):
    root = run_of(tmp_path / "größe", {1: 1.0})
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = python("-m", "distckpt", "verify", root, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 0)
