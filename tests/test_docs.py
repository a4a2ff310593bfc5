"""The manual's examples run, its links lead somewhere, and it stays short."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest

import distckpt
from distckpt.cli import main
from tests.support.bits import bits
from tests.support.ranks import run_alone, run_ranks, try_ranks

TOP = Path(__file__).parents[1]
GUIDES = sorted((TOP / "docs" / "guides").glob("*.md"))
MANUAL = [TOP / "README.md", *GUIDES, *sorted((TOP / "docs").glob("*.md"))]
FOR_CONTRIBUTORS = [TOP / "CONTRIBUTING.md", TOP / "tests" / "README.md"]
XLA_GUIDE = TOP / "docs" / "guides" / "tpu.md"  # tests/xla/test_examples.py runs it
WORDS_IN_RELEASE_0_1_0 = 20_953


def name_of(page):
    return page.relative_to(TOP).as_posix()


def examples(page):
    """Each block of Python, and in a guide each block of `distckpt` commands, as (language, text)."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [
        (language, text)
        for language, text in blocks
        if language == "python" or (page in GUIDES and text.startswith("distckpt "))
    ]


def run_examples(page):
    scope = {"__name__": "__main__"}
    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), scope)
        else:
            for line in text.splitlines():
                assert main(shlex.split(line, comments=True)[1:]) == 0, line


@pytest.mark.parametrize(
    "page", [each for each in MANUAL if examples(each) and each != XLA_GUIDE], ids=name_of
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_alone(run_examples, page)


def test_no_guide_has_python_that_is_not_run():
    assert [page.name for page in GUIDES if "```py\n" in page.read_text()] == []


class TestTheNanoGptMove:
    """The guide's first block builds the objects, and its second trains for 45 steps."""

    setup, loop = (text for _, text in examples(TOP / "docs" / "guides" / "own-loop.md")[:2])

    def job(self, rank, loop, killed_at=None):
        """The loss at each step that `loop` takes, and the weights that it ends with."""
        scope, losses = {}, {}
        exec(self.setup, scope)
        state, train_step = scope["build"]()

        def recorded(step):
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            losses[step] = train_step(step).item()

        scope["build"] = lambda: (state, recorded)
        exec(loop, scope)
        return losses, bits(state["model"].state_dict())

    @pytest.mark.parametrize("ranks", [1, 2])
    def test_a_killed_run_ends_as_one_that_never_saved(self, ranks, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        group = {"process_group": ranks > 1}
        plain = "_, train_step = build()\nfor step in range(1, 46): train_step(step)"
        expected = run_ranks(ranks, self.job, plain, **group)
        killed = try_ranks(ranks, self.job, self.loop, 27, **group)
        assert -signal.SIGKILL in [each.exitcode for each in killed]
        assert run_ranks(ranks, self.job, self.loop, **group) == [
            ({step: losses[step] for step in range(21, 46)}, weights) for losses, weights in expected
        ]

    def test_running_it_again_once_finished_changes_nothing(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        run_alone(self.job, 0, self.loop)
        finished = distckpt.list_checkpoints("runs/gpt")
        assert finished[-1].step == 45 and "val_loss" in finished[-1].metrics
        assert run_alone(self.job, 0, self.loop)[0] == {}
        assert distckpt.list_checkpoints("runs/gpt") == finished

    def test_check_resume_names_the_batch_if_it_is_left_out(self):
        def check():
            exec(self.setup.replace(', "prefetched": prefetched', ""), scope := {})
            with pytest.raises(distckpt.StateMismatchError, match=r"Not restored: .*prefetched"):
                distckpt.check_resume(scope["build"])

        run_alone(check)


@pytest.mark.parametrize("page", MANUAL + FOR_CONTRIBUTORS, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_pages_that_code_mentions_exist():
    folders = ("distckpt", "examples", "launch_scripts", "benchmarks", "configs")
    files = [path for name in folders for path in (TOP / name).rglob("*.*") if path.suffix != ".pyc"]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [page for page in named if not (TOP / page).exists()] == []


def test_the_readme_lists_every_page():
    readme = MANUAL[0].read_text()
    assert [page.name for page in MANUAL[1:] if f"({name_of(page)})" not in readme] == []


def test_the_guides_are_short_and_the_manual_has_not_grown():
    def words(pages):
        return sum(len(page.read_text().split()) for page in pages)

    assert words(GUIDES) < 6000
    assert words([TOP / "README.md", *(TOP / "docs").rglob("*.md")]) <= WORDS_IN_RELEASE_0_1_0
