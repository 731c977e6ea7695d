#!/bin/bash
# Lists what Cleat could leave on a node. It omits Kubernetes' own rules, the
# runtime's cache, and what comes and goes with a bridge's carrier.
set -euo pipefail

ip -brief link | awk '{sub(/@.*/, "", $1); print "link", $1}'
ip -oneline addr show scope global | awk '{print "address", $2, $4}'
{ ip route; ip -6 route; } | sed '/^fe80/d; s/ linkdown//; s/^/route /'
ip neigh show nud permanent
bridge fdb | sed -n '/ dst /p'
nft list tables | sed -E '/ (filter|nat|mangle|raw|kube-proxy)$/d'
for save in ip{,6}tables-{nft,legacy}-save; do
	"$save" 2>/dev/null | sed -E "/^(#|\*|COMMIT)|KUBE-|^:[A-Z]+ ACCEPT/d; s/ \[[0-9:]+\]$//; s/^/$save /"
done
find /etc/cni /opt/cni -mindepth 1 ! -type f -printf '%p %l\n' -o -exec cksum {} +
find /var/lib/cni /run/cleat /run/flannel \( -path /var/lib/cni/results -o -name lock -o -name 'last_reserved_ip*' \) -prune \
	-o ! -type d -print 2>/dev/null || true
