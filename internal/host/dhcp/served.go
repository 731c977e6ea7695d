package dhcp

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Served is an attachment that got its address from some dhcp plugin. The reference
// daemon writes nothing down, so its containers are known only from their callers' files.
type Served struct {
	ledger.Key
	Pod     ledger.Pod
	Netns   string
	Address netip.Prefix
	Socket  string
	// Lease has what follows from the configuration.
	Lease ledger.DHCP
}

// caches are where libcni keeps each ADD, for runtimes and for Multus.
var caches = []string{"/var/lib/cni/results", "/var/lib/cni/multus/results"}

// Cached lists those in the caches below hostPrefix.
func Cached(hostPrefix string) (all []Served) {
	for _, cache := range caches {
		files, _ := os.ReadDir(hostPrefix + cache)
		for _, file := range files {
			data, _ := os.ReadFile(filepath.Join(hostPrefix+cache, file.Name()))
			if served, ok := fromCache(data); ok {
				all = append(all, served)
			}
		}
	}
	return all
}

func fromCache(data []byte) (Served, bool) {
	var entry struct {
		ContainerID, IfName, NetworkName, Netns string
		Config                                  []byte
		CNIArgs                                 [][2]string
		Result                                  json.RawMessage
	}
	if json.Unmarshal(data, &entry) != nil || !bytes.Contains(entry.Config, []byte(`"dhcp"`)) {
		return Served{}, false
	}
	result, err := cni.DecodeResult(entry.Result, cni.Newest)
	if err != nil {
		return Served{}, false
	}
	// Older releases of libcni leave the namespace out.
	for _, in := range result.Interfaces {
		if in.Name == entry.IfName {
			entry.Netns = cmp.Or(entry.Netns, in.Sandbox)
		}
	}
	args := map[string]string{}
	for _, pair := range entry.CNIArgs {
		args[pair[0]] = pair[1]
	}
	key := ledger.Key{Network: entry.NetworkName, ContainerID: entry.ContainerID, IfName: entry.IfName}
	return newServed(key, entry.Netns, entry.Config, args, result.Addresses(entry.IfName))
}

// Delegated returns the attachment if one of Cleat's link plugins had another maker's dhcp serve it.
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
		if served, ok := newServed(record.Key, record.Sandbox.Path, step.Delegate.Config, args, record.Addresses()); ok {
			return served, true
		}
	}
	return Served{}, false
}

// newServed takes the configuration of one plugin, or a list.
func newServed(key ledger.Key, netns string, config []byte, args map[string]string, addresses []netip.Prefix) (Served, bool) {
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
		options, err := one.IPAM.Options(key, func(name string) string { return args[name] })
		return Served{
			Key: key, Pod: ledger.Pod{Namespace: args["K8S_POD_NAMESPACE"], Name: args["K8S_POD_NAME"], UID: args["K8S_POD_UID"]},
			Netns: netns, Address: addresses[0], Socket: one.IPAM.Socket(), Lease: ledger.DHCP{Options: options, Priority: one.IPAM.Priority},
		}, err == nil
	}
	return Served{}, false
}
