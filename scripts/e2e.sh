#!/bin/bash
# Checks the chart, sets up the test bed and runs the tests on real Kubernetes. Arguments go to `go test`.
# With the one argument --install, it only installs the programs that they need.
# E2E_CONFORMANCE is a pattern, as for `go test -run`, that picks some of the tests in test/conformance.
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
if [[ ${1-} != --install ]]; then
	scripts/manifests.sh --check
	"$HELM" lint --quiet --strict deploy/chart
	"$HELM" lint --quiet --strict deploy/chart --values deploy/chart/values-k3s.yaml
fi

# The tests run the bed from another directory.
cache=${XDG_CACHE_HOME:-${HOME:-/root}/.cache}/cni-bed
BED_K8S=$(realpath -m "${BED_K8S:-$cache/k8s}")
BED_PODMAN=$(realpath -m "${BED_PODMAN:-$cache/podman}")
export BED_K8S BED_PODMAN
[[ -d /sys/fs/cgroup/memory ]] || cannot_run "the tests on Kubernetes" "the bed needs cgroup v1 or the hybrid layout"
[[ -x $BED_K8S/bin/kubelet ]] || have_micromamba || cannot_run "the tests on Kubernetes" \
	"micromamba, which installs Kubernetes, is not on root's PATH, and BED_K8S names no directory with its programs in bin/"

test/bed/cluster.sh setup
if [[ ! -x $BED_PODMAN/lib/podman/netavark ]]; then
	have_micromamba || die "$BED_PODMAN lacks bin/podman and lib/podman/netavark; install micromamba, or name such a directory in BED_PODMAN"
	micromamba create -q -y -p "$BED_PODMAN" --override-channels -c conda-forge podman=5 netavark
fi
[[ ${1-} != --install ]] || exit 0

# `make e2e` has just built them, and each package of tests would otherwise link its own.
export CLEAT_TEST_PROGRAMS=$PWD/bin
# Each cluster takes about 1 GB, and mostly waits, so all run at once where there is room.
clusters=$(awk '$1 == "MemAvailable:" {print int($2 / 1500000) + 1}' /proc/meminfo)
exec go test -tags e2e,grpcnotrace -vet=off -count=1 -p 3 -parallel "$clusters" -timeout 30m -v ./test/e2e/... "$@"
