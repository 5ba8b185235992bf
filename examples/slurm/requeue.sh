#!/bin/bash
# Runs a command that uses Relume in as many allocations as it takes. Its tasks may be ranks or launchers:
#
#   sbatch --nodes=4 --ntasks-per-node=8 requeue.sh python simulate.py
#   sbatch --nodes=4 --ntasks-per-node=1 requeue.sh torchrun --nproc-per-node=8 train.py
#
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# How many failures are requeued, counting from the last allocation that ended with a save.
retries=${RETRIES:-3}
# How many seconds the other tasks get once one has ended. Without a limit they would wait for a dead peer.
export SLURM_WAIT=${SLURM_WAIT:-60}
export STOP_FILE=${STOP_FILE:-$PWD/stop-$SLURM_JOB_ID}

# torchrun takes the defaults of its options from the PET_ variables.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=$MASTER_ADDR:$MASTER_PORT
export PET_RDZV_ID=$SLURM_JOB_ID PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 PET_SHUTDOWN_TIMEOUT=240

failures=$PWD/failures-$SLURM_JOB_ID
farewell=$(mktemp)
trap 'rm -f "$farewell"' EXIT
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'terminated=yes' TERM

# Launchers hide the ranks' exit code, so keep the line in which Relume says why it leaves.
# SIGUSR1 is ignored by every process that has not asked for it, such as a rank that is still starting.
# env's --ignore-signal would need coreutils 8.31. With -p, that bash runs no start-up file.
(
  trap '' TERM
  exec 3>&1 4>&2
  srun bash -p -c 'trap "" USR1; exec env "$@"' bash "$@" 2>&1 >&3 \
    | tee >(cat >&4) | grep -a 'is saved; leaving because of' >"$farewell"
  exit "${PIPESTATUS[0]}"
) &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # a signal ends a wait
wait $step
status=$?
# Slurm's SIGTERM may come after the tasks have ended, and more than once. It must not end the commands below.
trap '' TERM
state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format='%T %r')

finish() {
  echo "requeue.sh: $1" >&2
  rm -f "$failures"
  exit $status
}
if ((status == 0)); then
  finish "the command has finished"
elif [[ -e $STOP_FILE ]] || grep -q 'the stop file' "$farewell"; then
  finish "not requeued, because of the stop file"
elif [[ (-n $terminated || $state == COMPLETING*) && $state != *TimeLimit* ]]; then
  finish "cancelled or preempted; Slurm decides whether the job runs again"
elif [[ $status == 75 || -s $farewell ]]; then
  rm -f "$failures"
  echo "requeue.sh: the job has saved, and is requeued" >&2
else
  echo $status >>"$failures" || finish "not requeued, since failures can't be counted in $PWD"
  count=$(wc -l <"$failures")
  ((count <= retries)) || finish "not requeued after $count failures"
  echo "requeue.sh: failure $count, with exit code $status; the job is requeued" >&2
fi
scontrol requeue "$SLURM_JOB_ID"
exit $status
