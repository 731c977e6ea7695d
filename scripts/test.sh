#!/bin/bash
# Runs the tests, as root, and fails if any is skipped that test/expected-skips.txt
# does not list. Arguments go to `go test`. If TEST_LOG names a file, it gets the whole output of `go test -json`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

log=$(mktemp) programs=$(mktemp -d)
trap 'rm -rf "$log" "$programs"' EXIT
# Each package of tests would otherwise link its own.
CGO_ENABLED=0 go build -trimpath -tags grpcnotrace -ldflags='-s -w' -o "$programs/" ./cmd/cleat ./cmd/cleatd
export CLEAT_TEST_PROGRAMS=$programs

# The longest packages start first, so that none of them is left running alone at the end.
(($#)) || set -- ./test/lifecycle ./test/firewall ./test/commands ./test/agent ./...

status=0
# The tag is the programs', so that gRPC and its users are compiled once. `make lint` runs vet.
# With one package more than there are cores, none is idle while tests wait.
# As batch jobs, the many short programs do not preempt each other whenever a thread wakes, which saves 6% of the CPU time.
chrt --batch 0 go test -tags grpcnotrace -vet=off -count=1 -timeout 15m -p $(($(nproc) + 1)) -json "$@" >"$log" || status=$?
[[ -z ${TEST_LOG-} ]] || cp "$log" "$TEST_LOG"
scripts/report.sh "$log" test/expected-skips.txt || status=1
exit "$status"
