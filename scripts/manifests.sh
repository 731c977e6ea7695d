#!/bin/bash
# Renders the manifests in deploy/ from the chart. With --check, fails if they are stale.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

check=${1-}
render() { # FILE HELM-ARGS...
	local text
	text="# Rendered from deploy/chart by \`make manifests\`. See docs/reference/chart.md."$'\n'
	case $1 in
	deploy/cleat.yaml) text+="# Several networks for a pod also need crds.yaml. To remove Cleat from the nodes, use uninstall.yaml."$'\n' ;;
	deploy/crds.yaml) text+="# \`kubectl delete\` of this file takes all network definitions and IP pools with it."$'\n' ;;
	deploy/crds-policy.yaml) text+="# \`kubectl delete\` of this file takes all policies of these kinds with it."$'\n' ;;
	deploy/calico.yaml) text+="# The mode calico. A cluster that never had Calico also needs crds-calico.yaml."$'\n' ;;
	deploy/crds-calico.yaml) text+="# \`kubectl delete\` of this file takes all pools, addresses and policies of these kinds with it."$'\n' ;;
	esac
	text+=$(scripts/helm.sh template cleat deploy/chart --namespace kube-system "${@:2}")
	if [[ $check != --check ]]; then
		echo "$text" >"$1"
	elif ! diff -u "$1" - <<<"$text"; then
		echo "manifests.sh: $1 is stale; run: make manifests" >&2
		exit 1
	fi
}

render deploy/cleat.yaml --set multiNetwork.crds=false
render deploy/crds.yaml --show-only templates/crds.yaml
render deploy/crds-policy.yaml --set networkPolicy.crds=true --show-only templates/crds-policy.yaml
render deploy/calico.yaml --set mode=calico,multiNetwork.crds=false
render deploy/crds-calico.yaml --set mode=calico,calico.crds=true --show-only templates/crds-calico.yaml
render deploy/uninstall.yaml --set uninstall=true
