package plugin

import (
	"cmp"
	"encoding/json"
	"strconv"
	"strings"

	spec "github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// calico is the routed pod that Calico's plugin makes. The agent's back end carries it between nodes.
type calico struct {
	calicoKeys
	calicoLogKeys
	MTU                  int      `json:"mtu"`
	RequireMTUFile       bool     `json:"require_mtu_file"`
	NumQueues            int      `json:"num_queues"`
	DeviceType           string   `json:"device_type"`
	IncludeDefaultRoutes bool     `json:"include_default_routes"`
	ReadinessGates       []string `json:"readiness_gates"`
	DNS                  spec.DNS `json:"dns"`
	ContainerSettings    struct {
		AllowIPForwarding bool `json:"allow_ip_forwarding"`
	} `json:"container_settings"`
	FeatureControl struct {
		IPAddrsNoIPAM bool `json:"ip_addrs_no_ipam"`
		FloatingIPs   bool `json:"floating_ips"`
	} `json:"feature_control"`

	// These are accepted and unused: they concern Calico's own daemon and datastore.
	NodenameFile         json.RawMessage `json:"nodename_file"`
	NodenameFileOptional json.RawMessage `json:"nodename_file_optional"`
	PolicySetupTimeout   json.RawMessage `json:"policy_setup_timeout_seconds"`
	EndpointStatusDir    json.RawMessage `json:"endpoint_status_dir"`
	IPAMLockFile         json.RawMessage `json:"ipam_lock_file"`
	APIGroup             json.RawMessage `json:"calico_api_group"`

	routed
	found     agentapi.Pod
	connected bool
}

// calicoKeys are the keys that calico and calico-ipam share.
type calicoKeys struct {
	DatastoreType    string `json:"datastore_type"`
	EtcdEndpoints    string `json:"etcd_endpoints"`
	EtcdDiscoverySrv string `json:"etcd_discovery_srv"`
	Nodename         string `json:"nodename"`
	Kubernetes       struct {
		Kubeconfig string `json:"kubeconfig"`
		APIRoot    string `json:"k8s_api_root"`
		NodeName   string `json:"node_name"`
	} `json:"kubernetes"`
	Policy struct {
		Type    string `json:"type"`
		APIRoot string `json:"k8s_api_root"`
	} `json:"policy"`
}

const (
	calicoPrefix  = "cni.projectcalico.org/"
	calicoHostMAC = "ee:ee:ee:ee:ee:ee"
	calicoMTUFile = "/var/lib/calico/mtu"
	keepCalico    = "to keep Calico, install Cleat in plugins-only mode"
)

func (k calicoKeys) validate() error {
	if k.EtcdEndpoints+k.EtcdDiscoverySrv != "" || k.DatastoreType != "" && !strings.EqualFold(k.DatastoreType, "kubernetes") {
		return cni.UnsupportedField.Errorf("datastore_type, etcd_endpoints or etcd_discovery_srv: only kubernetes is supported, since Calico's own resources are not; %s", keepCalico)
	}
	return nil
}

func (k calicoKeys) cluster(c *call) agentapi.Cluster {
	return c.cluster(k.Kubernetes.Kubeconfig, cmp.Or(k.Kubernetes.APIRoot, k.Policy.APIRoot))
}

func (k *calico) prepare(c *call) (err error) {
	switch {
	case k.FeatureControl.FloatingIPs:
		return cni.UnsupportedField.Errorf("feature_control.floating_ips is not supported; remove it, or %s", keepCalico)
	case len(k.ReadinessGates) > 0:
		return cni.UnsupportedField.Errorf("readiness_gates is not supported, as it waits for Calico's own daemon; remove it")
	case k.DeviceType != "" && !strings.EqualFold(k.DeviceType, "veth") && !strings.EqualFold(k.DeviceType, "netkit"):
		return invalid("device_type", "%.40q is not veth or netkit", k.DeviceType)
	}
	k.routed = routed{dns: k.DNS, alwaysDefault: k.IncludeDefaultRoutes}
	if err := cmp.Or(k.validate(), validateRange("num_queues", k.NumQueues, 0, 4096),
		validateMTU("mtu", k.MTU), k.findMTU()); err != nil {
		return err
	}
	if c.verb == "ADD" {
		if err := k.findPod(c); err != nil {
			return err
		}
	}
	inner, err := k.forIPAM(c)
	if err == nil {
		k.mac, err = parseMAC(setting{"annotation " + calicoPrefix + "hwAddr", k.found.Annotations[calicoPrefix+"hwAddr"]})
	}
	if err != nil {
		return err
	} else if k.addresses.own != nil {
		return nil
	} else if err := k.addresses.prepare(inner); err != nil || k.addresses.configured() {
		return err
	}
	return invalid("ipam", `it is missing; set it to {"type": "calico-ipam"}`)
}

// findMTU prefers the agent's MTU to that in Calico's file, which Calico's daemon may have written for another tunnel.
func (k *calico) findMTU() error {
	if node, _ := ledger.FromEnvironment().Node(); k.MTU != 0 || node != nil {
		k.mtu = cmp.Or(k.MTU, cmp.Or(node, new(ledger.Node)).MTU)
		return nil
	}
	text, err := readTextFile(calicoMTUFile)
	if err != nil && k.RequireMTUFile {
		return cni.TryAgainLater.Errorf("require_mtu_file: cleatd has not given this node an MTU, and %w", err)
	} else if err != nil {
		return nil
	} else if k.mtu, err = strconv.Atoi(strings.TrimSpace(text)); err != nil {
		return cni.TryAgainLater.Errorf("%s: %.40q is not a number; start cleatd, or set mtu", calicoMTUFile, text)
	}
	return validateMTU(calicoMTUFile, k.mtu)
}

func (k *calico) findPod(c *call) (err error) {
	cluster := k.cluster(c)
	if onCalicoNode() {
		k.found, k.connected, err = c.lookUpCalicoPod(cluster)
	} else if k.found, k.connected, err = c.lookUpPod(cluster); k.connected {
		err = cluster.Tell(agentapi.RuleOutCalico, nil, agentapi.Timeout)
	}
	if !strings.EqualFold(k.Policy.Type, "k8s") {
		k.found.Annotations = nil
		if cluster.Access.Kubeconfig == "" && agentapi.Unconnected(err) {
			return nil
		}
	}
	return err
}

func (k *calico) add(c *call, a *attach.Attachment) (result cni.Result, err error) {
	defer func() {
		if err != nil {
			k.logger().print(logErrors, "ADD %s: %v", c.key, err)
		}
	}()
	result, veth, err := k.plan(c, a)
	if err != nil {
		return result, err
	}
	// A living sandbox of the same pod keeps its link, and so the name.
	if veth.Host = link.NamedVeth(link.CalicoName(c.key, c.pod()), a.Tag()); !a.FreeLinkName(veth.Host.Name) {
		veth.Host.Name = "cali" + string(a.Tag())[:11]
	}
	veth.Routed.MAC, veth.Queues = calicoHostMAC, k.NumQueues
	forwarding := &ledger.Tuning{Sysctls: map[kernel.Sysctl]string{}}
	for _, address := range veth.Addresses {
		forwarding.Sysctls[kernel.Forwarding(kernel.FamilyOf(address.Addr()))] = map[bool]string{false: "0",
			true: "1"}[k.ContainerSettings.AllowIPForwarding]
	}
	if result, err = k.make(c, a, ledger.Parts{Veth: veth, Tuning: forwarding}, result); err != nil {
		return result, err
	}
	k.logger().print(logVerbose, "ADD %s: %v on %s", c.key, veth.Addresses, veth.Host.Name)
	if !k.connected || c.key.IfName != "eth0" {
		return result, nil
	}
	addresses := texts(veth.Addresses)
	values := map[string]string{
		calicoPrefix + "podIP": addresses[0], calicoPrefix + "podIPs": strings.Join(addresses, ","),
		calicoPrefix + "containerID": c.key.ContainerID,
	}
	if err := a.Annotate(k.cluster(c).Access, agentapi.Annotation{Pod: k.found.Pod, Values: values}, agentapi.Timeout); err != nil {
		return result, err
	}
	return result, a.RecordRetraction(calicoRetraction(c, k.cluster(c).Access))
}

// calicoRetraction tells Calico's nodes that the pod no longer has its addresses, unless it has a later sandbox.
func calicoRetraction(c *call, access ledger.APIAccess) ledger.Retraction {
	return ledger.Retraction{
		Access: access, Values: map[string]string{calicoPrefix + "podIP": "", calicoPrefix + "podIPs": ""},
		Provided: map[string]string{calicoPrefix + "containerID": c.key.ContainerID},
	}
}

// delCalico also retracts the annotations of a pod that Calico's own plugin has made, and that so has no record.
func delCalico(c *call, engine *attach.Engine) error {
	hints := c.hints(calicoSource(c))
	if hints.Calico && c.pod().Namespace != "" && c.key.IfName == "eth0" {
		hints.Retraction = new(calicoRetraction(c, ledger.APIAccess{}))
	}
	return engine.Del(c.key, attach.Link, hints)
}
