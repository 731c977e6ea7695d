//go:build linux

package agentapi

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/ledger"
)

// OverlaySocket returns where the agent of one overlay answers. Only one of a host's agents answers at SocketPath too.
func OverlaySocket(runDir string, slot ledger.Slot) string {
	return filepath.Join(runDir, fmt.Sprintf("overlay-%d.sock", slot))
}

// AskOverlay is Ask for the agent of one overlay.
func AskOverlay[T any](runDir string, slot ledger.Slot, op Op, timeout time.Duration) (T, error) {
	return askAt[T](OverlaySocket(runDir, slot), op, nil, timeout)
}

// AllPeers lists the nodes of each overlay whose agent answers. It returns them even together with the errors of other overlays.
func AllPeers(book *ledger.Ledger, timeout time.Duration) (all []Peer, err error) {
	installed, asked := book.InstalledOverlays(), false
	for slot := range ledger.Slots {
		name := ""
		for _, one := range installed {
			if one.Slot == slot && len(installed) > 1 {
				name = one.SubnetFile
			}
		}
		peers, askErr := AskOverlay[[]Peer](book.RunDir, slot, ListPeers, timeout)
		if name == "" && errors.Is(askErr, ErrNoAgent) {
			continue
		} else if name != "" && askErr != nil {
			askErr = fmt.Errorf("the overlay of %s: %w", name, askErr)
		}
		for _, peer := range peers {
			peer.Overlay = name
			all = append(all, peer)
		}
		asked, err = true, errors.Join(err, askErr)
	}
	if !asked {
		return Ask[[]Peer](book.RunDir, ListPeers, nil, timeout)
	}
	return all, err
}

// Sessions asks the agent of the host's Calico network for its BGP sessions. A host with no such network has none.
func Sessions(book *ledger.Ledger, timeout time.Duration) ([]Session, error) {
	for slot := range ledger.Slots {
		if node, _ := book.LocalNode(slot); node != nil && node.Calico != nil {
			return AskOverlay[[]Session](book.RunDir, slot, ListSessions, timeout)
		}
	}
	return nil, nil
}
