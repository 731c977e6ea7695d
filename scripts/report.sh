#!/bin/bash
# Usage: report.sh LOG EXPECTED_SKIPS
# Prints what plain `go test` would from a log of `go test -json`, with the output of tests that were
# skipped or never ended. Fails if a test was skipped that the file EXPECTED_SKIPS does not list.
# With VERBOSE set it prints all the output.
set -euo pipefail
log=$1 expected=$2

jq -jn --arg verbose "${VERBOSE-}" 'def name: "\(.Package) \(.Test)";
	[inputs] | (map(select(.Action == "pass" or .Action == "skip" and (.Test | not)) | {key: name, value: true}) | from_entries) as $quiet
	| .[] | select(.Output and (.Output | startswith("===") | not))
	| select($verbose != "" or ($quiet[name] | not) or (.Output | startswith("ok "))) | .Output' "$log"

status=0
for name in $(jq -r 'select(.Action == "skip" and .Test) | .Test' "$log"); do
	if ! awk -v name="$name" '$1 == name {found = 1} END {exit !found}' "$expected"; then
		echo "report.sh: $name was skipped, which is not expected" >&2
		status=1
	fi
done
exit "$status"
