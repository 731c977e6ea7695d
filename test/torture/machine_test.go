package torture

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// machine is a host, with the faults that can happen to it.
type machine struct {
	*nettest.Host
	t       nettest.TB
	outside *nettest.Container
	agent   *nettest.Agent
	// backend has the host's own rules, and drops says that they drop forwarded traffic.
	backend mode
	drops   bool
	// covered says that the disk is read-only.
	covered bool
	// These say that the host has ever lost its ledger, and that this history has run the reference plugins.
	lostLedger, ranReference bool
	// ending has the function that waits for each namespace between letGo and end.
	ending sync.Map
	// probes counts those that were sent.
	probes int
	// flows counts the times that the standing UDP flows were begun anew.
	flows int
}

func newMachine(t nettest.TB) *machine {
	m := &machine{Host: nettest.NewHost(t, nettest.Plugins), t: t, backend: nft}
	m.Must(func() error {
		err := errors.Join(os.Mkdir(confDir, 0o755), os.Mkdir(stateDir, 0o755))
		for name, network := range networks {
			err = errors.Join(err, os.WriteFile(filepath.Join(confDir, name+".conflist"), []byte(network.config), 0o644))
		}
		return err
	})
	m.installThirdParty()
	m.boot()
	return m
}

const roomyDisk = "size=32m,nr_inodes=10000"

// boot puts the state on a file system whose size can change, which reboot carries over.
func (m *machine) boot() {
	m.outside = m.Uplink()
	m.outside.Sh("ip addr add %s dev eth0", lanNeighbour)
	m.outside.Serve("outside", 80)
	m.Sh(`mount -t tmpfs -o %s disk %s
		if [ -d /var/lib/saved ]; then cp -a /var/lib/saved/. %[2]s; rm -r /var/lib/saved; fi
		# A closed UDP port then says so at once.
		echo 0 >/proc/sys/net/ipv4/icmp_ratelimit; echo 0 >/proc/sys/net/ipv6/icmp/ratelimit`, roomyDisk, stateDir)
	m.flush(tables)
}

func (m *machine) reboot(how nettest.Corruption) {
	m.setReadOnly(false)
	hadAgent := m.agent != nil
	if hadAgent {
		m.agent.Kill()
		m.agent = nil
	}
	if how != "" {
		m.Corrupt(how, stateDir)
		m.ageLeases()
	}
	m.Sh("cp -a %s /var/lib/saved", stateDir)
	m.Reboot()
	if m.boot(); hadAgent {
		m.setAgent(start)
	}
}

// flush removes everybody's rules. A reload of every table brings back the host's own.
func (m *machine) flush(how mode) {
	if how == chains {
		m.Sh(`nft flush table inet cleat 2>/dev/null || true
			for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
				printf '*filter\n-F\nCOMMIT\n' | $tool-restore -w -n
			done
			iptables-legacy -w -t nat -F; ip6tables-legacy -w -t nat -F`)
		return
	}
	m.Sh(`nft flush ruleset
		for tool in iptables-legacy ip6tables-legacy; do printf '*%%s\nCOMMIT\n' filter nat mangle raw | $tool-restore -w; done`)
	m.switchTo(m.backend, m.drops)
}

// switchTo moves the host's own rules, the kubelet's hint and FORWARD's policy, and touches no others.
func (m *machine) switchTo(backend mode, drops bool) {
	m.backend, m.drops = backend, drops
	var script strings.Builder
	for _, each := range []mode{nft, legacy} {
		policy, hint := "ACCEPT", `-X KUBE-IPTABLES-HINT\n`
		if each == backend {
			if hint = ""; drops {
				policy = "DROP"
			}
		}
		filter := fmt.Sprintf(`*filter\n:FORWARD %s [0:0]\nCOMMIT\n`, policy)
		fmt.Fprintf(&script, `printf '%s*mangle\n:KUBE-IPTABLES-HINT - [0:0]\n%sCOMMIT\n' | iptables-%s-restore -w -n
			printf '%[1]s' | ip6tables-%[3]s-restore -w -n
			`, filter, hint, each)
	}
	m.Sh("%s", &script)
}

func (m *machine) setAgent(how mode) {
	switch {
	case m.agent == nil:
	case how == start:
		return
	case how == crash:
		m.agent.Kill()
	case m.agent.Stop() != 0:
		m.t.Fatalf("the agent did not stop cleanly:\n%s", m.agent.Log())
	}
	if m.agent = nil; how != stop {
		m.agent = m.StartAgent("--standalone", "--iptables-resync=1", "--cni-conf-dir="+confDir, "--cri-socket=/run/no-runtime.sock").Await()
	}
}

func (m *machine) cleat(args ...string) error {
	out, err := m.Try(strings.Join(slices.Concat([]string{"exec", filepath.Join(m.BinDir, "cleat")}, args), " "))
	if err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

// letGo drops every hold on namespaces, as a runtime that crashes does, whatever calls are in flight.
func (m *machine) letGo(spaces []*nettest.Container) {
	for _, space := range spaces {
		if _, begun := m.ending.Load(space); !begun {
			m.ending.Store(space, m.LetGo(space))
		}
	}
}

// end lets go of namespaces, if that has not been done, and waits until the kernel has ended them.
func (m *machine) end(spaces []*nettest.Container) {
	m.letGo(spaces)
	for _, space := range spaces {
		await, _ := m.ending.LoadAndDelete(space)
		await.(func())()
	}
}
