#!/usr/bin/env bash
# Trains under Slurm: tools/slurm_train.sh PARTITION JOB_NAME CONFIG [WORK_DIR] [train's options]
# GPUS (8), GPUS_PER_NODE (up to 8), CPUS_PER_TASK (5), GRES (gpu) and SRUN_ARGS shape the job.
set -euo pipefail

if [[ $# -lt 3 ]]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG [WORK_DIR] [options of mmbatch train ...]" >&2
    exit 2
fi

arguments=("$3" --launcher slurm)
if [[ ${4:-} == -* ]]; then # mmseg's script takes no WORK_DIR.
    arguments+=("${@:4}")
else
    arguments+=(${4:+--work-dir "$4"} "${@:5}")
fi

GPUS=${GPUS:-8}
GPUS_PER_NODE=${GPUS_PER_NODE:-$((GPUS < 8 ? GPUS : 8))}
GRES=${GRES-gpu}
read -ra extra <<<"${SRUN_ARGS:-}"

# relay SIGNAL PID: waits for that child, and sends it SIGNAL at each SIGTERM or SIGUSR1.
relay() {
    trap "kill -$1 $2 2>/dev/null || true" TERM USR1
    trap "kill -INT $2 2>/dev/null || true" INT
    trap "kill -HUP $2 2>/dev/null || true" HUP
    # A signal ends a wait early.
    while kill -0 "$2" 2>/dev/null; do wait "$2" || true; done
    wait "$2"
}

# srun answers SIGTERM by killing its tasks, but passes SIGUSR1 on. So the signal travels as that,
# and each task turns it back. Slurm signals the loader's workers too, which inherit the empty trap.
task="$(declare -f relay)"'; trap "" USR1; "$@" & relay TERM $!'

set -m # srun gets a process group of its own, out of reach of a signal to this one.
srun --partition="$1" --job-name="$2" \
    ${GRES:+"--gres=$GRES:$GPUS_PER_NODE"} \
    --ntasks="$GPUS" \
    --ntasks-per-node="$GPUS_PER_NODE" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" \
    --kill-on-bad-exit=1 \
    ${extra[@]+"${extra[@]}"} \
    bash -c "$task" task \
    "${PYTHON:-python}" -u "$(dirname "$0")/${MMBATCH_SCRIPT:-train.py}" "${arguments[@]}" \
    </dev/null &
set +m
relay USR1 $!
