#!/bin/sh
# Runs the benchmark against bin/cleat and bin/cleatd, as root. Arguments go to the program:
#
#   scripts/bench.sh -only plugins -stacks chain,native -rounds 15    # a quick pass, Cleat alone
#   scripts/bench.sh -only throughput                                 # pod to pod, over each back end
#   scripts/bench.sh -only scale                                      # the agent: 5,000 nodes, repairs, memory
#   scripts/bench.sh -only multus                                     # what multus-shim adds to an ADD
#   scripts/bench.sh -only calico-ipam                                # an ADD from Calico's pools, and a new block
#   scripts/bench.sh -only policy                                     # NetworkPolicy: 10,000 pods, 1,100 policies
#   scripts/bench.sh -only dns                                        # egress by DNS name: the delay and loss of answers
#   scripts/bench.sh -only bgp -baseline OLD/cleatd                   # BGP: 5,000 nodes, and its cost to the other modes
#   scripts/bench.sh -only flows                                      # what recording flows costs
#   scripts/bench.sh -only status                                     # kubectl cleat status with 5,000 nodes
#   scripts/bench.sh -only runtimes                                   # podman run, and the start of a pod
#   scripts/bench.sh -help
set -eu
cd "$(dirname "$0")/.."

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/cleat/netavark
netavark=$prefix/lib/podman
if [ ! -x "$netavark/netavark" ]; then
	if command -v micromamba >/dev/null; then
		echo "bench: installing conda-forge's netavark into $prefix" >&2
		micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge netavark >&2
	else
		echo "bench: micromamba is not on PATH, so netavark cannot be installed; running without that peer" >&2
		netavark=
	fi
fi

# The test bed's Kubernetes serves, if it is there.
apiserver=${BED_K8S:-${XDG_CACHE_HOME:-$HOME/.cache}/cni-bed/k8s}/bin/kube-apiserver
if [ ! -x "$apiserver" ]; then
	if command -v micromamba >/dev/null; then
		echo "bench: installing conda-forge's Kubernetes for its API server" >&2
		test/bed/cluster.sh setup >&2
	else
		echo "bench: micromamba is not on PATH, so kube-apiserver cannot be installed; measuring scale on etcd alone" >&2
		apiserver=
	fi
fi

# The hosts' /var/lib goes here too. /tmp is often in memory, which would flatter every stack.
work=$(mktemp -d /var/tmp/cleat-bench.XXXXXX)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

# Git refuses to describe another user's checkout to root.
"${GO:-go}" build -buildvcs=false -o "$work/bench" ./bench
TMPDIR=$work "$work/bench" -cleat bin/cleat -netavark "$netavark" -apiserver "$apiserver" "$@"
