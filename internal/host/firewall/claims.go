package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/ledger"
)

// claims is the ledger's claims, with changes that are not written yet. Its
// methods keep their errors in err, since nothing is written before commit.
type claims struct {
	ledger  *ledger.Ledger
	pending map[ledger.Claim][]ledger.Tag
	// unwritten are claims that count in place of the ledger's, until they are written.
	unwritten map[ledger.Claim][]ledger.Tag
	// yielded has the claims on ports that take has taken from each holder.
	yielded map[ledger.Tag][]ledger.Claim
	// affectsOthers says that a change concerns the rules of more than one part.
	affectsOthers bool
	err           error
}

func (c *claims) holders(claim ledger.Claim) []ledger.Tag {
	if holders, changed := c.pending[claim]; changed {
		return holders
	} else if holders, known := c.unwritten[claim]; known {
		return holders
	}
	holders, err := c.ledger.Holders(claim)
	c.err = errors.Join(c.err, err)
	return holders
}

func (c *claims) holds(tag ledger.Tag, claim ledger.Claim) bool {
	holders := c.holders(claim)
	return len(holders) > 0 && holders[0] == tag
}

func (c *claims) set(claim ledger.Claim, holders []ledger.Tag) {
	if c.pending == nil {
		c.pending = map[ledger.Claim][]ledger.Tag{}
	}
	c.pending[claim] = holders
}

func (c *claims) release(tag ledger.Tag, claim ledger.Claim) {
	if holders := c.holders(claim); slices.Contains(holders, tag) {
		rest := without(holders, tag)
		c.affectsOthers = c.affectsOthers || holders[0] == tag && len(rest) > 0
		c.set(claim, rest)
	}
}

func (c *claims) commit() error {
	if c.err != nil || len(c.pending) == 0 {
		return c.err
	}
	_, _, renew := c.ledger.ClaimsStamp().Verify()
	defer renew()
	for claim, holders := range c.pending {
		if err := c.ledger.SetHolders(claim, holders); err != nil {
			return err
		}
		delete(c.unwritten, claim)
	}
	c.pending = nil
	return nil
}

func without(tags []ledger.Tag, tag ledger.Tag) []ledger.Tag {
	return slices.DeleteFunc(slices.Clone(tags), func(other ledger.Tag) bool { return other == tag })
}

// addressClaims returns a part's claims on anything but ports.
func addressClaims(tag ledger.Tag, part ledger.Firewall) (all []ledger.Claim) {
	for _, address := range part.Masquerade {
		all = append(all, ledger.Masqueraded.Claim(address.Addr()))
	}
	if part.Ports != nil {
		for _, target := range part.Ports.Targets {
			all = append(all, ledger.Published.Claim(target.Address.Addr()))
		}
	}
	if part.Forward != nil {
		for _, address := range part.Forward.Addresses {
			all = append(all, ledger.Forwarded.Claim(address.Addr()))
		}
	}
	if part.Isolation != nil {
		all = append(all, tag.IsolationClaim())
	}
	return all
}

func claimsOf(tag ledger.Tag, parts ...ledger.Firewall) (all []ledger.Claim) {
	for _, part := range parts {
		all = append(all, addressClaims(tag, part)...)
		for _, mapping := range part.Mappings() {
			all = append(all, mapping.Claim())
		}
	}
	return all
}

// held returns the part with only the addresses and ports whose claims its owner holds.
func (c *claims) held(tag ledger.Tag, part ledger.Firewall) model.Rules {
	addresses := func(use ledger.Use, all []netip.Prefix) []netip.Prefix {
		return slices.DeleteFunc(slices.Clone(all), func(p netip.Prefix) bool { return !c.holds(tag, use.Claim(p.Addr())) })
	}
	part.Masquerade = addresses(ledger.Masqueraded, part.Masquerade)
	if part.Ports != nil {
		part.Ports = new(*part.Ports)
		part.Ports.Mappings = slices.DeleteFunc(slices.Clone(part.Ports.Mappings),
			func(m ledger.Mapping) bool { return !c.holds(tag, m.Claim()) })
		if link := part.Ports.Localnet; link != "" && !c.ledger.Localnet(link).Has(tag) {
			part.Ports.Localnet = ""
		}
	}
	if part.Forward != nil {
		part.Forward = new(*part.Forward)
		part.Forward.Addresses = addresses(ledger.Forwarded, part.Forward.Addresses)
	}
	if part.Isolation != nil && !c.holds(tag, tag.IsolationClaim()) {
		part.Isolation = nil
	}
	return model.Rules{Owner: tag, Firewall: part}
}

// Outcome is what happens to the holder of a port when a new attachment asks for that port.
type Outcome int

const (
	// Keeps means that the holder keeps the port, and the new attachment's ADD fails.
	Keeps Outcome = iota
	// Yields means that the holder loses the port permanently, together with the rest of its range.
	Yields
	// Shares means that both belong to one container. The holder keeps the port, and the new attachment is on standby for it.
	Shares
)

// Conflict is a port that a new attachment asked for, and the attachment that held it.
type Conflict struct {
	Mapping ledger.Mapping
	Holder  ledger.Tag
}

// TakenError lists the wanted ports whose holders keep them.
type TakenError struct{ Conflicts []Conflict }

func (e *TakenError) Error() string {
	return fmt.Sprintf("host port %s is taken", e.Conflicts[0].Mapping)
}

// take claims all that a part needs, and returns the ports that it took from other attachments.
func (c *claims) take(tag ledger.Tag, part ledger.Firewall, outcomeFor func(holder ledger.Tag) Outcome) (won []Conflict, err error) {
	// An address is only given out again once its last holder has lost it.
	for _, claim := range addressClaims(tag, part) {
		holders := c.holders(claim)
		c.affectsOthers = c.affectsOthers || len(holders) > 0
		c.set(claim, append([]ledger.Tag{tag}, without(holders, tag)...))
	}
	if part.Ports == nil {
		return nil, c.err
	}
	portClaims, err := c.portClaims(part.Ports.Mappings)
	if err != nil {
		return nil, err
	}
	var lost []Conflict
	c.yielded = map[ledger.Tag][]ledger.Claim{}
	for _, mapping := range part.Ports.Mappings {
		own := mapping.Claim()
		for _, claim := range portClaims.of(mapping.Span()) {
			for _, holder := range without(c.holders(claim), tag) {
				outcome := outcomeFor(holder)
				// An attachment can be on standby only for exactly the same claim, and the rules for two overlapping ranges
				// would have no defined order.
				if span, _ := claim.Span(); outcome == Shares && claim != own && (mapping.IsRange() || span.First != span.Last) {
					outcome = Keeps
				}
				switch outcome {
				case Keeps:
					lost = append(lost, Conflict{mapping, holder})
				case Yields:
					won, c.affectsOthers = append(won, Conflict{mapping, holder}), true
					c.release(holder, claim)
					c.yielded[holder] = append(c.yielded[holder], claim)
				case Shares:
				}
			}
		}
		if holders := c.holders(own); slices.Contains(holders, tag) {
			c.affectsOthers = true
		} else {
			c.set(own, append(holders, tag))
		}
	}
	if len(lost) > 0 {
		return nil, &TakenError{lost}
	}
	return won, c.err
}

// portClaims indexes the claims that may conflict with some mappings.
type portClaims struct {
	// singles are the claims on a single port, keyed by that port on the unspecified address.
	singles map[ledger.Span][]ledger.Span
	ranges  []ledger.Span
}

// portClaims lists every claim only if a mapping is a range. For a single port, the claim on the unspecified address can be
// looked up by name, so only the claims on specific addresses are listed.
func (c *claims) portClaims(mappings []ledger.Mapping) (portClaims, error) {
	list := c.ledger.BoundClaims
	if slices.ContainsFunc(mappings, ledger.Mapping.IsRange) {
		list = c.ledger.Claims
	}
	all, err := list()
	found := portClaims{singles: map[ledger.Span][]ledger.Span{}}
	for _, claim := range all {
		if span, ok := claim.Span(); ok && span.First == span.Last {
			found.singles[span.Wildcard()] = append(found.singles[span.Wildcard()], span)
		} else if ok {
			found.ranges = append(found.ranges, span)
		}
	}
	return found, err
}

func (r portClaims) of(wanted ledger.Span) (claims []ledger.Claim) {
	consider := func(spans ...ledger.Span) {
		for _, span := range spans {
			if span.Overlaps(wanted) {
				claims = append(claims, span.Claim())
			}
		}
	}
	consider(wanted.Wildcard())
	consider(r.ranges...)
	if wanted.First == wanted.Last {
		consider(r.singles[wanted.Wildcard()]...)
	} else {
		for _, spans := range r.singles {
			consider(spans...)
		}
	}
	slices.Sort(claims)
	return slices.Compact(claims)
}

// Promote gives each port to an attachment that is on standby for it. The previous holder then goes on standby.
func (f *Firewall) Promote(winners map[ledger.Claim]ledger.Tag) error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error {
		for claim, tag := range winners {
			// It may have been deleted since it was chosen.
			if holders := s.claims.holders(claim); slices.Contains(holders, tag) {
				s.claims.set(claim, append([]ledger.Tag{tag}, without(holders, tag)...))
			}
		}
		return s.rebuild(nil, "")
	})
}
