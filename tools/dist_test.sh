#!/usr/bin/env bash
# Tests on several processes: tools/dist_test.sh CONFIG CHECKPOINT PROCESSES [test's options ...]
# It reads the variables of dist_train.sh.
set -euo pipefail

if [[ $# -lt 3 || ! $3 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 CONFIG CHECKPOINT PROCESSES [options of mmbatch test ...]" >&2
    exit 2
fi

MMBATCH_SCRIPT=test.py exec bash "$(dirname "$0")/dist_train.sh" "$1" "$3" "$2" "${@:4}"
