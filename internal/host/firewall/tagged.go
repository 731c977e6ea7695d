package firewall

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/cleatnet/cleat/internal/host/firewall/iptables"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Tagged is the claims and rules that carry one attachment's tag, whether or not that attachment has a record.
type Tagged struct {
	// Claims are in the ledger.
	Claims []ledger.Claim
	// Ruled are the claims that can be read from its rules in the kernel. They are read only while the ledger's claims are
	// not verified.
	Ruled []ledger.Claim
}

// Addresses returns the container addresses that the claims name.
func (h *Tagged) Addresses() (addresses []netip.Addr) {
	for _, claim := range slices.Concat(h.Claims, h.Ruled) {
		if addr, ok := claim.Address(); ok && !slices.Contains(addresses, addr) {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

func taggedIn(all map[ledger.Tag]*Tagged, tag ledger.Tag) *Tagged {
	if all[tag] == nil {
		all[tag] = new(Tagged)
	}
	return all[tag]
}

// claimedBy returns the ledger's claims by tag. It includes the tags that are only listed as users of route_localnet.
func claimedBy(book *ledger.Ledger) (map[ledger.Tag]*Tagged, error) {
	all, err := book.Claims()
	c, byTag := claims{ledger: book, err: err}, map[ledger.Tag]*Tagged{}
	for _, claim := range all {
		for _, tag := range c.holders(claim) {
			tagged := taggedIn(byTag, tag)
			tagged.Claims = append(tagged.Claims, claim)
		}
	}
	links, err := book.Localnets()
	for _, users := range links {
		for _, tag := range users.Users() {
			taggedIn(byTag, tag)
		}
	}
	return byTag, errors.Join(c.err, err)
}

// ByTag returns the claims and rules of each tag, and whether the claims are verified.
func (f *Firewall) ByTag() (byTag map[ledger.Tag]*Tagged, verified bool, err error) {
	s, err := f.begin()
	if err != nil {
		return nil, false, err
	}
	defer s.end()
	byTag, err = claimedBy(f.Ledger)
	if verified = f.Ledger.ClaimsStamp().Verified(); verified || err != nil {
		return byTag, verified, err
	}
	for _, p := range s.locations {
		items, readErr := p.read()
		if tables, ok := p.Backend.(*iptables.Backend); ok && tables.Driver == ledger.IPTablesNFT && len(items) > 0 {
			full, _ := tables.ReadWithMatches() // It fails on rules that nft has translated, whose owners are then known by their tags alone.
			items = append(items, full...)
		}
		err = errors.Join(err, readErr)
		for _, item := range model.Only[model.Claimer](items) {
			if owner := item.Label().Owner; owner != "" {
				tagged := taggedIn(byTag, owner)
				tagged.Ruled = append(tagged.Ruled, item.Claims()...)
			}
		}
	}
	return byTag, false, err
}

// LiveAttachment is an attachment that is not known to be dead.
type LiveAttachment struct {
	Tag ledger.Tag
	Tagged
	// Record is nil if there is none.
	Record *ledger.Record
	// Running says that the recorded attachment has its link, and Locked that a call or a repair is at work on it.
	Running, Locked bool
	// Superseded says that the ledger has an earlier container's record in its name, which could not be deleted.
	Superseded bool
}

// VerifyClaims gives live attachments back the claims that they have lost, takes away those that a record has given up, and marks
// the claims as verified. No other call may be changing an attachment meanwhile.
func (f *Firewall) VerifyClaims(live []LiveAttachment) error {
	lock, err := f.Ledger.LockFirewall()
	if err != nil {
		return err
	}
	defer lock.Release()
	c, byTag := claims{ledger: f.Ledger}, map[ledger.Tag]LiveAttachment{}
	for _, one := range live {
		byTag[one.Tag] = one
	}
	epoch, _ := f.Ledger.Epoch()
	live = slices.DeleteFunc(slices.Clone(live), func(one LiveAttachment) bool { return one.hasItsClaims(f.Ledger, epoch) })
	// The kernel is more reliable than the files, so a rule's owner becomes the first holder. Only other attachments of the
	// same container stay on standby for its ports.
	for _, one := range live {
		for _, claim := range one.Ruled {
			c.set(claim, append([]ledger.Tag{one.Tag},
				slices.DeleteFunc(without(c.holders(claim), one.Tag), func(other ledger.Tag) bool {
					_, isPort := claim.Span()
					return isPort && byTag[other].container() != one.container()
				})...))
		}
	}
	err = c.releaseUnrecorded(byTag)
	var routes link.RouteCache
	for _, one := range live {
		if one.Running && !one.Locked {
			err = errors.Join(err, c.reclaimFor(one, byTag))
		} else if one.Record == nil {
			err = errors.Join(err, f.rejoinLocalnet(one, &routes))
		}
	}
	if len(live) > 0 || len(c.pending) > 0 {
		err = errors.Join(err, ledger.UnlessReadOnly(f.Ledger.DropCache(summaryCache))) // The kernel may lack rules for them.
	}
	err = errors.Join(err, c.commit())
	f.unwritten = c.pending
	if err := errors.Join(err, f.noteLocalnetFilters(len(live) > 0)); err != nil {
		return err
	}
	// A locked record may be about to change and a superseded one has to go, so their claims wait for another import.
	if slices.ContainsFunc(live, func(one LiveAttachment) bool { return one.Locked || one.Superseded }) {
		f.Ledger.ClaimsStamp().Drop()
		return nil
	}
	f.Ledger.ClaimsStamp().Set(nil)
	return f.undoIdleLocalnets()
}

// releaseUnrecorded releases what the files give to an attachment whose record no longer asks for it. A backup brings such claims
// back, and the record's removal would not find them.
func (c *claims) releaseUnrecorded(live map[ledger.Tag]LiveAttachment) error {
	byTag, err := claimedBy(c.ledger)
	links, linksErr := c.ledger.Localnets()
	linksOf := map[ledger.Tag][]ledger.Localnet{}
	for _, users := range links {
		for _, tag := range users.Users() {
			linksOf[tag] = append(linksOf[tag], users)
		}
	}
	for tag, tagged := range byTag {
		record, _ := c.ledger.Load(tag)
		if record == nil || live[tag].Superseded || c.ledger.InFlight(tag) {
			continue
		}
		// The rules of a running container outrank its record, which may be from the backup too.
		var ruled []ledger.Claim
		if live[tag].Running {
			ruled = live[tag].Ruled
		}
		wanted := map[ledger.Claim]bool{}
		for _, claim := range slices.Concat(claimsOf(tag, record.Firewalls()...), ruled) {
			wanted[claim] = true
		}
		for _, claim := range tagged.Claims {
			if !wanted[claim] {
				c.release(tag, claim)
			}
		}
		for _, users := range linksOf[tag] {
			if !slices.ContainsFunc(record.Firewalls(), func(part ledger.Firewall) bool { return part.Localnet() == users.Link }) &&
				!slices.ContainsFunc(ruled, isPortClaim) {
				err = errors.Join(err, users.Drop(tag))
			}
		}
	}
	return errors.Join(err, linksErr)
}

func isPortClaim(claim ledger.Claim) bool {
	_, isPort := claim.Span()
	return isPort
}

// container tells containers apart. It is empty for the zero value.
func (s LiveAttachment) container() string {
	if s.Record == nil {
		return string(s.Tag)
	}
	return s.Record.ContainerID
}

// tookFrom reports whether the attachment must have taken a port that the files give to another. A port passes only to
// a later sandbox, and no rule may say otherwise.
func (s LiveAttachment) tookFrom(holder LiveAttachment, port ledger.Claim) bool {
	return holder.Record != nil && s.Record.Follows(holder.Record) && !slices.Contains(holder.Ruled, port)
}

func (s LiveAttachment) finishedParts() (parts []ledger.Firewall) {
	for _, step := range s.Record.Steps {
		if step.Done && step.Firewall != nil {
			parts = append(parts, *step.Firewall)
		}
	}
	return parts
}

// hasItsClaims reports whether the ledger has every claim that the attachment should hold or stand by for, and counts it as
// a user of route_localnet.
func (s LiveAttachment) hasItsClaims(book *ledger.Ledger, now ledger.Epoch) bool {
	if s.Record == nil {
		return len(s.Ruled) == 0 && !s.Superseded
	}
	// A port may have passed to another attachment. Only the notes of the record's own epoch can say that it has not.
	noted := s.Record.Epoch.ID == now.ID && s.Record.Saved != 0
	known := map[ledger.Claim]bool{}
	for _, claim := range slices.Concat(s.Claims, book.Yielded(s.Tag)) {
		known[claim] = true
	}
	for _, claim := range claimsOf(s.Tag, s.finishedParts()...) {
		if _, isPort := claim.Span(); !known[claim] && (!isPort || noted) {
			return false
		}
	}
	return !slices.ContainsFunc(s.finishedParts(), func(part ledger.Firewall) bool {
		return part.Localnet() != "" && !book.Localnet(part.Localnet()).Has(s.Tag)
	})
}

// reclaimFor takes the claims that a record asks for and that no rule shows, as after a flush of some or all rules. It
// leaves the ports that the attachment has lost to another.
func (c *claims) reclaimFor(one LiveAttachment, live map[ledger.Tag]LiveAttachment) (err error) {
	yielded := c.ledger.Yielded(one.Tag)
	for _, part := range one.finishedParts() {
		for _, claim := range claimsOf(one.Tag, part) {
			holders := c.holders(claim)
			_, isPort := claim.Span()
			var first LiveAttachment
			if len(holders) > 0 {
				first = live[holders[0]]
			}
			switch {
			case slices.Contains(holders, one.Tag), slices.Contains(yielded, claim):
			case first.Tag == "":
				c.set(claim, append([]ledger.Tag{one.Tag}, holders...))
			case !isPort || first.container() == one.container():
				c.set(claim, append(holders, one.Tag))
			case one.tookFrom(first, claim):
				c.set(claim, []ledger.Tag{one.Tag})
			}
		}
		if users := c.ledger.Localnet(part.Localnet()); users.Link != "" && !users.Has(one.Tag) {
			err = errors.Join(err, users.Join(one.Tag))
		}
	}
	return err
}

// rejoinLocalnet lists an attachment that has no record as a user of route_localnet on the link to its published ports,
// provided that this link has the localnet filter.
func (f *Firewall) rejoinLocalnet(one LiveAttachment, routes *link.RouteCache) error {
	for _, addr := range one.Addresses() {
		if toward := routes.Toward(addr); addr.Is4() && toward != nil && slices.Contains(one.Ruled, ledger.Published.Claim(addr)) {
			if filter, _ := shape.FindLocalnetFilter(toward.Attrs().Name); filter != nil {
				return f.Ledger.Localnet(filter.Link).Join(one.Tag)
			}
		}
	}
	return nil
}

// noteLocalnetFilters recovers two facts from each link's filter that the ledger has lost: that the filter is there, and
// whether it was Cleat that turned route_localnet on.
func (f *Firewall) noteLocalnetFilters(lost bool) error {
	if !lost {
		return nil
	}
	links, err := f.Ledger.Localnets()
	for _, users := range links {
		if filter, _ := shape.FindLocalnetFilter(users.Link); filter != nil && !users.Filtered() && len(users.Users()) > 0 {
			if err = errors.Join(err, users.NoteFiltered()); filter.Raised {
				err = errors.Join(err, users.NoteRaised())
			}
		}
	}
	return err
}

// Purge removes the claims and rules of attachments that have no readable record, by their tags.
func (f *Firewall) Purge(byTag map[ledger.Tag]*Tagged) error {
	return f.change(quickCheck, nil, func(s *session, _ bool) error {
		links, err := f.Ledger.Localnets()
		s.purged = byTag
		for tag, tagged := range byTag {
			for _, claim := range tagged.Claims {
				s.claims.release(tag, claim)
			}
			for _, users := range links {
				if users.Has(tag) {
					err = errors.Join(err, ledger.UnlessReadOnly(s.leaveLocalnet(tag, users)))
				}
			}
			f.flows.leavingClaims(slices.Concat(tagged.Claims, tagged.Ruled))
		}
		if err != nil {
			return err
		}
		err = s.rebuild(nil, "")
		// The conntrack entries go now, because a later try could not find them once the claims are gone.
		f.FlushFlows()
		return err
	})
}
