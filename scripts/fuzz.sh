#!/bin/sh
# Runs every fuzz test in turn, each for the time given (30s by default). `make test` runs only their seeds.
set -eu
cd "$(dirname "$0")/.."

grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z]*' internal | while IFS=': ' read -r file _ name; do
	echo "$(dirname "$file") $name"
	"${GO:-go}" test -run '^$' -fuzz "^$name\$" -fuzztime "${1:-30s}" "./$(dirname "$file")"
done
