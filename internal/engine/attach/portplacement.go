package attach

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Runtimes send a container's ports to each of its networks. One attachment holds a port, and the others stand by.
// Which of them can answer depends on the container's routes, so the choice is made again whenever those may have
// changed.

// replyPaths finds the way by which attachments answer on their ports. It asks the kernel once for all ports that have
// the same clients.
type replyPaths struct {
	*Engine
	known map[replyQuestion]link.ReplyPath
	usual kernel.PerFamily[[]netip.Addr]
}

type replyQuestion struct {
	record       *ledger.Record
	addr, client netip.Addr
}

func (e *Engine) replyPaths() *replyPaths {
	return &replyPaths{Engine: e, known: map[replyQuestion]link.ReplyPath{}}
}

// clients returns a few addresses that stand for all of a mapping's clients. The zero Addr stands for a client that is
// masqueraded.
func (r *replyPaths) clients(ports *ledger.Ports, mapping ledger.Mapping) (clients []netip.Addr) {
	group := kernel.FamilyOf(mapping.HostIP)
	if ports.SNAT == ledger.SNATAll || mapping.HostIP.IsLoopback() {
		return []netip.Addr{{}}
	}
	for _, source := range mapping.Sources {
		switch client := source.Addr(); {
		case client.IsLoopback():
			clients = append(clients, netip.Addr{})
		case source.IsSingleIP():
			clients = append(clients, client)
		default:
			clients = append(clients, client.Next())
		}
	}
	if len(clients) > 0 {
		return clients
	} else if *r.usual.Of(group) == nil {
		*r.usual.Of(group) = link.UsualClients(group)
	}
	return *r.usual.Of(group)
}

// of returns the worst and the best path to a mapping's clients.
func (r *replyPaths) of(record *ledger.Record, ports *ledger.Ports, mapping ledger.Mapping) (worst, best link.ReplyPath) {
	var paths []link.ReplyPath
	for _, client := range r.clients(ports, mapping) {
		question := replyQuestion{record, ports.TargetOf(mapping), client}
		if _, known := r.known[question]; !known {
			r.known[question] = r.ask(question)
		}
		paths = append(paths, r.known[question])
	}
	return slices.Min(paths), slices.Max(paths)
}

func (r *replyPaths) ask(question replyQuestion) link.ReplyPath {
	ns, _ := r.Enter(question.record)
	if ns == nil {
		return link.UnknownPath
	}
	defer ns.Close()
	if veth := question.record.Veth(); veth != nil && isGone(veth.Host) {
		return link.Unreachable
	}
	return link.ReplyPathTo(question.client, ns, question.record.IfName, question.addr).Path
}

// Unanswered is a port that an attachment holds, and that clients on other machines get no answer from.
type Unanswered struct {
	Port ledger.Mapping `json:"port"`
	// Local says that the port still answers on 127.0.0.1 and to the container's own subnet.
	Local bool `json:"local"`
}

// unanswered returns those of the held ports that none of their clients can use.
func (r *replyPaths) unanswered(record *ledger.Record, locked []ledger.Mapping) (found []Unanswered) {
	if len(locked) == 0 || !r.Sees(record) {
		return nil
	}
	offers := offersOf(record)
	for _, mapping := range locked {
		ports := offers[mapping.Claim()].ports
		if slices.ContainsFunc(r.clients(ports, mapping), func(client netip.Addr) bool {
			return client.IsValid() && ports.Masquerades(client)
		}) {
			continue
		} else if _, best := r.of(record, ports, mapping); best < link.UnknownPath {
			found = append(found, Unanswered{mapping, best == link.NoReply})
		}
	}
	return found
}

// offer is a mapping as one attachment would serve it.
type offer struct {
	record  *ledger.Record
	ports   *ledger.Ports
	mapping ledger.Mapping
}

func offersOf(record *ledger.Record) map[ledger.Claim]offer {
	offers := map[ledger.Claim]offer{}
	for _, part := range record.Firewalls() {
		for _, mapping := range part.Mappings() {
			offers[mapping.Claim()] = offer{record, part.Ports, mapping}
		}
	}
	return offers
}

// choose returns the best of a port's offers, the first of which is the holder's. A holder that can answer keeps the
// port if settled is true, or if it has allowed sources, which the next offer may lack.
func (r *replyPaths) choose(offers []offer, settled bool) offer {
	chosen := offers[0]
	worst, best := r.of(chosen.record, chosen.ports, chosen.mapping)
	if worst == link.UnknownPath || worst == link.Symmetric || worst == link.Asymmetric && settled ||
		best > link.NoReply && len(chosen.mapping.Sources) > 0 {
		return chosen
	}
	for _, other := range offers[1:] {
		low, high := r.of(other.record, other.ports, other.mapping)
		if high != link.UnknownPath && (low > worst || low == worst && high > best) {
			chosen, worst, best = other, low, high
		}
	}
	return chosen
}

// placePorts moves each of a record's ports to the attachment that answers best. settled says that the container may
// have been running for long, so that only a port which is cut off may move.
func (e *Engine) placePorts(record *ledger.Record, settled bool) {
	paths, winners := e.replyPaths(), map[ledger.Claim]ledger.Tag{}
	loaded, moved := map[ledger.Tag]map[ledger.Claim]offer{}, map[*ledger.Record][]ledger.Mapping{}
	for claim := range offersOf(record) {
		holders, _ := e.Ledger.Holders(claim)
		if len(holders) < 2 {
			continue
		}
		var offers []offer
		for _, tag := range holders {
			if _, known := loaded[tag]; !known {
				loaded[tag] = nil
				if holder, _ := e.Ledger.Load(tag); holder != nil && e.Sees(holder) {
					loaded[tag] = offersOf(holder)
				}
			}
			if one, offered := loaded[tag][claim]; offered {
				offers = append(offers, one)
			}
		}
		if len(offers) < len(holders) {
			continue // A holder cannot be read, so the port stays where it is.
		}
		if chosen := paths.choose(offers, settled); chosen.record != offers[0].record {
			winners[claim], moved[chosen.record] = chosen.record.Tag(), append(moved[chosen.record], chosen.mapping)
		}
	}
	if len(winners) == 0 {
		return
	} else if err := e.Firewall.Promote(winners); err != nil {
		e.Report(ledger.Warned, record, "could not move the container's ports to the network that can answer: "+err.Error())
		return
	}
	for winner, ports := range moved {
		slices.SortFunc(ports, func(a, b ledger.Mapping) int { return int(a.HostPort) - int(b.HostPort) })
		e.Report(ledger.TookOver, winner, fmt.Sprintf("took %v from another of the container's networks, since it answers by this one",
			ports[:min(10, len(ports))]))
	}
}

// PlacePorts moves a network group's ports after a change to its container's default routes.
func (e *Engine) PlacePorts(members []ledger.Member) {
	for _, member := range members {
		if record, _ := e.Ledger.Load(member.Tag()); record != nil {
			e.placePorts(record, false)
			e.followRoutes(record, Link.access)
		}
	}
}

// repairPorts moves the ports that are cut off, in each container that has several of the records.
func (e *Engine) repairPorts(records []*ledger.Record) {
	seen, networks := map[string]bool{}, map[string]int{}
	for _, record := range records {
		networks[record.ContainerID]++
	}
	for _, record := range records {
		if networks[record.ContainerID] > 1 || hasBypassing(record) {
			// followRoutes changes the record that it is given, which other jobs may be reading.
			if own, _ := e.Ledger.Load(record.Tag()); own != nil {
				e.followRoutes(own, tryOnly)
			}
		}
		if len(record.Firewalls()) == 0 {
			continue
		} else if seen[record.ContainerID] {
			e.placePorts(record, true)
		}
		seen[record.ContainerID] = true
	}
}
