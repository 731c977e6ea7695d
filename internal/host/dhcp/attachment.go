package dhcp

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/cni/resultcache"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Served is an attachment that got its address from any dhcp plugin. The reference daemon stores nothing, so its
// containers are known only from the files of the programs that called it.
type Served struct {
	ledger.Key
	Pod     ledger.Pod
	Netns   string
	Address netip.Prefix
	Socket  string
	// Lease has the parts of the lease that follow from the configuration.
	Lease ledger.DHCP
}

// caches are where libcni keeps each ADD, for runtimes and for Multus.
var caches = []string{resultcache.RuntimeDir, "/var/lib/cni/multus/results"}

// Cached lists the attachments that use DHCP in libcni's caches below hostPrefix.
func Cached(hostPrefix string) (all []Served) {
	for _, cache := range caches {
		for _, entry := range resultcache.All(hostPrefix + cache) {
			if served, ok := fromCache(entry); ok {
				all = append(all, served)
			}
		}
	}
	return all
}

func fromCache(entry resultcache.Entry) (Served, bool) {
	if !bytes.Contains(entry.Config, []byte(`"dhcp"`)) {
		return Served{}, false
	}
	result, err := entry.DecodeResult()
	if err != nil {
		return Served{}, false
	}
	key := ledger.Key{Network: entry.Network, ContainerID: entry.ContainerID, IfName: entry.IfName}
	return newServed(key, entry.Namespace(), entry.Config, entry.Arg, result.Addresses(entry.IfName))
}

// Delegated returns a record's attachment if one of Cleat's link plugins got its address from a third-party dhcp plugin.
func Delegated(record *ledger.Record) (Served, bool) {
	for _, step := range record.Steps {
		if step.Delegate == nil || !step.Done || record.Sandbox == nil {
			continue
		}
		args := map[string]string{}
		for pair := range strings.SplitSeq(step.Delegate.Args, ";") {
			name, value, _ := strings.Cut(pair, "=")
			args[name] = value
		}
		arg := func(name string) string { return args[name] }
		if served, ok := newServed(record.Key, record.Sandbox.Path, step.Delegate.Config, arg, record.Addresses()); ok {
			return served, true
		}
	}
	return Served{}, false
}

// newServed accepts the configuration of one plugin or of a list. It returns false unless that uses DHCP.
func newServed(key ledger.Key, netns string, config []byte, arg func(string) string, addresses []netip.Prefix) (Served, bool) {
	type plugin struct{ IPAM Keys }
	var list struct {
		plugin
		Plugins []plugin
	}
	_ = json.Unmarshal(config, &list) // Another IPAM's keys may be of other types.
	for _, one := range append(list.Plugins, list.plugin) {
		if one.IPAM.Type != "dhcp" || len(addresses) == 0 || !addresses[0].Addr().Is4() {
			continue
		}
		options, err := one.IPAM.Options(key, arg)
		return Served{
			Key: key, Pod: ledger.Pod{Namespace: arg("K8S_POD_NAMESPACE"), Name: arg("K8S_POD_NAME"), UID: arg("K8S_POD_UID")},
			Netns: netns, Address: addresses[0], Socket: one.IPAM.Socket(),
			Lease: ledger.DHCP{Options: options, Priority: one.IPAM.Priority},
		}, err == nil
	}
	return Served{}, false
}
