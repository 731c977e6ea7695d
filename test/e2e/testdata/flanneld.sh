#!/bin/bash
# Stands in for stock flanneld, which Debian does not package. Each verb makes a part of what that leaves on a node.
set -euo pipefail
prefix=flannel.alpha.coreos.com net=10.244.0.0/16
subnet=$(kubectl get node "$HOSTNAME" -o 'jsonpath={.spec.podCIDR}')

install() {
	cp /usr/lib/cni/{bridge,host-local,loopback,portmap} /opt/cni/bin
	cp "${0%/*}/flannel-plugin.sh" /opt/cni/bin/flannel
	echo '{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
		{"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}' >/etc/cni/net.d/10-flannel.conflist
}

register() {
	local address
	address=$(ip -4 -o addr show eth0 | awk -F '[ /]+' '{print $4}')
	ip link add flannel.1 up mtu 1450 type vxlan id 1 local "$address" dev eth0 dstport 8472 nolearning
	ip addr add "${subnet%/*}/32" dev flannel.1
	mkdir -p /run/flannel
	printf 'FLANNEL_%s\n' "NETWORK=$net" "SUBNET=${subnet%0/*}1/24" MTU=1450 IPMASQ=true >/run/flannel/subnet.env
	kubectl annotate node "$HOSTNAME" $prefix/{kube-subnet-manager=true,backend-type=vxlan,public-ip="$address"} \
		"$prefix/backend-data={\"VNI\":1,\"VtepMAC\":\"$(</sys/class/net/flannel.1/address)\"}"
}

rules() {
	sed -E '/^-A/s/ -j / -m comment --comment "flanneld masq" -j /; /FLANNEL-FWD/s/ masq"/ forward"/' <<-EOF | iptables-restore -w --noflush
		*nat
		:FLANNEL-POSTRTG -
		-A POSTROUTING -j FLANNEL-POSTRTG
		-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
		-A FLANNEL-POSTRTG -s $subnet -d $net -j RETURN
		-A FLANNEL-POSTRTG -s $net -d $subnet -j RETURN
		-A FLANNEL-POSTRTG ! -s $net -d $subnet -j RETURN
		-A FLANNEL-POSTRTG -s $net ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
		-A FLANNEL-POSTRTG ! -s $net -d $net -j MASQUERADE --random-fully
		COMMIT
		*filter
		:FLANNEL-FWD -
		-A FORWARD -j FLANNEL-FWD
		-A FLANNEL-FWD -s $net -j ACCEPT
		-A FLANNEL-FWD -d $net -j ACCEPT
		COMMIT
	EOF
}

# Like stock, it goes by the annotations alone, and cuts the MAC out of their text.
peers() {
	local name cidr address data mac
	kubectl get nodes -o json | jq -r --arg p "$prefix/" '.items[] | .metadata.annotations as $a
		| select($a[$p + "kube-subnet-manager"] == "true" and $a[$p + "backend-type"] == "vxlan")
		| "\(.metadata.name) \(.spec.podCIDR) \($a[$p + "public-ip"]) \($a[$p + "backend-data"])"' |
		while read -r name cidr address data; do
			[[ $name != "$HOSTNAME" ]] || continue
			mac=$(cut -d '"' -f 6 <<<"$data")
			ip neigh replace "${cidr%/*}" lladdr "$mac" dev flannel.1 nud permanent
			bridge fdb replace "$mac" dev flannel.1 dst "$address" self permanent
			ip route replace "$cidr" via "${cidr%/*}" dev flannel.1 onlink
		done
}

for verb; do "$verb"; done
