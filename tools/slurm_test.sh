#!/usr/bin/env bash
# Tests under Slurm: tools/slurm_test.sh PARTITION JOB_NAME CONFIG CHECKPOINT [test's options ...]
# It reads the variables of slurm_train.sh.
set -euo pipefail

if [[ $# -lt 4 || $4 == -* ]]; then
    echo "usage: $0 PARTITION JOB_NAME CONFIG CHECKPOINT [options of mmbatch test ...]" >&2
    exit 2
fi

# The empty argument stands for WORK_DIR.
MMBATCH_SCRIPT=test.py exec bash "$(dirname "$0")/slurm_train.sh" "${@:1:3}" '' "${@:4}"
