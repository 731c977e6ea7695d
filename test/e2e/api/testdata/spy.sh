#!/bin/sh
# A third party's plugin. It keeps what ADD gave it in /run/spy until DEL, and answers with its key "result" or the previous one.
set -e
note=/run/spy/$CNI_CONTAINERID-$CNI_IFNAME
case $CNI_COMMAND in
ADD)
	jq '{args: env.CNI_ARGS, config: .}' >"$note"
	jq '.config | .result // .prevResult // {cniVersion}' "$note"
	;;
DEL) rm -f "$note" ;;
VERSION) echo '{"cniVersion": "1.1.0", "supportedVersions": ["0.3.1", "0.4.0", "1.0.0", "1.1.0"]}' ;;
esac
