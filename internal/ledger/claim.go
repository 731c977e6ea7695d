package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"strings"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Claim says who holds something that the firewall keys its rules by: a host port, a range of them, or a container's
// address. The kernel deletes such a rule by its key alone, so only the claim keeps the removal of an old holder from
// deleting a new holder's rule.
//
// A claim is a symbolic link whose target lists its holders, so no crash can leave half of one. The first holder's
// rules are in force, and any others stand by. Changing a claim needs the firewall's lock.
type Claim string

const (
	claimsDir = "claims"
	// Claims on one host address, and on ranges, have a directory of their own. A claim that overlaps them cannot look
	// them up by name, and so lists it.
	boundDir = "bound"
)

// Use is a reason for an address to be in the firewall.
type Use string

// The uses.
const (
	Masqueraded Use = "masquerade"
	Published   Use = "publish"
	Forwarded   Use = "forward"
)

// Claim returns the claim on this use of a container's address.
func (u Use) Claim(addr netip.Addr) Claim { return Claim(string(u) + "-" + addr.String()) }

// Address returns the container's address that the claim is on, if it is such a claim.
func (c Claim) Address() (netip.Addr, bool) {
	_, text, _ := strings.Cut(string(c), "-")
	addr, err := netip.ParseAddr(text)
	return addr, err == nil
}

// IsolationClaim returns the claim that keeps an attachment's Isolation in force.
func (t Tag) IsolationClaim() Claim { return Claim("isolate-" + t) }

// Claim returns the claim on the mapping's host ports.
func (m Mapping) Claim() Claim { return m.Span().Claim() }

// Claim returns the claim on exactly these ports.
func (s Span) Claim() Claim {
	name := fmt.Sprintf("%s-%s-%s", s.Protocol, s.Ports(), s.HostIP)
	if s.HostIP.IsUnspecified() && s.First == s.Last {
		return Claim(name)
	}
	return Claim(path.Join(boundDir, name))
}

// Span returns the host ports that the claim is on, if it is such a claim.
func (c Claim) Span() (span Span, ok bool) {
	protocol, rest, _ := strings.Cut(path.Base(string(c)), "-")
	cut := strings.LastIndexByte(rest, '-')
	if span.Protocol = Protocol(protocol); cut < 0 || span.Protocol.Number() == 0 {
		return span, false
	}
	span.First, span.Last, ok = ParsePorts(rest[:cut])
	span.HostIP, _ = netip.ParseAddr(rest[cut+1:])
	return span, ok && span.HostIP.IsValid()
}

// Wildcard returns the span on all addresses of its family.
func (s Span) Wildcard() Span {
	s.HostIP = kernel.FamilyOf(s.HostIP).Any()
	return s
}

// Holders returns a claim's holders, if any.
func (l *Ledger) Holders(claim Claim) ([]Tag, error) {
	target, err := os.Readlink(l.path(claimsDir, string(claim)))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, cni.IOFailure.Errorf("read a claim: %w", err)
	}
	var holders []Tag
	for text := range strings.SplitSeq(target, ",") {
		if tag, ok := ParseTag(text); ok {
			holders = append(holders, tag)
		}
	}
	return holders, nil
}

// SetHolders replaces a claim's holders. With none, the claim goes.
func (l *Ledger) SetHolders(claim Claim, holders []Tag) error {
	link := l.path(claimsDir, string(claim))
	var target strings.Builder
	for _, tag := range holders {
		target.WriteString("," + string(tag))
	}
	var err error
	if len(holders) == 0 {
		err = remove(link)
	} else {
		err = l.replaceLink(link, target.String()[1:])
	}
	if err != nil {
		return cni.IOFailure.Errorf("write a claim (%s must be writable and have room): %w", l.StateDir, err)
	}
	return nil
}

func (l *Ledger) replaceLink(link, target string) error {
	err := inDirectory(link, func() error { return os.Symlink(target, link) })
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	return atomicfile.Replace(link, atomicfile.Options{Temp: l.path(claimDraft)}, func(temp string) error {
		return errors.Join(remove(temp), os.Symlink(target, temp))
	})
}

// A record goes on listing a port that has passed to another attachment. So RunDir has a note of such ports, which
// keeps an import from giving them back after the claims have been lost.

func yieldedCache(tag Tag) string { return "yielded-" + string(tag) }

// Yielded returns the claims on ports that an attachment has lost to another.
func (l *Ledger) Yielded(tag Tag) (claims []Claim) {
	l.LoadCache(yieldedCache(tag), &claims)
	return claims
}

// NoteYielded adds to those claims, if it can. The caller holds the firewall's lock.
func (l *Ledger) NoteYielded(tag Tag, claims []Claim) {
	l.StoreCache(yieldedCache(tag), append(l.Yielded(tag), claims...))
}

// ForgetYielded drops the note, when the attachment asks for its ports anew or is deleted.
func (l *Ledger) ForgetYielded(tag Tag) { _ = l.DropCache(yieldedCache(tag)) }

// BoundClaims lists the claims on ports of one host address, and on ranges.
func (l *Ledger) BoundClaims() ([]Claim, error) { return l.claimsIn(boundDir) }

// Claims lists every claim.
func (l *Ledger) Claims() ([]Claim, error) {
	bound, err := l.BoundClaims()
	if err != nil {
		return nil, err
	}
	others, err := l.claimsIn("")
	return append(bound, others...), err
}

func (l *Ledger) claimsIn(dir string) ([]Claim, error) {
	names, err := list(l.path(claimsDir, dir))
	var claims []Claim
	for _, name := range names {
		if name != boundDir {
			claims = append(claims, Claim(path.Join(dir, name)))
		}
	}
	return claims, err
}

// UsedFirewall reports whether any attachment, or the agent, ever asked for a rule.
func (l *Ledger) UsedFirewall() bool { return exists(l.path(claimsDir)) || l.hasNode() }

// DropClaimDraft removes what a call killed in SetHolders may have left. It needs the firewall's lock.
func (l *Ledger) DropClaimDraft() error {
	if err := remove(l.path(claimDraft)); err != nil {
		return cni.IOFailure.Errorf("remove the draft of a claim: %w", err)
	}
	return nil
}
