#!/bin/sh
# felix.sh iptables|nftables POD-LINK FRIEND: the shape of the rules that Felix writes for the pool 10.48.0.0/16 and one pod,
# which only FRIEND and the machines outside may reach. A link that Felix does not know is cut off.
set -eu
link=$2 friend=$3
if [ "$1" = nftables ]; then
	exec nft -f - <<EOF
table ip calico {
	chain filter-cali-FORWARD {
		iifname "cali*" iifname != "$link" drop
		oifname "cali*" oifname != "$link" drop
		oifname "$link" ct state new ip saddr 10.48.0.0/16 ip saddr != $friend drop
	}
	chain filter-FORWARD { type filter hook forward priority filter; jump filter-cali-FORWARD; }
	chain nat-cali-POSTROUTING { ip saddr 10.48.0.0/16 ip daddr != 10.48.0.0/16 masquerade; }
	chain nat-POSTROUTING { type nat hook postrouting priority srcnat + 10; jump nat-cali-POSTROUTING; }
}
table arp calico-arp {
	chain filter-OUTPUT { type filter hook output priority filter; }
}
EOF
fi
ipset restore <<EOF
create cali40all-ipam-pools hash:net
add cali40all-ipam-pools 10.48.0.0/16
create cali40s:friends hash:net
add cali40s:friends $friend
create cali60all-ipam-pools hash:net family inet6
EOF
rules() { # FAMILY
	cat <<EOF
*raw
:cali-PREROUTING - [0:0]
-A PREROUTING -m comment --comment "cali:aaaa" -j cali-PREROUTING
-A cali-PREROUTING -i cali+ -m comment --comment "cali:bbbb" -m rpfilter --validmark --invert -j DROP
COMMIT
*filter
:cali-FORWARD - [0:0]
:cali-to-wl-dispatch - [0:0]
:cali-tw-$link - [0:0]
-I FORWARD -m comment --comment "cali:cccc" -j cali-FORWARD
-A FORWARD -m comment --comment "cali:dddd" -m comment --comment "Policy explicitly accepted packet." -m mark --mark 0x10000/0x10000 -j ACCEPT
-A cali-FORWARD -o cali+ -j cali-to-wl-dispatch
-A cali-to-wl-dispatch -o $link -g cali-tw-$link
-A cali-to-wl-dispatch -j DROP
-A cali-tw-$link -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
$([ "$1" = 6 ] || echo "-A cali-tw-$link -m set --match-set cali40s:friends src -j RETURN")
-A cali-tw-$link -m set --match-set cali${1}0all-ipam-pools src -j DROP
COMMIT
*nat
:cali-POSTROUTING - [0:0]
-A POSTROUTING -m comment --comment "cali:eeee" -j cali-POSTROUTING
-A cali-POSTROUTING -m set --match-set cali${1}0all-ipam-pools src -m set ! --match-set cali${1}0all-ipam-pools dst -j MASQUERADE
COMMIT
EOF
}
rules 4 | iptables-nft-restore --noflush
# A real node has one back end at a time, and may keep the other's rules from before.
rules 6 | ip6tables-legacy-restore --noflush
