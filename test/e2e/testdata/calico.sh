#!/bin/sh
# Stands in for Calico's plugin: the reference ptp and host-local, on the subnet in /etc/cni/pod-cidr.
export CNI_PATH=/usr/lib/cni
jq --arg subnet "$(cat /etc/cni/pod-cidr)" \
	'{cniVersion, name, type: "ptp", ipam: {type: "host-local", subnet: $subnet, routes: [{dst: "0.0.0.0/0"}]}}' | $CNI_PATH/ptp
