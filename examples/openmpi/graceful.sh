#!/bin/bash
# Runs Open MPI's mpiexec so that the ranks have time to save after a SIGTERM:
#
#   graceful.sh mpiexec -n 4 python simulate.py
#
# Given SIGTERM, mpiexec kills its ranks within two seconds. Given SIGUSR1, it passes that on and waits.

set -m # a process group of its own keeps mpiexec from a signal that is sent to ours
"$@" </dev/null &
launcher=$!
set +m
trap 'kill -USR1 $launcher' TERM USR1
trap 'kill -TERM $launcher' INT HUP
while kill -0 $launcher 2>/dev/null; do wait $launcher; done # a signal ends a wait
wait $launcher
