"""slurm_job.sh on a real controller and two real nodes."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from tests.cluster.network import TOOLS, Network
from tests.test_example import REPOSITORY, SCRIPTS
from tests.unattended.support import eventually, steps_in
from tests.unattended.test_launchers import arguments, assert_as_if_uninterrupted

pytestmark = pytest.mark.servers

CONFIGURATION = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
PluginDir={plugins}
AuthInfo=socket=/run/munge.socket,cred_expire=30
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=alpha,beta CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, network, folder):
        self._folder = folder
        (plugins,) = TOOLS.glob("usr/lib/*/slurm-wlm")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(plugins=plugins))
        self._environment = os.environ | {
            "PATH": f"{TOOLS}/usr/bin:{TOOLS}/usr/sbin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PYTHON": sys.executable,
            "PYTHONPATH": str(REPOSITORY),
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        machines = [network.boot(name) for name in ("alpha", "beta")]
        self._head = machines[0]
        for machine in machines:
            machine.run("mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run")
            files = [f"--{kind}-file=/run/munge.{kind}" for kind in ("pid", "log", "seed")]
            munge = ["munged", "--force", "--socket=/run/munge.socket", f"--key-file={folder}/key", *files]
            machine.run(*munge, env=self._environment)
        self._daemon(self._head, "slurmctld-wlm", "-D")
        for machine in machines:
            self._daemon(machine, "slurmd-wlm", "-D", "-d", TOOLS / "usr/sbin/slurmstepd-wlm")
        eventually(lambda: self("sinfo", "--noheader", "--format=%D %t") == "2 idle", 60)

    def _daemon(self, machine, *command):
        with (self._folder / f"{command[0]}-{machine.name}.log").open("w") as log:
            subprocess.Popen([*machine.inside, *command], stdout=log, stderr=log, env=self._environment)

    def __call__(self, *command, **variables):
        return self._head.run(*command, env=self._environment | variables)

    def submit(self, *arguments, options=(), **variables):
        place = [
            "--parsable",
            "--nodes=2",
            "--ntasks-per-node=1",
            f"--output={self._folder}/%j.log",
            *options,
        ]
        return self("sbatch", *place, SCRIPTS / "slurm_job.sh", *arguments, **variables)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def found(self, job, pattern):
        log = self._folder / f"{job}.log"
        return re.findall(pattern, log.read_text()) if log.exists() else []

    def ended(self, job):
        eventually(
            lambda: self.field(job, "JobState") in ("PENDING", "COMPLETED", "FAILED", "CANCELLED"), 100
        )
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with closing(Network(folder, ["alpha", "beta"])) as network:
        yield Slurm(network, folder)


def test_a_job_saves_on_its_warning_requeues_itself_and_resumes_exactly(slurm, tmp_path):
    def trains(life):
        eventually(lambda: slurm.found(job, rf"(?s)(?:starting after step .*?){{{life}}}step \d+: loss"), 100)

    root = tmp_path / "run"
    job = slurm.submit(*arguments("ddp", root))
    trains(1)
    # The controller looks at time limits twice a minute. Every step until then would be one to repeat below.
    (rank,) = slurm.found(job, r"rank 0 is process (\d+)")
    slurm("bash", "-c", f"kill -STOP {rank}")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    eventually(lambda: slurm.found(job, r"STEP \S+ ON \S+ CANCELLED"), 100)
    slurm("bash", "-c", f"kill -CONT {rank} || true")
    assert slurm.ended(job) == ("PENDING", 1)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # sooner, and its nodes would refuse it
    trains(2)
    slurm("scancel", job)
    assert slurm.ended(job) == ("CANCELLED", 1)

    stops = [int(step) for step in slurm.found(job, r"stopping on SIGTERM; step (\d+) is saved")]
    assert steps_in(root) == stops and len(stops) == 2
    assert slurm.found(job, r"step (\d+): loss") == [str(step) for step in range(1, stops[-1] + 1)]
    assert_as_if_uninterrupted(root, "ddp", 2, tmp_path / "reference")


@pytest.mark.parametrize(
    ("event", "status", "options", "result"),
    [
        ("warning", 143, ["--array=7"], ("PENDING", 1)),
        ("warning", 0, [], ("COMPLETED", 0)),
        ("crash", 1, [], ("FAILED", 0)),
    ],
)
def test_only_a_job_that_ran_out_of_time_is_requeued(slurm, tmp_path, event, status, options, result):
    task = tmp_path / "my task.sh"
    task.write_text(
        f"trap 'exit {status}' TERM\n"
        'echo "$RANK of $WORLD_SIZE on $SLURMD_NODENAME meets at $MASTER_ADDR with $1"\n'
        "while true; do sleep 0.1; done"
    )
    job = slurm.submit("a $b 'c'", options=options, TRAINER=str(task), PYTHON="bash")
    lines = eventually(lambda: len(found := slurm.found(job, r"\d of 2 on .*")) == 2 and found, 60)
    assert sorted(lines) == [
        f"{rank} of 2 on {name} meets at alpha with a $b 'c'" for rank, name in enumerate(["alpha", "beta"])
    ]
    slurm("scancel", *(["--batch", "--signal=USR1"] if event == "warning" else ["--signal=TERM"]), job)
    assert slurm.ended(job) == result
    slurm("scancel", job)
