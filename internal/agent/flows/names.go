package flows

import (
	"io/fs"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/ledger"
)

// describer names the ends of connections.
type describer struct {
	agent    *agent.Agent
	node     string
	services services

	// mu guards the rest.
	mu  sync.Mutex
	own func(netip.Addr) bool
	// records and pods are what the ledger has. Only an agent that does not follow NetworkPolicy needs them.
	records map[ledger.Tag]cachedRecord
	pods    map[netip.Addr]*ledger.Record
	read    time.Time
}

// cachedRecord is a record, and its file as that was before it was read.
type cachedRecord struct {
	*ledger.Record
	file fs.FileInfo
}

// load reads a record only if its file has changed. A container that restarts keeps its tag, and gets other addresses.
func (d *describer) load(tag ledger.Tag) cachedRecord {
	file, err := os.Stat(d.agent.Ledger.RecordPath(tag))
	if err != nil {
		return cachedRecord{}
	}
	old := d.records[tag]
	if os.SameFile(old.file, file) && old.file.ModTime().Equal(file.ModTime()) && old.file.Size() == file.Size() {
		return old
	}
	record, _ := d.agent.Ledger.Load(tag)
	return cachedRecord{record, file}
}

// refresh reads what may have changed on the host. It is called for each round of events, so it reads most things only now and then.
func (d *describer) refresh() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if time.Since(d.read) > 10*time.Second {
		if own, err := kernel.OwnAddresses(); err == nil {
			d.own = own
		}
		d.read = time.Now()
	}
	if d.agent.Snapshot().FlowPolicy != nil {
		return
	}
	tags, _ := d.agent.Ledger.Tags() // The feature heal reports a ledger that cannot be read.
	records, pods := map[ledger.Tag]cachedRecord{}, map[netip.Addr]*ledger.Record{}
	for _, tag := range tags {
		record := d.load(tag)
		if record.Record == nil {
			continue
		}
		records[tag] = record
		for _, address := range record.Addresses() {
			if other := pods[address.Addr()]; other == nil || other.Created.Before(record.Created) {
				pods[address.Addr()] = record.Record
			}
		}
	}
	d.records, d.pods = records, pods
}

func (d *describer) describe(record *agentapi.FlowRecord) (here bool) {
	if record.Node = d.node; record.Network != "" {
		return false // Its addresses are not the pod network's.
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	snapshot := d.agent.Snapshot()
	if snapshot.FlowPolicy != nil {
		here = snapshot.FlowPolicy.Describe(record, d.own)
	} else {
		record.ClientHere, record.ServerHere = d.name(&record.From, snapshot.Wanted), d.name(&record.To, snapshot.Wanted)
		here = record.ClientHere || record.ServerHere
	}
	record.FromNode = d.own(record.From.Address)
	if record.Dialled.IsValid() {
		record.Service = d.services.at(record.Dialled, record.Protocol, d.own(record.Dialled.Addr()))
	}
	return here
}

// name sets the pod of an end, and reports whether that is on this node. A container that is no pod is named by its ID.
func (d *describer) name(end *agentapi.End, node *ledger.Node) (here bool) {
	record := d.pods[end.Address]
	if record == nil {
		// Another plugin may have attached it.
		return node != nil && kernel.Covers(node.Subnets, kernel.SingleIP(end.Address)) && !d.own(end.Address)
	} else if end.Pod = record.Pod.String(); end.Pod == "" {
		end.Pod = record.ContainerID
	}
	return true
}
