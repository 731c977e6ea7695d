package torture

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// The third party is an IPAM: the reference host-local, behind a script that waits while the test holds a lock.
const (
	thirdPartyDir    = "/var/lib/third"
	thirdPartyScript = "#!/bin/sh\n: >" + thirdPartyDir + "/called\nflock -s " + thirdPartyDir + " true\nexec " + nettest.Reference + "/host-local\n"
)

func (m *machine) installThirdParty() {
	// A shell writes it: a file that this process has open for writing, as one of its threads forks, cannot be run.
	m.Sh("mkdir %s; cd %[1]s; cat >script <<'END'\n%sEND\nchmod +x script; ln -s script third", thirdPartyDir, thirdPartyScript)
	m.Env = []string{"CNI_PATH=" + m.BinDir + ":" + thirdPartyDir}
}

func (m *machine) setThirdParty(how mode) {
	m.Sh("cd %s; %s", thirdPartyDir, map[mode]string{missing: "rm -f third", back: "ln -sf script third"}[how])
}

// besideHungThirdParty runs a step's operations: first those that call the third party, and once it
// hangs in one of them, the others. It lets the third party go on when the others have ended.
func (p *player) besideHungThirdParty(s step, reapable bool, run func(i int)) {
	dir := filepath.Join(p.Disk, filepath.Base(thirdPartyDir))
	gate, err := os.Open(dir)
	if err == nil {
		defer gate.Close()
		err = errors.Join(unix.Flock(int(gate.Fd()), unix.LOCK_EX), os.RemoveAll(dir+"/called"))
	}
	if err != nil {
		fail("the host", "hang the third party: %v", err)
	}
	start := func(callers bool) <-chan struct{} {
		var group sync.WaitGroup
		for i, o := range s {
			if (o.Network == thirdPool.name) == callers {
				group.Go(func() { run(i) })
			}
		}
		done := make(chan struct{})
		go func() { group.Wait(); close(done) }()
		return done
	}
	callers := start(true)
	for !ended(callers, briefWait) {
		if _, err := os.Stat(dir + "/called"); err == nil {
			break
		}
	}
	others, mayWait := start(false), reapable || p.wantsThirdPartysPort(s)
	wait := timeout
	if mayWait {
		wait = 100 * briefWait
	}
	inTime := ended(others, wait)
	_ = unix.Flock(int(gate.Fd()), unix.LOCK_UN) // Closing would not do while a child that is being started has the descriptor.
	<-callers
	<-others
	if !inTime && !mayWait {
		fail("a call waits for another's third party", "for %s, in %s", wait, s)
	}
}

func ended(done <-chan struct{}, wait time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(wait):
		return false
	}
}

// mayReapThirdParty reports, before a step, whether a reaper may have cause to call the third party during it.
func (m *model) mayReapThirdParty(s step) bool {
	return slices.ContainsFunc(s, func(o op) bool {
		return o.Do == die && slices.ContainsFunc(s, func(other op) bool { return other.Name == o.Name && other.Network == thirdPool.name })
	}) || m.any(func(c *container) bool { return c.network.foreign() && !c.cleared && (!c.attached || s.has(die, c)) })
}

// wantsThirdPartysPort reports whether an ADD may have to wait for a port whose holder is in a call of the third party.
func (m *model) wantsThirdPartysPort(s step) bool {
	return slices.ContainsFunc(s, func(o op) bool {
		return o.Do == add && o.Network != thirdPool.name &&
			m.any(func(c *container) bool { return c.network.foreign() && slices.ContainsFunc(o.Ports, c.claims) })
	})
}
