package feed

import (
	"maps"
	"strconv"

	"github.com/cleatnet/cleat/internal/policy"
)

// progress is how far one kind's watch has come, and where direct reads have overtaken it. Neither undoes what the other has brought.
type progress struct {
	listed bool
	seen   uint64
	// ahead has what was read directly: a pod, a namespace, or all a namespace's policies.
	ahead map[string]read
}

type read struct {
	version uint64
	// apply puts it into a cluster.
	apply func(*policy.Cluster)
	// beforeList says that a list has begun since.
	beforeList bool
}

// versionOf is zero where a server's versions are not numbers, and then only the watch counts.
func versionOf(text string) uint64 {
	version, _ := strconv.ParseUint(text, 10, 64)
	return version
}

// reach forgets the reads that the watch has caught up with.
func (p *progress) reach(version uint64) {
	p.seen = version
	maps.DeleteFunc(p.ahead, func(_ string, r read) bool { return r.version <= version })
}

// heeds reports whether an event is newer than what was read.
func (p *progress) heeds(key string, version uint64) bool {
	r, overtaken := p.ahead[key]
	p.reach(version)
	return !overtaken || version > r.version
}

// heard is the latest that the events and the reads have brought for one key.
type heard struct{ seen, read uint64 }

func (p *progress) heard(key string) heard { return heard{p.seen, p.ahead[key].version} }

// overtakes reports whether what was read is newer than the events and the other reads.
// What was heard before the read began is no newer, whatever its version: a restored server's go back.
func (p *progress) overtakes(key string, r read, before heard) bool {
	now := p.heard(key)
	newer := r.version > 0 && (now.seen == before.seen || r.version > now.seen) && (now.read == before.read || r.version > now.read)
	if newer {
		p.ahead[key] = r
	}
	return newer
}

func (p *progress) beginList() {
	for key, r := range p.ahead {
		r.beforeList = true
		p.ahead[key] = r
	}
}

// endList puts back the reads that are newer than the list, which may come from a cache that lags.
// A list that is older than the events so far is a restored server's, and outranks all that was read before it began.
func (p *progress) endList(c *policy.Cluster, version uint64) {
	newer, restored := map[string]read{}, version < p.seen
	for key, r := range p.ahead {
		if r.version > version && (!restored || !r.beforeList) {
			newer[key] = r
			r.apply(c)
		}
	}
	*p = progress{listed: true, seen: version, ahead: newer}
}
