package overlay

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"slices"

	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// openBackends gives the mesh the configured back end, and the former ones that the node has not given up yet.
// This is the only place where a back end is added, so nothing that a peer publishes later can bring one back.
func (n *network) openBackends(config cluster.Config, nodes []cluster.Node) error {
	record := n.ledger.Backends(n.own.Overlay)
	if cache := n.cached; len(record.Running) == 0 && cache != nil && len(cache.FormerBackends) == 0 {
		record.Running = []ledger.Backend{{Type: cache.Config.BackendType, Settings: cache.Config.Backend}}
	} else if len(record.Running) == 0 {
		record.Running = backendsToJoin(config.BackendType, nodes)
	}
	driver, err := newBackend(config)
	if err != nil {
		return err
	}
	var all backends
	for _, former := range record.Running {
		if former.Type == config.BackendType || slices.ContainsFunc(all, func(known *backend) bool { return known.Type == former.Type }) {
			continue
		}
		formerDriver, err := newBackend(cluster.Config{Networks: config.Networks, BackendType: former.Type, Backend: former.Settings})
		if err != nil {
			slog.Warn("giving up a former back end", "backend", former.Type, "reason", err)
			continue
		}
		all = append(all, &backend{Backend: former, driver: formerDriver})
	}
	all = append(all, &backend{Backend: ledger.Backend{Type: config.BackendType, Settings: config.Backend}, driver: driver})
	n.backends, n.change = all, change{podMTUs: record.PodMTUs}
	n.mesh.Use(all.forMesh())
	if len(all) > 1 && n.cached != nil {
		n.change.restore(n.cached.Peers)
	}
	return nil
}

// backendsToJoin returns the back ends that a node with no history needs beside the wanted one, to reach the nodes that a rollout
// has yet to change. No node ends a change while such a node exists. So if any has only the wanted back end, no change is under
// way, and a node that lacks it is at fault.
func backendsToJoin(wanted string, nodes []cluster.Node) (needed []ledger.Backend) {
	lacking, offers := map[string]bool{}, map[string]cluster.Offer{}
	for _, node := range nodes {
		change := cluster.ChangeOf(node)
		oldest := change.Offers[0]
		switch _, hasWanted := change.Offer(wanted); {
		case node.Fault != "":
			continue
		case hasWanted && len(change.Offers) == 1:
			return nil
		case !hasWanted:
			lacking[oldest.Type] = true
		}
		// A node that is changing says the most, and a key with no back end may be a reservation in etcd.
		if _, known := offers[oldest.Type]; node.Change != "" || !known && node.Backend != "" {
			offers[oldest.Type] = oldest
		}
	}
	for _, backendType := range backendTypes() {
		if offer, known := offers[backendType]; known && lacking[backendType] {
			needed = append(needed, ledger.Backend{Type: backendType, Settings: settingsOf(offer)})
		}
	}
	return needed
}

// settingsOf returns the keys of Backend that a peer's offer reveals. Each back end ignores those of the others.
func settingsOf(offer cluster.Offer) json.RawMessage {
	var v4, v6 struct {
		VNI  uint32
		Port uint16
	}
	// Data that cannot be read leaves the defaults.
	_, _ = json.Unmarshal(offer.Data, &v4), json.Unmarshal(offer.V6Data, &v6)
	return cni.JSON(struct {
		VNI                            uint32 `json:",omitempty"`
		Port, ListenPort, ListenPortV6 uint16 `json:",omitempty"`
	}{cmp.Or(v4.VNI, v6.VNI), offer.Port, v4.Port, v6.Port})
}

// recordBackends lets the next agent go on from here. A failure is only logged: a read-only disk must not cost the node its network.
func (n *network) recordBackends() {
	record := ledger.Backends{PodMTUs: n.change.podMTUs}
	for _, one := range n.backends {
		record.Running = append(record.Running, one.Backend)
	}
	if err := n.ledger.SetBackends(n.own.Overlay, record); err != nil && len(record.Running)+len(record.PodMTUs) > 1 {
		slog.Warn("could not record the change of back end, so the next agent may not go on from here", "error", err)
	} else if err != nil {
		slog.Debug("could not record the back end", "error", err)
	}
}

// dropBackends gives up former back ends. The mesh's next sync removes their devices and entries.
func (n *network) dropBackends(types []string) {
	var kept backends
	for _, one := range n.backends {
		if slices.Contains(types, one.Type) {
			one.driver.Close()
		} else {
			kept = append(kept, one)
		}
	}
	n.backends, n.mesh.Backend = kept, kept.forMesh()
	if len(kept) > 1 {
		return
	}
	n.change.pairs = nil
	if err := link.PutBackReversePath(n.ledger); err != nil {
		slog.Warn("could not make rp_filter strict again after the change of back end; set it with sysctl", "error", err)
	}
}
