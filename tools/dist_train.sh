#!/usr/bin/env bash
# Trains on several processes: tools/dist_train.sh CONFIG PROCESSES [train's options ...]
# On several machines, run it on each with NNODES, NODE_RANK and rank 0's MASTER_ADDR set.
set -euo pipefail

if [[ $# -lt 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 CONFIG PROCESSES [options of mmbatch train ...]" >&2
    exit 2
fi

# exec, so that a cluster's SIGTERM reaches torchrun, which passes it on to the ranks.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" \
    --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" \
    --master-port="${PORT:-29500}" \
    --nproc-per-node="$2" \
    "$(dirname "$0")/${MMBATCH_SCRIPT:-train.py}" "$1" --launcher pytorch "${@:3}"
