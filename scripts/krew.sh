#!/bin/bash
# Packs bin/SYSTEM-ARCH/kubectl-cleat for each platform into the directory OUT, with a krew manifest that finds the archives under URL.
#
#   scripts/krew.sh OUT URL SYSTEM-ARCH...
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

(($# >= 3)) || { echo "usage: krew.sh OUT URL SYSTEM-ARCH..." >&2; exit 1; }
out=$1 url=${2%/}
shift 2
read -r _ _ version _ < <(bin/cleat --version)
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}

manifest=$out/kubectl-cleat.krew.yaml
cat >"$manifest" <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: cleat
spec:
  version: v$version
  shortDescription: Look at and test a Cleat pod network
  description: |
    Shows the health, the attachments and the flows of a cluster whose network is Cleat,
    tests it with real packets, and explains and suggests NetworkPolicies.
  platforms:
END
for platform; do
	program=kubectl-cleat archive=kubectl-cleat-$version-$platform.tar.gz
	[[ $platform != windows-* ]] || program+=.exe
	tar -C "bin/$platform" --owner=0 --group=0 --numeric-owner --mode=755 --mtime="@$epoch" -c "$program" | gzip -n >"$out/$archive"
	read -r sum _ < <(sha256sum "$out/$archive")
	cat >>"$manifest" <<-END
		  - selector: {matchLabels: {os: ${platform%-*}, arch: ${platform#*-}}}
		    uri: $url/$archive
		    sha256: "$sum"
		    bin: $program
	END
done
