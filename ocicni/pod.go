package ocicni

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/cni/conflist"
)

// failed wraps err with the names of the pod and the attachment. It returns nil if err is nil.
func (p PodNetwork) failed(action string, a NetAttachment, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s of pod %s/%s on network %q: %w", action, a.Ifname, p.Namespace, p.Name, a.Name, err)
}

// nameInterfaces returns a copy of attachments in which each has an interface name.
func nameInterfaces(attachments []NetAttachment) ([]NetAttachment, error) {
	taken := map[string]bool{}
	for _, a := range attachments {
		if a.Ifname != "" && taken[a.Ifname] {
			return nil, fmt.Errorf("network %q asks for the interface name %q, which the pod already uses", a.Name, a.Ifname)
		}
		taken[a.Ifname] = true
	}
	named, next := slices.Clone(attachments), 0
	for i := range named {
		for ; named[i].Ifname == ""; next++ {
			if name := "eth" + strconv.Itoa(next); !taken[name] {
				named[i].Ifname = name
			}
		}
	}
	return named, nil
}

// validate refuses values that the plugins would misread.
func (p PodNetwork) validate(a NetAttachment) error {
	config := p.RuntimeConfig[a.Name]
	if config.IP != "" && net.ParseIP(config.IP) == nil {
		return fmt.Errorf("unable to parse IP address %q; give one with no prefix length", config.IP)
	}
	if _, err := net.ParseMAC(config.MAC); config.MAC != "" && err != nil {
		return fmt.Errorf("unable to parse MAC address: %w", err)
	}
	for _, value := range []string{p.Namespace, p.Name, p.UID} {
		if strings.ContainsAny(value, ";=") {
			return fmt.Errorf(`%q cannot go in CNI_ARGS; leave out ";" and "="`, value)
		}
	}
	return p.call(a).Validate()
}

// call returns what the plugins are told of one attachment.
func (p PodNetwork) call(a NetAttachment) conflist.Attachment {
	config := p.RuntimeConfig[a.Name]
	return conflist.Attachment{
		ContainerID: p.ID, Netns: p.NetNS, IfName: a.Ifname,
		Args: p.args(config), Capabilities: p.capabilities(config),
	}
}

func (p PodNetwork) args(config RuntimeConfig) [][2]string {
	args := [][2]string{
		{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", p.Namespace}, {"K8S_POD_NAME", p.Name},
		{"K8S_POD_INFRA_CONTAINER_ID", p.ID}, {"K8S_POD_UID", p.UID},
	}
	for pair := range strings.SplitSeq(os.Getenv("CNI_ARGS"), ";") {
		if key, value, ok := strings.Cut(pair, "="); ok {
			args = append(args, [2]string{key, value})
		}
	}
	if config.IP != "" {
		args = append(args, [2]string{"IP", config.IP})
	}
	if config.MAC != "" {
		args = append(args, [2]string{"MAC", config.MAC})
	}
	return args
}

func (p PodNetwork) capabilities(config RuntimeConfig) map[string]any {
	values := map[string]any{}
	if len(config.PortMappings) > 0 {
		values["portMappings"] = config.PortMappings
	}
	if b := config.Bandwidth; b != nil {
		values["bandwidth"] = map[string]uint64{
			"ingressRate": b.IngressRate, "ingressBurst": b.IngressBurst,
			"egressRate": b.EgressRate, "egressBurst": b.EgressBurst,
		}
	}
	if len(config.IpRanges) > 0 {
		values["ipRanges"] = config.IpRanges
	}
	if len(p.Aliases) > 0 {
		// This passes the whole map, and not the list that CNI's conventions describe, because the dnsname plugin
		// expects the map.
		values["aliases"] = p.Aliases
	}
	if config.CgroupPath != "" {
		values["cgroupPath"] = config.CgroupPath
	}
	if config.PodAnnotations != nil {
		values["io.kubernetes.cri.pod-annotations"] = config.PodAnnotations
	}
	return values
}
