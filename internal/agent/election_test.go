package agent

import (
	"slices"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
)

// An agent must yield to exactly those of a higher class, or two would wait for each other, or none would step back.
func TestWhoYieldsToWhom(t *testing.T) {
	overlay := func(slot ledger.Slot) *ledger.Overlay { return &ledger.Overlay{Slot: slot} }
	agents := []struct {
		name     string
		class    int
		options  Options
		snapshot Snapshot
	}{
		{"the package's agent", 0, Options{Standalone: true}, Snapshot{}},
		{"an agent on etcd", 1, Options{}, Snapshot{Overlay: overlay(0)}},
		{"another on etcd", 1, Options{}, Snapshot{Overlay: overlay(1)}},
		{"an agent on Kubernetes", 2, Options{Kubernetes: true}, Snapshot{Overlay: overlay(2)}},
		{"another on Kubernetes", 2, Options{Kubernetes: true}, Snapshot{Overlay: overlay(3)}},
		{"one that answers plugins", 3, Options{Kubernetes: true}, Snapshot{Overlay: overlay(4), AnswersPlugins: true}},
		{"a DaemonSet's standalone agent", 3, Options{Standalone: true, HostRoot: "/host"}, Snapshot{}},
		{"the uninstaller", 3, Options{Uninstall: true}, Snapshot{}},
	}
	for _, one := range agents {
		above := ranksAbove(rankOf(&one.options, &one.snapshot))
		for _, other := range agents {
			held := []ledger.AgentLock{rankOf(&other.options, &other.snapshot)}
			if other.snapshot.Overlay != nil {
				held = append(held, ledger.OverlayAgent(other.snapshot.Overlay.Slot))
			}
			yields := slices.ContainsFunc(held, func(lock ledger.AgentLock) bool { return slices.Contains(above, lock) })
			if yields != (other.class > one.class) {
				t.Errorf("%s yields to %s: %t", one.name, other.name, yields)
			}
		}
	}
}
