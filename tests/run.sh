#!/usr/bin/env bash
# pytest, with its scratch files in memory where there is room: the suite writes and syncs gigabytes.
set -euo pipefail

# The install tests run programs from their scratch folder, so noexec won't do.
memory_has_room() {
  local needed_kib=$((6 * 1024 * 1024))
  [ -w /dev/shm ] \
    && [[ $(findmnt --noheadings --output OPTIONS /dev/shm) != *noexec* ]] \
    && (($(df -Pk /dev/shm | awk 'NR == 2 { print $4 }') >= needed_kib)) \
    && (($(awk '/^MemAvailable/ { print $2 }' /proc/meminfo) >= 2 * needed_kib))
}

# Where Python may not write bytecode, each of the many processes that the tests start would compile all the source.
python -m compileall -q src tests examples

if memory_has_room; then
  # Direct I/O, syncs and the lock must meet a real file system too.
  pytest -q tests/storage/test_storage.py -m "not slow"
  pytest -q tests/engine/job/test_locking.py::test_the_lock_refuses_a_second_job_and_dies_with_its_process
  TMPDIR=$(mktemp -d /dev/shm/tests.XXXX)
  export TMPDIR
  trap 'rm -rf "$TMPDIR"' EXIT
fi
pytest "$@"
