package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/ledger"
)

// whereabouts allocates addresses from pools that the whole cluster shares.
type whereabouts struct {
	IPAM struct {
		Type string `json:"type"`
		spanKeys
		staticKeys
		IPRanges          []spanKeys `json:"ipRanges"`
		Gateway           string     `json:"gateway"`
		NetworkName       string     `json:"network_name"`
		Overlapping       *bool      `json:"enable_overlapping_ranges"`
		NodeSliceSize     string     `json:"node_slice_size"`
		Sticky            *bool      `json:"sticky"`
		Datastore         string     `json:"datastore"`
		ConfigurationPath string     `json:"configuration_path"`
		Kubernetes        struct {
			Kubeconfig string `json:"kubeconfig"`
			APIRoot    string `json:"k8s_api_root"`
		} `json:"kubernetes"`
		LogFile  string `json:"log_file"`
		LogLevel string `json:"log_level"`

		// These are accepted and unused: writes are conditional, so no leader is elected, and the agent reaps.
		LeaseDuration int    `json:"leader_lease_duration"`
		RenewDeadline int    `json:"leader_renew_deadline"`
		RetryPeriod   int    `json:"leader_retry_period"`
		Reconciler    string `json:"reconciler_cron_expression"`
	} `json:"ipam"`

	request agentapi.AllocateRequest
	gateway netip.Addr
	// result lacks only the addresses from the pools.
	result cni.Result
	// warnings name the keys that are ignored.
	warnings []string
}

// load gives the keys that the network lacks, or leaves empty, the values of the node's file.
func (w *whereabouts) load(c *call) error {
	paths := []string{"/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf", "/etc/cni/net.d/whereabouts.d/whereabouts.conf"}
	if w.IPAM.ConfigurationPath != "" {
		paths = slices.Insert(paths, 0, w.IPAM.ConfigurationPath)
	}
	for _, path := range paths {
		var defaults whereabouts
		text, err := readTextFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err == nil {
			err = c.with([]byte(text)).decode(&defaults.IPAM)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		// In Whereabouts, only the network itself can turn that check off.
		defaults.IPAM.Overlapping = nil
		fillEmpty(reflect.ValueOf(&w.IPAM).Elem(), reflect.ValueOf(defaults.IPAM))
		break
	}
	return nil
}

// fillEmpty gives each empty field of a struct, at any depth, the value that it has in another.
func fillEmpty(into, from reflect.Value) {
	switch {
	case into.Kind() == reflect.Struct:
		for i := range into.NumField() {
			fillEmpty(into.Field(i), from.Field(i))
		}
	case into.IsZero(), into.Kind() == reflect.Slice && into.Len() == 0:
		into.Set(from)
	}
}

func (w *whereabouts) prepare(c *call) (err error) {
	if err := w.load(c); err != nil {
		return err
	}
	keys := &w.IPAM
	switch {
	case keys.NodeSliceSize != "":
		return cni.UnsupportedField.Errorf("ipam.node_slice_size is not supported; remove it, and the nodes share one pool")
	case keys.Datastore != "" && !strings.EqualFold(keys.Datastore, "kubernetes"):
		return cni.UnsupportedField.Errorf("ipam.datastore (set to %.40q) is not supported; the pools are kept in Kubernetes",
			keys.Datastore)
	case keys.NetworkName != "" && (!validName(keys.NetworkName, 200) || strings.ToLower(keys.NetworkName) != keys.NetworkName || strings.Contains(keys.NetworkName, "_")):
		return invalid("ipam.network_name", "%.80q cannot start the name of an object; use lower-case letters, digits, '-' and '.'",
			keys.NetworkName)
	case len(keys.IPRanges) > maxRanges:
		return invalid("ipam.ipRanges", "a network has at most %d ranges", maxRanges)
	}
	w.request = agentapi.AllocateRequest{
		Network: keys.NetworkName, Exclusive: *cmp.Or(keys.Overlapping, new(true)), Sticky: *cmp.Or(keys.Sticky, new(false)),
	}
	if w.gateway, err = parseAddr("ipam.gateway", withoutLeadingZeros(keys.Gateway)); err != nil {
		return err
	}
	if keys.Range != "" {
		err = w.addSpan("ipam.", keys.spanKeys)
	}
	for i, one := range keys.IPRanges {
		err = cmp.Or(err, w.addSpan(fmt.Sprintf("ipam.ipRanges[%d].", i), one))
	}
	if err := cmp.Or(err, w.prepareFixed(c)); err != nil {
		return err
	} else if len(w.request.Spans)+len(w.result.IPs) == 0 {
		return invalid("ipam.range", "it is missing; give a subnet such as 10.1.0.0/24")
	}
	for i := range w.request.Spans {
		span := &w.request.Spans[i]
		if w.gateway.IsValid() {
			span.Exclude = append(span.Exclude, kernel.SingleIP(w.gateway))
		}
		for _, fixed := range w.result.IPs {
			span.Exclude = append(span.Exclude, kernel.SingleIP(fixed.Address.Addr()))
		}
	}
	return nil
}

func (w *whereabouts) addSpan(at string, keys spanKeys) error {
	span, warnings, err := keys.parse(at)
	w.request.Spans, w.warnings = append(w.request.Spans, span), append(w.warnings, warnings...)
	return err
}

// prepareFixed reads the addresses that a pod gets beside those of the pools: the configuration's, and then those in CNI_ARGS.
func (w *whereabouts) prepareFixed(c *call) (err error) {
	for i, fixed := range w.IPAM.Addresses {
		w.IPAM.Addresses[i].Address = withoutLeadingZeros(fixed.Address)
	}
	if w.result, err = w.IPAM.staticKeys.parse(); err != nil {
		return err
	}
	asked, err := parseIPs("CNI_ARGS IP", commaList(withoutLeadingZeros(c.arg("IP"))))
	for _, ip := range asked {
		if !slices.ContainsFunc(w.result.IPs, func(fixed cni.IP) bool { return fixed.Address == ip.Address }) {
			w.result.IPs = append(w.result.IPs, ip)
		}
	}
	return cmp.Or(err, assignGateways(w.result.IPs, withoutLeadingZeros(c.arg("GATEWAY"))))
}

func (w *whereabouts) cluster(c *call) agentapi.Cluster {
	return c.cluster(w.IPAM.Kubernetes.Kubeconfig, w.IPAM.Kubernetes.APIRoot)
}

func (w *whereabouts) part(c *call) ledger.Pooled {
	part := ledger.Pooled{Access: w.cluster(c).Access, Network: w.request.Network}
	for _, span := range w.request.Spans {
		part.Subnets = append(part.Subnets, span.Subnet)
	}
	return part
}

func whereaboutsSource(c *call) attach.Source {
	w := new(whereabouts)
	_ = cmp.Or(c.decode(w), w.prepare(c)) // What cannot be read names no pool.
	if part := w.part(c); len(part.Subnets) > 0 && !slices.Contains(part.Subnets, netip.Prefix{}) {
		return attach.Source{Pooled: &part}
	}
	return attach.Source{}
}

func (w *whereabouts) add(c *call, a *attach.Attachment) (cni.Result, error) {
	result, log := w.result, multusLogKeys{
		LogLevel: cmp.Or(w.IPAM.LogLevel, "error"), LogFile: w.IPAM.LogFile, LogToStderr: new(false),
	}.logger()
	for _, warning := range w.warnings {
		a.Warn("%s", warning)
	}
	if len(w.request.Spans) == 0 {
		return result, nil
	}
	addresses, err := a.AllocateFromPools(w.part(c), w.request)
	if err != nil {
		log.print(logErrors, "ADD %s: %v", c.key, err)
		return result, err
	}
	log.print(logVerbose, "ADD %s: %v", c.key, addresses)
	result.IPs = nil
	for _, address := range addresses {
		ip := cni.IP{Address: address}
		if w.gateway.IsValid() && w.gateway.Is4() == address.Addr().Is4() {
			ip.Gateway = w.gateway
		}
		result.IPs = append(result.IPs, ip)
	}
	result.IPs = append(result.IPs, w.result.IPs...)
	return result, nil
}

// check asks the cluster nothing, since a pod is no worse off while the API server is away.
func (*whereabouts) check(*call, *kernel.Namespace, bool) error { return nil }

func (w *whereabouts) status(c *call, _ *attach.Engine) error {
	return w.cluster(c).Tell(agentapi.Ping, nil, 3*time.Second)
}
