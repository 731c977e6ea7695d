#!/bin/bash
# Runs the tests, as root, and fails if any is skipped that test/expected-skips.txt
# does not list. Arguments go to `go test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
go test -count=1 -timeout 15m -v "${@:-./...}" >"$log" 2>&1 || status=$?
if ((status)); then
	grep -Ev '^ *(=== (RUN|PAUSE|CONT)|--- PASS)' "$log"
	exit "$status"
fi
grep '^ok' "$log"

for name in $(awk '$1 == "---" && $2 == "SKIP:" {print $3}' "$log"); do
	if awk -v name="$name" '$1 == name {found = 1} END {exit !found}' test/expected-skips.txt; then
		echo "skipped: $name"
	else
		echo "test.sh: $name was skipped, and test/expected-skips.txt does not expect that" >&2
		status=1
	fi
done
exit "$status"
