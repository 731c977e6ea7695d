package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
)

// Claim says who holds something that the firewall keys its rules by: a host
// port, or a container's address. The kernel deletes such a rule by its key
// alone, so only the claim keeps an old holder's removal from hitting a new one.
//
// A claim is a symbolic link whose target lists its holders, which no crash can
// tear. The first holder's rules are in force; any others stand by. Changing
// one needs the firewall's lock.
type Claim string

const (
	claimsDir = "claims"
	// Claims on one host address lie apart, so that a wildcard finds its rivals quickly.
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

// Claim returns the claim on the mapping's host port.
func (m Mapping) Claim() Claim {
	name := fmt.Sprintf("%s-%d-%s", m.Protocol, m.HostPort, m.HostIP)
	if m.HostIP.IsUnspecified() {
		return Claim(name)
	}
	return Claim(path.Join(boundDir, name))
}

// Wildcard returns the claim that covers c's port on all addresses of its
// family. It is c itself unless c is bound to one address.
func (c Claim) Wildcard() Claim {
	name, bound := strings.CutPrefix(string(c), boundDir+"/")
	if !bound {
		return c
	}
	cut := strings.LastIndexByte(name, '-') + 1
	if strings.Contains(name[cut:], ":") {
		return Claim(name[:cut] + "::")
	}
	return Claim(name[:cut] + "0.0.0.0")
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
	draft := l.path("claim" + draftSuffix)
	if err := errors.Join(remove(draft), os.Symlink(target, draft)); err != nil {
		return err
	}
	return os.Rename(draft, link)
}

// BoundClaims lists the claims on ports of one host address.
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
func (l *Ledger) UsedFirewall() bool { return exists(l.path(claimsDir)) || exists(l.nodePath()) }
