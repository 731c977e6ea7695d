#!/bin/bash
# Renders deploy/cleat.yaml and deploy/uninstall.yaml from the chart. With --check, fails if they are stale.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

check=${1-}
render() { # FILE HELM-ARGS...
	local text
	text="# Rendered from deploy/chart by \`make manifests\`. See docs/kubernetes.md."$'\n'
	[[ $1 != deploy/cleat.yaml ]] ||
		text+="# To remove Cleat, use uninstall.yaml. \`kubectl delete\` of this file takes all network definitions and IP pools with it."$'\n'
	text+=$(scripts/helm.sh template cleat deploy/chart --namespace kube-system "${@:2}")
	if [[ $check != --check ]]; then
		echo "$text" >"$1"
	elif ! diff -u "$1" - <<<"$text"; then
		echo "manifests.sh: $1 is stale; run: make manifests" >&2
		exit 1
	fi
}

render deploy/cleat.yaml
render deploy/uninstall.yaml --set uninstall=true
