package attach

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

// spoofCheckOf returns the port whose frames are checked, if any, and the MAC address that they must come from. A
// tuning step may have changed that address.
func spoofCheckOf(record *ledger.Record) (port, mac string) {
	for _, step := range record.Steps {
		if step.Veth != nil && step.Veth.SpoofCheck {
			port, mac = step.Veth.Host.Name, step.Veth.MAC
		} else if step.Tuning != nil && port != "" {
			mac = cmp.Or(step.Tuning.Wanted.MAC, mac)
		}
	}
	return port, mac
}

func (e *Engine) addSpoofCheck(record *ledger.Record) error {
	if port, mac := spoofCheckOf(record); port != "" {
		return e.setSpoofCheck(port, mac)
	}
	return nil
}

// updateSpoofCheck changes or removes the MAC spoof check to match the steps that a removal leaves.
func (l *locked) updateSpoofCheck(remaining *ledger.Record) error {
	port, before := spoofCheckOf(l.record)
	if _, after := spoofCheckOf(remaining); after != before {
		return l.setSpoofCheck(port, after)
	}
	return nil
}

// setSpoofCheck lets a port pass only frames from one MAC address. With an empty address it stops checking the port.
func (e *Engine) setSpoofCheck(port, text string) error {
	lock, err := e.Ledger.LockFirewall()
	if err != nil {
		return err
	}
	var conn nft.Conn
	defer conn.Close()
	defer lock.Release()
	mac, _ := net.ParseMAC(text)
	return conn.AddSpoofCheck(port, mac, e.portIsGone())
}

// removeStaleSpoofChecks removes the checks of ports that are gone. A lost record or a saved ruleset leaves those
// behind.
func (e *Engine) removeStaleSpoofChecks() error {
	if view, err := e.Firewall.View(); err != nil || view.NFT.Tables[nft.Spoof] == nil {
		return err
	}
	return e.setSpoofCheck("", "")
}

// portIsGone returns a function that reports whether a port has neither a link nor a readable record. The record
// counts because a port is recorded first, then checked, and only then made.
func (e *Engine) portIsGone() func(port string) bool {
	recorded := sync.OnceValues(func() (map[string]bool, error) {
		entries, err := e.Ledger.All()
		ports := map[string]bool{}
		for _, entry := range entries {
			ports[link.NewVeth(entry.Tag).Name] = !isCorrupt(entry.Err)
		}
		return ports, err
	})
	return func(port string) bool {
		if link.Exists(port) {
			return false
		}
		ports, err := recorded()
		return err == nil && !ports[port]
	}
}

// removeSpoofChecks deletes the table of checks. It is still there only if some port has lost its record.
func removeSpoofChecks() error {
	var conn nft.Conn
	defer conn.Close()
	if err := conn.DeleteTable(nft.Spoof); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (s *hostSnapshot) checkSpoofCheck(record *ledger.Record) error {
	port, text := spoofCheckOf(record)
	if port == "" {
		return nil
	}
	mac, _ := net.ParseMAC(text)
	if spoofChecks, err := s.spoofChecks(); err != nil || spoofChecks.Has(port, mac) {
		return err
	}
	return fmt.Errorf("%s passes frames from other addresses than %s", port, mac)
}

func (r *repairer) repairSpoofCheck(record *ledger.Record, _ ledger.Parts) error {
	if r.host.checkSpoofCheck(record) == nil {
		return nil
	}
	seen, err := r.host.spoofChecks()
	if err != nil {
		return err
	}
	lock, err := r.Ledger.LockFirewall()
	if err != nil {
		return err
	}
	defer lock.Release()
	port, text := spoofCheckOf(record)
	mac, _ := net.ParseMAC(text)
	return r.rules.RestoreSpoofCheck(seen, port, mac)
}
