"""The multi-node and elastic scripts on several machines, one of which dies or is cut off."""

import itertools
import os
import shutil

import psutil
import pytest

import distckpt
from tests.cluster.network import Network
from tests.test_example import TINY
from tests.unattended.support import eventually, steps_in
from tests.unattended.test_launchers import ENDLESS, Launch, arguments, assert_as_if_uninterrupted

pytestmark = pytest.mark.servers

OPTIONS = ["save_every=5", "timeout=10"]


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path, ["alpha", "beta", "gamma"])
    yield network
    network.close()


@pytest.fixture
def start(tmp_path):
    numbers = itertools.count()

    def start(machine, *command, **variables):
        log = tmp_path / f"{machine.name}-{next(numbers)}.log"
        return Launch(log, *command, inside=machine.inside, GLOO_SOCKET_IFNAME="eth0", **variables)

    return start


def saves_again(root, leader):
    before = steps_in(root) if root.exists() else []
    leader.until(rf"saved step (?!(?:{'|'.join(map(str, before))}) )\d+ ")


def stop(leader):
    (agent,) = psutil.Process(leader.process.pid).children()
    agent.terminate()
    leader.process.wait(100)
    return int(leader.found(r"stopping on SIGTERM; step (\d+) is saved")[-1])


def test_a_fixed_job_outlives_a_killed_rank_and_a_killed_node(tmp_path, network, start):
    def node(machine, number):
        place = ["beta", "2", str(number), "1"]  # by name alone, alpha would come first
        return start(
            machine, "torchrun_multi_node.sh", *place, *arguments("fsdp2", root, *OPTIONS), MAX_RESTARTS="3"
        )

    root, alpha = tmp_path / "run", network.boot("alpha")
    leader, other = node(network.boot("beta"), 0), node(alpha, 1)
    saves_again(root, leader)
    (rank,) = other.found(r"rank 1 is process (\d+)")
    alpha.run("bash", "-c", f"kill -KILL {rank}")
    leader.until_training(2)
    saves_again(root, leader)
    alpha.power_off()
    node(network.boot("alpha"), 1)
    leader.until_training(3)

    assert stop(leader) == steps_in(root)[-1]
    assert set(leader.found(r"rank (\d) is process")) == {"0"}
    first, second, third = map(int, leader.found(r"starting after step (\d+)"))
    assert 0 == first < second < third
    assert_as_if_uninterrupted(root, "fsdp2", 2, tmp_path / "reference")


def test_an_elastic_job_goes_on_without_a_node_that_is_cut_off(tmp_path, network, start):
    def node(machine):
        place = ["alpha", "1:2", "1"]
        return start(
            machine, "elastic_node.sh", *place, *arguments("fsdp2", root, *OPTIONS), JOIN_SECONDS="5"
        )

    root, beta = tmp_path / "run", network.boot("beta")
    leader, _ = node(network.boot("alpha")), node(beta)
    eventually(
        lambda: root.exists() and 2 in [each.world_size for each in distckpt.list_checkpoints(root)], 200
    )
    lives = len(leader.found("starting after step"))
    network.cut_off(beta)
    leader.until_training(lives + 1)

    assert stop(leader) == steps_in(root)[-1]
    resumed = int(leader.found(r"starting after step (\d+)")[-1])
    saved = {each.step: each for each in distckpt.list_checkpoints(root)}
    assert saved[resumed].world_size == 2
    assert {each.world_size for step, each in saved.items() if step > resumed} == {1}
    shutil.copytree(saved[resumed].path, tmp_path / "reference" / os.path.basename(saved[resumed].path))
    assert_as_if_uninterrupted(root, "fsdp2", 1, tmp_path / "reference", resumed)


@pytest.fixture
def with_own_disk(tmp_path, network, start):
    """Boots a node with a blank tmpfs under the same path as the others, and starts the job on it."""

    def node(name, sizes):
        machine = network.boot(name)
        machine.run("mount", "-t", "tmpfs", "none", tmp_path / "disk")
        place = ["gamma", sizes, "1", tmp_path / "disk" / "run", tmp_path / "mirror"]
        return machine, start(machine, "local_disks.sh", *place, *TINY, *ENDLESS, *OPTIONS, JOIN_SECONDS="5")

    (tmp_path / "disk").mkdir()
    return node


def test_a_job_on_local_disks_outlives_the_loss_of_rank_0s_node_and_its_disk(tmp_path, with_own_disk):
    (alpha, first), _, _ = (with_own_disk(name, "3:3") for name in ("alpha", "beta", "gamma"))
    first.until(r"(?s)saved step .*saved step ")
    saved = int(first.found(r"saved step (\d+)")[-1])
    alpha.power_off()
    _, second = with_own_disk("alpha", "3:3")
    second.until("saved step ")

    last = stop(second)
    ((resumed, source),) = second.found(r"resumed step (\d+) from (.*)/step-")
    assert saved <= int(resumed) < last and source == str(tmp_path / "disk" / "run")
    assert steps_in(tmp_path / "mirror")[-1] == last and not os.listdir(tmp_path / "disk")
    assert_as_if_uninterrupted(tmp_path / "mirror", "fsdp2", 3, tmp_path / "reference")


def test_a_job_on_local_disks_goes_on_without_a_node_that_is_cut_off(tmp_path, network, with_own_disk):
    (_, leader), (beta, _), _ = (with_own_disk(name, "2:3") for name in ("alpha", "beta", "gamma"))
    mirror = tmp_path / "mirror"
    eventually(
        lambda: mirror.exists() and 3 in [each.world_size for each in distckpt.list_checkpoints(mirror)], 200
    )
    lives = len(leader.found("starting after step"))
    network.cut_off(beta)
    leader.until_training(lives + 1)

    assert stop(leader) == steps_in(mirror)[-1]
    number, source = leader.found(r"resumed step (\d+) from (.*)/step-")[-1]
    resumed, saved = int(number), {each.step: each for each in distckpt.list_checkpoints(mirror)}
    assert saved[resumed].world_size == 3 and source == str(tmp_path / "disk" / "run")
    assert {each.world_size for step, each in saved.items() if step > resumed} == {2}
    shutil.copytree(saved[resumed].path, tmp_path / "reference" / os.path.basename(saved[resumed].path))
    assert_as_if_uninterrupted(mirror, "fsdp2", 2, tmp_path / "reference", resumed)
