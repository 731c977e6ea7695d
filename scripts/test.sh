#!/bin/bash
# Runs the tests, as root, and fails if any is skipped that test/expected-skips.txt
# does not list. Arguments go to `go test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
go test -count=1 -timeout 15m -json "${@:-./...}" >"$log" || status=$?

# Print what plain `go test` would, and why tests were skipped.
jq -jn '[inputs] | (map(select(.Action == "fail" or .Action == "skip" and .Test) | {key: "\(.Package) \(.Test)", value: true}) | from_entries) as $shown
	| .[] | select(.Output and (.Output | startswith("===") | not))
	| select($shown["\(.Package) \(.Test)"] or (.Output | startswith("ok ")) or .Action == "build-output") | .Output' "$log"

for name in $(jq -r 'select(.Action == "skip" and .Test) | .Test' "$log"); do
	if ! awk -v name="$name" '$1 == name {found = 1} END {exit !found}' test/expected-skips.txt; then
		echo "test.sh: $name was skipped, and test/expected-skips.txt does not expect that" >&2
		status=1
	fi
done
exit "$status"
