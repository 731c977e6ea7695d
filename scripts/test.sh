#!/bin/bash
# Runs the tests, as root, and fails if any is skipped that test/expected-skips.txt
# does not list. Arguments go to `go test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

log=$(mktemp) programs=$(mktemp -d)
trap 'rm -rf "$log" "$programs"' EXIT
# Each package of tests would otherwise link its own.
CGO_ENABLED=0 go build -trimpath -tags grpcnotrace -ldflags='-s -w' -o "$programs/" ./cmd/cleat ./cmd/cleatd
export CLEAT_TEST_PROGRAMS=$programs

status=0
# The tag is the programs', so that gRPC and its users are compiled once. `make lint` runs vet.
go test -tags grpcnotrace -vet=off -count=1 -timeout 15m -json "${@:-./...}" >"$log" || status=$?
scripts/report.sh "$log" test/expected-skips.txt || status=1
exit "$status"
