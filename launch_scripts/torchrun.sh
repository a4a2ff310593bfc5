# shellcheck shell=bash
# Sourced by the scripts that start examples/train.py under torchrun.
#
#   exec_torchrun [TORCHRUN_OPTION...] -- CONFIG [NAME=VALUE...]

exec_torchrun() {
    local python=${PYTHON:-python3} options=() torch
    while [[ $1 != -- ]]; do
        options+=("$1")
        shift
    done
    shift

    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE_SECONDS:-120}
    # A store that outlives a restart still holds the addresses of the ranks that are gone.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

    # Any other signal ends torchrun at once, before the ranks have heard of it.
    torch=$("$python" -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.origin if s else "")')
    if grep -qs -e --signals-to-handle "${torch%/*}/distributed/run.py"; then
        options+=("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2")
    fi

    exec "$python" -m torch.distributed.run "${options[@]}" \
        "$(dirname -- "${BASH_SOURCE[0]}")/../examples/train.py" "$@"
}
