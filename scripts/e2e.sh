#!/bin/bash
# Sets up the test bed and runs the tests on real Kubernetes. Arguments go to `go test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() { echo "e2e.sh: $*" >&2; exit 1; }

((EUID == 0)) || die "must run as root"
k8s=${BED_K8S:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/cni-bed/k8s}
[[ -x $k8s/bin/kubelet ]] || command -v micromamba >/dev/null ||
	die "micromamba is missing, and Kubernetes is installed with it. Put micromamba on root's PATH," \
		"or set BED_K8S to a directory with the Kubernetes programs in bin/."

# The tests run the bed from another directory.
BED_K8S=$(realpath -m "$k8s")
export BED_K8S
test/bed/cluster.sh setup
exec go test -tags e2e -count=1 -timeout 30m -v ./test/e2e "$@"
