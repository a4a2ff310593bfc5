from distckpt.run import probe
from distckpt.storage import open_directory
from tests.unattended.support import Run, names_in


def test_a_save_sweeps_up_the_probe_of_a_killed_job_but_not_that_of_a_starting_one(root):
    probe.leave(open_directory(root))
    with Run(root) as run:
        starting = probe.leave(open_directory(root))
        run.save(1)
    assert names_in(root) == [starting, "step-00000001"]
