#!/bin/sh
# Runs the helm that renders the committed manifests, and installs it first if need be.
# $HELM names another. With no arguments, prints the program's path.
set -eu

version=4.2.0
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/cleat/helm-$version
if [ -z "${HELM:-}" ] && [ ! -x "$prefix/bin/helm" ]; then
	if ! command -v micromamba >/dev/null; then
		echo "helm.sh: micromamba is missing, and helm is installed with it. Put micromamba on PATH, or set HELM to helm $version." >&2
		exit 1
	fi
	echo "helm.sh: installing conda-forge's helm into $prefix" >&2
	micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "kubernetes-helm=$version" >&2
fi
helm=${HELM:-$prefix/bin/helm}
if [ $# = 0 ]; then command -v "$helm"; else exec "$helm" "$@"; fi
