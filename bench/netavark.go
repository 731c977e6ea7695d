package main

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// netavarkDriver calls netavark as Podman does, with DNS off.
type netavarkDriver struct{}

func (netavarkDriver) call(h *nettest.Host, v verb, p *pod, run runner) error {
	var ports []object
	for _, m := range p.ports {
		ports = append(ports, object{
			"host_ip": "", "host_port": m.HostPort, "container_port": m.ContainerPort, "protocol": m.Protocol, "range": 1,
		})
	}
	stdin, err := json.Marshal(object{
		"container_id": p.ID, "container_name": p.ID, "port_mappings": ports,
		"networks": object{network: object{"interface_name": "eth0", "static_ips": []netip.Addr{p.address}}},
		"network_info": object{network: object{
			"name": network, "id": fmt.Sprintf("%064x", network), "driver": "bridge", "network_interface": bridge,
			"subnets":  []object{{"subnet": subnet, "gateway": gateway}},
			"internal": false, "ipv6_enabled": false, "dns_enabled": false,
		}},
	})
	if err != nil {
		return fmt.Errorf("encode the request: %w", err)
	}
	action := "setup"
	if v == del {
		action = "teardown"
	}
	cmd := h.Command("netavark", string(v), stdin, p.Call())
	cmd.Args = append(cmd.Args, "--config", "/run/netavark", "--firewall-driver", "nftables", action, p.Path)
	_, err = output(cmd, run)
	return err
}
