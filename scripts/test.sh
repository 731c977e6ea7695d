#!/bin/bash
# Runs the tests, as root, and fails if any is skipped that test/expected-skips.txt
# does not list. Arguments go to `go test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
go test -count=1 -timeout 15m -json "${@:-./...}" >"$log" || status=$?
scripts/report.sh "$log" test/expected-skips.txt || status=1
exit "$status"
