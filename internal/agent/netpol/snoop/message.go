package snoop

import (
	"errors"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// question is what an answer must repeat.
type question struct {
	id   uint16
	name string
	kind dnsmessage.Type
}

// answer is the addresses that a message gives for its question.
type answer struct {
	// names has the question's name, and then each name that its CNAME chain leads to.
	names     []string
	addresses []netip.Addr
	// ttl is the shortest of the records that were used.
	ttl time.Duration
}

// maxChain is more CNAME records than resolvers follow.
const maxChain = 16

// nameOf returns a name as policies have it. It is empty for one that no policy could name, and that might not be fit to print.
func nameOf(name dnsmessage.Name) string {
	text := name.String()
	if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' || r == '*' }) {
		return ""
	}
	return strings.ToLower(strings.TrimSuffix(text, "."))
}

// parseQuestion reads a message up to the end of its one question. ok is false unless that is an ordinary query or its response.
func parseQuestion(p *dnsmessage.Parser, message []byte) (header dnsmessage.Header, q question, ok bool) {
	header, err := p.Start(message)
	if err != nil || header.OpCode != 0 {
		return header, q, false
	}
	asked, err := p.Question()
	if err != nil || asked.Class != dnsmessage.ClassINET || !errors.Is(p.SkipQuestion(), dnsmessage.ErrSectionDone) {
		return header, q, false
	}
	q = question{header.ID, nameOf(asked.Name), asked.Type}
	return header, q, q.name != ""
}

// record is a CNAME record with its target, or else an address record.
type record struct {
	name, target string
	addr         netip.Addr
	ttl          time.Duration
}

// parseRecords reads the answer section, as far as it is well formed. A truncated one may end anywhere.
func parseRecords(p *dnsmessage.Parser) (records []record) {
	for {
		header, err := p.AnswerHeader()
		if err != nil {
			return records
		}
		r := record{name: nameOf(header.Name)}
		// RFC 2181 has a TTL with its top bit set count as zero.
		if header.TTL <= math.MaxInt32 {
			r.ttl = time.Duration(header.TTL) * time.Second
		}
		switch internet := header.Class == dnsmessage.ClassINET; {
		case internet && header.Type == dnsmessage.TypeCNAME:
			var body dnsmessage.CNAMEResource
			body, err = p.CNAMEResource()
			r.target = nameOf(body.CNAME)
		case internet && header.Type == dnsmessage.TypeA && header.Length == 4:
			var body dnsmessage.AResource
			body, err = p.AResource()
			r.addr = netip.AddrFrom4(body.A)
		case internet && header.Type == dnsmessage.TypeAAAA && header.Length == 16:
			var body dnsmessage.AAAAResource
			body, err = p.AAAAResource()
			// A client reaches a mapped address over IPv4.
			r.addr = netip.AddrFrom16(body.AAAA).Unmap()
		default:
			err = p.SkipAnswer()
		}
		if err != nil {
			return records
		}
		records = append(records, r)
	}
}

// follow goes along a name's CNAME chain, whose records may be in any order, and takes the addresses at its end.
func follow(name string, records []record) answer {
	a := answer{names: []string{name}, ttl: math.MaxInt64}
	for {
		i := slices.IndexFunc(records, func(r record) bool { return r.name == name && r.target != "" })
		if i < 0 {
			break
		} else if name = records[i].target; len(a.names) > maxChain {
			return answer{}
		}
		a.names, a.ttl = append(a.names, name), min(a.ttl, records[i].ttl)
	}
	for _, r := range records {
		if r.name == name && r.addr.IsValid() && !r.addr.IsUnspecified() {
			a.addresses, a.ttl = append(a.addresses, r.addr), min(a.ttl, r.ttl)
		}
	}
	return a
}
