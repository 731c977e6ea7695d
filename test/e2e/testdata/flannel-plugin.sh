#!/bin/bash
# Stands in for Flannel's CNI plugin, which Debian does not package: it saves the same file and calls the same delegate.
set -euo pipefail
saved=/var/lib/cni/flannel/${CNI_CONTAINERID-}
case $CNI_COMMAND in
ADD)
	set -a
	# shellcheck source=/dev/null
	. /run/flannel/subnet.env
	mkdir -p "${saved%/*}"
	(umask 077 && jq -c '.delegate + {name, cniVersion, type: "bridge", isGateway: true, ipMasq: false, mtu: (env.FLANNEL_MTU | tonumber),
		ipam: {type: "host-local", ranges: [[{subnet: (env.FLANNEL_SUBNET | sub("1/"; "0/"))}]], routes: [{dst: env.FLANNEL_NETWORK}]}}' >"$saved")
	exec "$CNI_PATH/bridge" <"$saved"
	;;
DEL)
	if [[ -f $saved ]]; then "$CNI_PATH/bridge" <"$saved"; fi
	rm -f "$saved"
	;;
VERSION) echo '{"cniVersion": "0.3.1", "supportedVersions": ["0.3.1"]}' ;;
esac
