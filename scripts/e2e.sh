#!/bin/bash
# Checks the chart, sets up the test bed and runs the tests on real Kubernetes. Arguments go to `go test`.
# With E2E_OPTIONAL=1, what this machine cannot run is reported and skipped.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() { echo "e2e.sh: $*" >&2; exit 1; }
cannot_run() { # WHAT WHY
	[[ ${E2E_OPTIONAL-} == 1 ]] || die "cannot run $1: $2"
	echo "e2e.sh: SKIPPING $1: $2" >&2
	exit 0
}
have_micromamba() { command -v micromamba >/dev/null; }

((EUID == 0)) || die "must run as root"

if ! HELM=$(scripts/helm.sh); then
	have_micromamba && die "helm could not be installed"
	cannot_run "the chart's checks and the tests on Kubernetes" "there is no helm"
fi
export HELM
scripts/manifests.sh --check
"$HELM" lint --quiet --strict deploy/chart
"$HELM" lint --quiet --strict deploy/chart --values deploy/chart/values-k3s.yaml

# The tests run the bed from another directory.
BED_K8S=$(realpath -m "${BED_K8S:-${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/cni-bed/k8s}")
export BED_K8S
[[ -d /sys/fs/cgroup/memory ]] || cannot_run "the tests on Kubernetes" "the bed needs cgroup v1 or the hybrid layout"
[[ -x $BED_K8S/bin/kubelet ]] || have_micromamba || cannot_run "the tests on Kubernetes" \
	"micromamba, which installs Kubernetes, is not on root's PATH, and BED_K8S names no directory with its programs in bin/"

test/bed/cluster.sh setup
# Each cluster takes about 700 MB, and mostly waits, so all run at once where there is room.
clusters=$(awk '$1 == "MemAvailable:" {print int($2 / 1500000) + 1}' /proc/meminfo)
exec go test -tags e2e,grpcnotrace -vet=off -count=1 -parallel "$clusters" -timeout 30m -v ./test/e2e/... "$@"
