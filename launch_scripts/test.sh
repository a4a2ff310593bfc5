#!/usr/bin/env bash
# Runs the tests in a virtual environment of their own, which it makes on first use.
#
#   test.sh [PYTEST_ARGUMENT...]           the library, its storage, the command line and the manual
#   test.sh faults [PYTEST_ARGUMENT...]    kills, errors and hangs at every operation; fuzzing; short soaks
#   test.sh trainers [PYTEST_ARGUMENT...]  transformers, TRL, Lightning, accelerate, and other libraries' objects
#   test.sh slow [PYTEST_ARGUMENT...]      launchers, the demo, the package and pretrained models
#   test.sh servers [PYTEST_ARGUMENT...]   real servers, mounts and a full tmpfs; needs root, micromamba and npm
#   test.sh xla [PYTEST_ARGUMENT...]       torch 2.9 with torch_xla (7 GB): the XLA tests, then the core tests
#   test.sh device [PYTEST_ARGUMENT...]    on a stand-in accelerator, which is no GPU; needs a C++20 compiler
#   test.sh oldest [PYTEST_ARGUMENT...]    the trainers, on the oldest releases that the extras allow
#   test.sh lint                           ruff and mypy
#   test.sh install [xla]                  only makes the environment
set -euo pipefail

# shellcheck source=launch_scripts/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
cd "$REPOSITORY"

only_install=false
if [[ ${1:-} == install ]]; then
    only_install=true
    shift
fi

lane=default
case ${1:-} in faults | trainers | slow | servers | xla | device | oldest | lint)
    lane=$1
    shift
    ;;
esac

if [[ $lane == xla ]]; then
    ensure_environment .venv-xla torch==2.9.0 test,xla torch_xla==2.9.0
else
    ensure_environment .venv-test "" test,zoo,lint
fi
$only_install && exit

run_tests() {
    sync # behind a fresh install's gigabytes, one fsync can outlast the tests' short timeouts
    "$ENVIRONMENT_PYTHON" -m compileall -q distckpt # for the many interpreters that the tests start
    "$ENVIRONMENT_PYTHON" -m pytest -q --durations 10 --numprocesses "${TEST_WORKERS:-3}" --dist worksteal "$@"
}

# The first four lanes divide all tests that need only Python packages between them.
plain="not servers and not xla"
faults=(tests/faults tests/waiting)
trainers=(tests/trainer tests/accelerated tests/differential)
the_rest=("${faults[@]/#/--ignore=}" "${trainers[@]/#/--ignore=}")

case $lane in
default)
    run_tests -m "$plain and not slow" "${the_rest[@]}" "$@"
    ;;
faults)
    run_tests -m "$plain" "${faults[@]}" "$@"
    ;;
trainers)
    run_tests -m "$plain" "${trainers[@]}" "$@"
    ;;
slow)
    run_tests -m "$plain and slow" "${the_rest[@]}" "$@"
    ;;
servers)
    launch_scripts/install_servers.sh
    run_tests -m servers --numprocesses 2 --dist loadgroup -rs "$@" # tests/conftest.py makes the groups
    ;;
xla)
    run_tests -m xla "$@"
    run_tests -m "not xla and not slow" tests/{core,state,data,frozen} tests/cli/test_export*.py "$@"
    ;;
device)
    "$ENVIRONMENT_PYTHON" -m tests.device.stand_in
    DISTCKPT_STAND_IN=1 run_tests tests/device "$@"
    ;;
oldest)
    "$ENVIRONMENT_PYTHON" -m pip install --quiet --disable-pip-version-check --upgrade --no-deps --target .venv-oldest \
        transformers==4.57.1 huggingface_hub==0.36.2 tokenizers==0.22.1 accelerate==1.10.0 peft==0.17.1 \
        torchao==0.13.0 trl==0.24.0 datasets==4.1.1 lightning==2.5.0 pytorch-lightning==2.5.0
    # The environment's own huggingface_hub announces a pytest plugin that the old one lacks.
    PYTHONPATH=$REPOSITORY/.venv-oldest run_tests -p no:huggingface_hub \
        tests/trainer/test_{attach,subclasses,lightning,fabric}.py "$@"
    ;;
lint)
    "$ENVIRONMENT_PYTHON" -m ruff check .
    "$ENVIRONMENT_PYTHON" -m ruff format --check .
    "$ENVIRONMENT_PYTHON" -m mypy
    ;;
esac
