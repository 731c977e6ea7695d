package netavark

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/host/link"
)

// request is the input of setup.
type request struct {
	ContainerID   string  `json:"container_id"`
	ContainerName string  `json:"container_name"`
	Network       network `json:"network"`
	Ports         []struct {
		HostIP        string `json:"host_ip"`
		HostPort      int    `json:"host_port"`
		ContainerPort int    `json:"container_port"`
		// Protocol may list several protocols, separated by commas.
		Protocol string `json:"protocol"`
		Range    uint16 `json:"range"`
	} `json:"port_mappings"`
	Attachment struct {
		IfName  string            `json:"interface_name"`
		IPs     []string          `json:"static_ips"`
		MAC     string            `json:"static_mac"`
		Options map[string]string `json:"options"`
	} `json:"network_options"`
}

type runtimeConfig struct {
	PortMappings []portMapping `json:"portMappings,omitempty"`
	IPs          []string      `json:"ips,omitempty"`
	MAC          string        `json:"mac,omitempty"`
}

type portMapping struct {
	HostIP         string   `json:"hostIP"`
	HostPort       int      `json:"hostPort"`
	HostPortEnd    int      `json:"hostPortEnd"`
	ContainerPort  int      `json:"containerPort"`
	Protocol       string   `json:"protocol"`
	AllowedSources []string `json:"allowedSources,omitzero"`
}

// status is the answer to setup. It names no name server, so Podman gives the container the host's.
type status struct {
	Interfaces map[string]statusInterface `json:"interfaces"`
}

type statusInterface struct {
	MAC     string          `json:"mac_address"`
	Subnets []statusAddress `json:"subnets"`
}

type statusAddress struct {
	Address netip.Prefix `json:"ipnet"`
	Gateway netip.Addr   `json:"gateway"`
}

func (r request) run(verb, netns string, c config) ([]byte, error) {
	// The container's name is passed as the pod's name, as Podman 4 does. A container can then take its ports from an
	// earlier container of the same name.
	name, _, _ := strings.Cut(r.ContainerName, ";")
	return plugin.Native(verb, map[string]string{
		"CNI_CONTAINERID": r.ContainerID, "CNI_NETNS": netns, "CNI_IFNAME": r.Attachment.IfName,
		"CNI_ARGS": "IgnoreUnknown=1;K8S_POD_NAME=" + name,
	}, cni.JSON(c))
}

func setUp(netns string, input []byte) (*status, error) {
	var r request
	if err := decode(input, &r); err != nil {
		return nil, err
	}
	c, err := r.Network.translate()
	var sources []string
	setters := map[string]func(string) error{"allowed_sources": list(&sources)}
	if err := cmp.Or(err, setOptions("--network option", r.Attachment.Options, setters)); err != nil {
		return nil, err
	}
	c.RuntimeConfig = runtimeConfig{IPs: r.Attachment.IPs, MAC: r.Attachment.MAC}
	for _, port := range r.Ports {
		for protocol := range strings.SplitSeq(port.Protocol, ",") {
			c.RuntimeConfig.PortMappings = append(c.RuntimeConfig.PortMappings,
				portMapping{port.HostIP, port.HostPort, port.HostPort + max(int(port.Range), 1) - 1, port.ContainerPort,
					protocol, sources})
		}
	}
	out, err := r.run("ADD", netns, c)
	if err != nil {
		_ = r.Network.dropIdleBridge() // ADD's error is the more useful one.
		return nil, err
	}
	result, err := cni.DecodeResult(out, c.Version)
	if err != nil {
		return nil, fmt.Errorf("read the result of ADD: %w", err)
	}
	var inside statusInterface
	for _, made := range result.Interfaces {
		if made.Sandbox != "" {
			inside.MAC = made.MAC
		}
	}
	for _, ip := range result.IPs {
		inside.Subnets = append(inside.Subnets, statusAddress{ip.Address, ip.Gateway})
	}
	return &status{map[string]statusInterface{r.Attachment.IfName: inside}}, nil
}

// tearDown detaches a container. It decodes only the fields that identify the attachment, because it must work even if
// the rest of the input is invalid.
func tearDown(netns string, input []byte) error {
	var names struct {
		ContainerID string `json:"container_id"`
		Network     struct {
			Name, ID  string
			Interface string `json:"network_interface"`
		} `json:"network"`
		Attachment struct {
			IfName string `json:"interface_name"`
		} `json:"network_options"`
	}
	if err := decode(input, &names); err != nil {
		return err
	}
	r := request{ContainerID: names.ContainerID,
		Network: network{Name: names.Network.Name, ID: names.Network.ID, Interface: names.Network.Interface}}
	r.Attachment.IfName = names.Attachment.IfName
	if _, err := r.run("DEL", netns, r.Network.minimalConfig()); err != nil {
		return err
	}
	return r.Network.dropIdleBridge()
}

// dropIdleBridge deletes the bridge that Cleat named for the network, if it has no ports left. That must happen here,
// because Podman does not call the driver when it removes a network. Podman makes one call at a time, so no container
// can be joining meanwhile. A bridge that the user named may serve other purposes, and stays.
func (n network) dropIdleBridge() error { return link.DeleteIdleBridge(n.ownBridge()) }
