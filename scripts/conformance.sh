#!/bin/bash
# Usage: conformance.sh COMMAND...
# Runs the compiler or a linter in test/conformance, which is a Go module of its own.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../test/conformance"

# The suite imports a generated client for every API of Kubernetes, and calls almost none. Optimising them is wasted time.
# Every tool gets the same flags, so that they are compiled once.
export CGO_ENABLED=0 GOFLAGS="${GOFLAGS-} -trimpath"
for packages in k8s.io/api k8s.io/client-go/{applyconfigurations,informers,kubernetes,listers}; do
	GOFLAGS+=" '-gcflags=$packages/...=-N -l -dwarf=false'"
done
exec "$@"
