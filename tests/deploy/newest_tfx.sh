#!/usr/bin/env bash
# Runs pytest, with these arguments, on the newest TFX: `make test-newest`.
# That TFX needs glibc 2.39. An older host runs it in a Debian 13 tree, which takes root.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p .deploy
checkout=$(pwd -P) cache=$(realpath .deploy)
venv=$cache/newest tree=$cache/debian13

if ! cmp -s requirements-tfx.lock "$venv/installed.lock"; then
    PYENV_VERSION=3.12 "$UV" venv --quiet --allow-existing --python "${NEWEST_PYTHON:-3.12}" "$venv"
    "$UV" pip sync --quiet --compile-bytecode --python "$venv" \
        --python-platform "$(uname -m)-manylinux_2_39" requirements-tfx.lock
    "$UV" pip install --quiet --python "$venv" --no-deps --editable .
    cp requirements-tfx.lock "$venv/installed.lock"
fi
[ -f data/flights/flights.csv ] || "$venv/bin/python" data/unpack_flights.py

glibc=$(getconf GNU_LIBC_VERSION)
if [ "${glibc##*.}" -ge 39 ]; then
    exec "$venv/bin/pytest" "$@"
fi

if [ ! -d "$tree" ]; then
    .ci/need mmdebstrap mmdebstrap
    rm -rf --one-file-system "$tree.partial"
    # Debian's python3 is there for the libraries that the host's Python was linked with.
    mmdebstrap --quiet --variant=apt --include=python3,libgomp1,libstdc++6,mount,tzdata,git \
        trixie "$tree.partial"
    mv "$tree.partial" "$tree"
fi

# One test installs packages, and should trust what this machine does.
cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$tree/etc/host-certificates.crt"

# The mounts belong to a namespace of their own, and end with it.
export checkout cache venv tree
export python_home=$("$venv/bin/python" -c 'import sys; print(sys.base_prefix)')
exec unshare --mount bash -euc '
    for folder in /proc /dev "$python_home" "$checkout" "$cache"; do
        mkdir -p "$tree$folder"
        mount --rbind "$folder" "$tree$folder"
    done
    exec chroot "$tree" env -i --chdir="$checkout" HOME=/root LANG=C.UTF-8 \
        SSL_CERT_FILE=/etc/host-certificates.crt PATH="$venv/bin:/usr/bin:/usr/sbin" "$venv/bin/pytest" "$@"
' newest_tfx "$@"
