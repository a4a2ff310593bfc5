# shellcheck shell=bash
# Sourced by the scripts that make their own virtual environment.
#
#   ensure_environment DIR TORCH_REQUIREMENT EXTRAS [PIP_ARGUMENT...]
#
# Makes DIR (relative to the checkout) a virtual environment with torch and this checkout, editable,
# with EXTRAS such as "test,lint". Does nothing if it was made from the same arguments and pyproject.toml.
# Afterwards ENVIRONMENT_PYTHON is its interpreter.
#
#   PYTHON            the interpreter to build on (default: python3)
#   DISTCKPT_TORCH    used if TORCH_REQUIREMENT is "" (default: torch==2.13.0)
#   TORCH_INDEX_URL   where torch alone comes from, such as https://download.pytorch.org/whl/cpu

REPOSITORY=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

ensure_environment() {
    local directory=$1 torch=${2:-${DISTCKPT_TORCH:-torch==2.13.0}} extras=$3 base=${PYTHON:-python3}
    shift 3
    [[ $directory == /* ]] || directory=$REPOSITORY/$directory
    ENVIRONMENT_PYTHON=$directory/bin/python

    local stamp=$directory/distckpt-installed wanted
    wanted=$(printf '%s\n' "$REPOSITORY" "$base" "${TORCH_INDEX_URL:-}" "$torch" "$extras" "$@" &&
        cat "$REPOSITORY/pyproject.toml")
    if [[ -x $ENVIRONMENT_PYTHON && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
        return 0
    fi

    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "Python 3.10 or newer is needed, and '$base' is not. Set PYTHON to one." >&2
        return 1
    fi
    echo "Installing $torch and distckpt${extras:+[$extras]} into $directory" >&2
    local options=()
    # An environment cannot change its interpreter. Only what is known to be one is ever cleared.
    if [[ -f $directory/pyvenv.cfg && $("$ENVIRONMENT_PYTHON" -VV 2>&1) != "$("$base" -VV)" ]]; then
        options=(--clear)
    fi
    rm -f -- "$stamp"
    if ! "$base" -m venv ${options[@]+"${options[@]}"} "$directory"; then
        echo "Could not make a virtual environment. On Debian and Ubuntu, install python3-venv." >&2
        return 1
    fi
    local install=("$ENVIRONMENT_PYTHON" -m pip install --quiet --disable-pip-version-check)
    "${install[@]}" ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$torch" || return
    # torch is named again so that nothing else can replace it with another version.
    "${install[@]}" "$torch" --editable "$REPOSITORY${extras:+[$extras]}" "$@" || return
    printf '%s\n' "$wanted" >"$stamp"
}
