package plugin

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

type hostLocal struct {
	IPAM struct {
		Type string `json:"type"`
		rangeKeys
		Ranges     [][]rangeKeys `json:"ranges"`
		Routes     []routeKeys   `json:"routes"`
		ResolvConf string        `json:"resolvConf"`
		DataDir    string        `json:"dataDir"`
	} `json:"ipam"`

	request ipam.Request
	// result lacks only the addresses.
	result cni.Result
}

type routeKeys struct {
	Dst      string `json:"dst"`
	GW       string `json:"gw"`
	MTU      int    `json:"mtu"`
	AdvMSS   int    `json:"advmss"`
	Priority int    `json:"priority"`
	Table    *int   `json:"table"`
	Scope    *int   `json:"scope"`
}

// storeSource also notes, from the type of the calling plugin, how the host sees a lease's holder.
func storeSource(c *call) attach.Source {
	var keys struct {
		Type, Bridge string
		IPAM         struct{ DataDir string }
	}
	_ = c.decode(&keys) // A key of the wrong type is left out.
	store := storeIn(keys.IPAM.DataDir, c.key.Network)
	switch keys.Type {
	case "bridge":
		store.Bridge = cmp.Or(keys.Bridge, defaultBridge)
	case "ptp", "calico":
		store.Routed = true
	}
	return attach.Source{Store: store}
}

func storeIn(dataDir, network string) ledger.Store {
	// The record outlives the working directory.
	dir, _ := filepath.Abs(filepath.Join(cmp.Or(dataDir, ipam.DefaultDataDir), network))
	return ledger.Store{Dir: dir}
}

func (h *hostLocal) prepare(c *call) error {
	var sets rangeSets
	for i, set := range c.RuntimeConfig.IPRanges {
		sets.add(fmt.Sprintf("runtimeConfig.ipRanges[%d]", i), set)
	}
	if h.IPAM.Subnet != "" {
		sets.addOne("ipam.", h.IPAM.rangeKeys)
	}
	for i, set := range h.IPAM.Ranges {
		sets.add(fmt.Sprintf("ipam.ranges[%d]", i), set)
	}
	if len(sets.sets) == 0 && sets.err == nil && c.forContainer() {
		return invalid("ipam.ranges", "no IP ranges specified; set ipam.subnet or ipam.ranges")
	}
	var err error
	if h.request, err = sets.request(c, storeSource(c).Store); err != nil {
		return err
	}
	if h.result.Routes, err = parseRoutes(h.IPAM.Routes); err != nil {
		return err
	}
	return h.readResolvConf()
}

func parseRoutes(list []routeKeys) (routes []cni.Route, _ error) {
	for i, keys := range list {
		route, err := keys.parse(fmt.Sprintf("ipam.routes[%d].", i))
		if err != nil {
			return nil, err
		}
		routes = append(routes, route)
	}
	return routes, nil
}

func (k routeKeys) parse(at string) (cni.Route, error) {
	dst, dstErr := parsePrefix(at+"dst", k.Dst)
	gateway, gatewayErr := parseAddr(at+"gw", k.GW)
	if dstErr == nil && gateway.IsValid() && gateway.Is4() != dst.Addr().Is4() {
		gatewayErr = invalid(at+"gw", "%s is not of the same family as %s", gateway, dst)
	}
	route := cni.Route{Dst: dst, Gateway: gateway, MTU: k.MTU, AdvMSS: k.AdvMSS, Priority: k.Priority, Table: k.Table, Scope: k.Scope}
	return route, cmp.Or(dstErr, gatewayErr, validateMTU(at+"mtu", k.MTU), validateRange(at+"advmss", k.AdvMSS, 0, math.MaxUint16),
		validateRange(at+"priority", k.Priority, 0, maxUint32), validateRange(at+"table", *cmp.Or(k.Table, new(0)), 0, maxUint32),
		validateRange(at+"scope", *cmp.Or(k.Scope, new(0)), 0, math.MaxUint8))
}

func (h *hostLocal) readResolvConf() error {
	if h.IPAM.ResolvConf == "" {
		return nil
	}
	text, err := readTextFile(h.IPAM.ResolvConf)
	if err != nil {
		return invalid("ipam.resolvConf", "%w", err)
	}
	dns := &h.result.DNS
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		switch strings.ToLower(fields[0]) {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, fields[1])
		case "domain":
			dns.Domain = fields[1]
		case "search":
			dns.Search = append(dns.Search, fields[1:]...)
		case "options":
			dns.Options = append(dns.Options, fields[1:]...)
		}
	}
	return nil
}

const ignoredRangeKeys = "ipam.gateway, rangeStart and rangeEnd are ignored without ipam.subnet; move them into their range"

// hasIgnoredRangeKeys reports whether ipam has a range's keys and no subnet. That is no error, since the reference
// plugin runs such files.
func (h *hostLocal) hasIgnoredRangeKeys() bool {
	return h.IPAM.Subnet == "" && h.IPAM.rangeKeys != (rangeKeys{})
}

func (h *hostLocal) add(_ *call, a *attach.Attachment) (result cni.Result, err error) {
	if h.hasIgnoredRangeKeys() {
		a.Warn("%s", ignoredRangeKeys)
	}
	result = h.result
	result.IPs, err = a.Lease(h.request)
	return result, err
}

func (h *hostLocal) check(c *call, ns *kernel.Namespace, recorded bool) error {
	if recorded {
		return nil
	}
	// The reference plugin may have added it.
	found, err := ipam.Find(h.request.Store.Dir, ipam.OwnerOf(c.key))
	if err == nil && len(found) == 0 {
		err = cni.UnknownContainer.Errorf("%s has no lease in %s", c.key, h.request.Store.Dir)
	}
	return c.unlessIntact(ns, c.key.IfName, nil, err)
}

// status does not fail for a full range, since Kubernetes would then evict the containers that fill it.
func (*hostLocal) status(*call, *attach.Engine) error { return nil }
