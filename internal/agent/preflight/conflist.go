package preflight

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/migrate"
	"github.com/cleatnet/cleat/internal/host/link"
)

const (
	otherIPAM = "Cleat's mode calico routes only the addresses of Calico's own IPAM"
	noNetkit  = "Cleat gives pods a veth, and takes no node that has a pod with a netkit link; drain each node first"
)

// host checks the node's own files, rules and links, which show what Calico does even where the cluster's objects do not.
func (s *survey) host() error {
	networks, _ := conflist.LoadDir(s.options.ConfDir) // No runtime runs what cannot be read.
	for _, network := range networks {
		s.conflist(network.File, network.List)
		s.hasConflist = s.hasConflist || slices.ContainsFunc(network.Plugins, isCalico)
	}
	if err := migrate.CheckFelixRemovable(); err != nil {
		s.add(stopsTakeover, "The host", "%v", err)
	}
	links, err := link.All()
	for _, found := range links {
		switch name := found.Attrs().Name; {
		case name == "bpfin.cali":
			s.add(refused, "The link "+name, "%s", noEBPF)
		case name == "wireguard.cali", name == "wg-v6.cali":
			s.add(refused, "The link "+name, "%s", noWireGuard)
		case found.Type() == "netkit" && strings.HasPrefix(name, "cali"):
			s.add(refused, "The link "+name, "%s", noNetkit)
		}
	}
	return err
}

// conflists checks the templates from which calico-node writes each node's file.
func (s *survey) conflists(ctx context.Context) error {
	for _, name := range configMaps {
		if err := each(ctx, s, "/api/v1/configmaps", "metadata.name="+name, func(one configMap) {
			text := cmp.Or(one.Data["cni_network_config"], one.Data["config"])
			if !strings.Contains(text, `"calico"`) || !s.trusts(one.Metadata.Namespace) {
				return
			}
			object := "ConfigMap " + one.Metadata.Namespace + "/" + name
			if list, err := conflist.Parse([]byte(strings.ReplaceAll(text, "__CNI_MTU__", "0"))); err != nil {
				s.add(differs, object, "its conflist was not checked: %v", err)
			} else {
				s.conflist(object, list)
				s.onNewNodes(object, list)
			}
		}); err != nil {
			return err
		}
	}
	return nil
}

// calicoPlugin has the keys of the plugin calico that say what kind of installation it belongs to.
type calicoPlugin struct {
	DatastoreType    string `json:"datastore_type"`
	EtcdEndpoints    string `json:"etcd_endpoints"`
	EtcdDiscoverySrv string `json:"etcd_discovery_srv"`
	APIGroup         string `json:"calico_api_group"`
	MTU              int
	IPAM             struct {
		Type      string
		IPv4Pools []string `json:"ipv4_pools"`
		IPv6Pools []string `json:"ipv6_pools"`
	}
	ContainerSettings map[string]bool `json:"container_settings"`
	FeatureControl    map[string]bool `json:"feature_control"`
}

func isCalico(plugin conflist.Plugin) bool { return plugin.Type == "calico" }

// conflist checks a network that has Calico's plugin. The file stays on the node, and Cleat's plugins then read it.
func (s *survey) conflist(object string, list *conflist.List) {
	i := slices.IndexFunc(list.Plugins, isCalico)
	if i < 0 {
		return
	}
	var keys calicoPlugin
	switch err := json.Unmarshal(list.Plugins[i].Raw, &keys); {
	case err != nil:
		s.add(refused, object, "%v", err)
	case keys.EtcdEndpoints+keys.EtcdDiscoverySrv != "" || strings.HasPrefix(keys.DatastoreType, "etcd"):
		s.add(refused, object, "%s", noEtcd)
	case strings.HasPrefix(keys.APIGroup, "projectcalico.org/"):
		s.add(refused, object, "calico_api_group names the projectcalico.org/v3 CRDs, which Cleat does not read")
	case keys.IPAM.Type != "calico-ipam":
		s.add(refused, object, "ipam.type is %q: %s", keys.IPAM.Type, otherIPAM)
	default:
		for _, plugin := range list.Plugins {
			review := s.examine(plugin.Raw, list.Name, list.Version, s.options.BinDir)
			// Any other error comes of asking before Cleat is installed, or on another machine.
			if cni.CodeOf(review.Err) == cni.UnsupportedField {
				s.add(stopsTakeover, object, "Cleat's %s would start no pod: %v", plugin.Type, review.Err)
			}
			for _, key := range review.Unknown {
				s.add(differs, object, "Cleat's %s does not read the key %s", plugin.Type, key.Path)
			}
		}
	}
}

// onNewNodes lists what the agent's own conflist lacks. A node that never had Calico gets that one.
func (r *report) onNewNodes(object string, list *conflist.List) {
	var lost []string
	for _, plugin := range list.Plugins {
		var keys calicoPlugin
		if !slices.Contains([]string{"calico", "portmap", "bandwidth"}, plugin.Type) {
			lost = append(lost, "the plugin "+plugin.Type)
		} else if plugin.Type == "calico" && json.Unmarshal(plugin.Raw, &keys) == nil {
			for key, set := range map[string]bool{
				"mtu": keys.MTU != 0, "ipv4_pools": len(keys.IPAM.IPv4Pools) > 0, "ipv6_pools": len(keys.IPAM.IPv6Pools) > 0,
				"allow_ip_forwarding": keys.ContainerSettings["allow_ip_forwarding"], "ip_addrs_no_ipam": keys.FeatureControl["ip_addrs_no_ipam"],
			} {
				if set {
					lost = append(lost, key)
				}
			}
		}
	}
	if slices.Sort(lost); len(lost) > 0 {
		r.add(differs, object, "a node that never had Calico gets Cleat's own conflist, which lacks %s; give such nodes a copy of Calico's file",
			strings.Join(lost, ", "))
	}
}
