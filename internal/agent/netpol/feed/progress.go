package feed

import (
	"maps"
	"strconv"

	"github.com/cleatnet/cleat/internal/policy"
)

// progress is how far the watch of one kind has come, and which objects were read directly at a newer version.
// It keeps the watch and the direct reads from undoing each other.
type progress struct {
	listed bool
	seen   uint64
	// ahead has what was read directly: a pod, a namespace, or all a namespace's policies.
	ahead map[string]directRead
}

type directRead struct {
	version uint64
	// apply puts what was read into a cluster.
	apply func(*policy.Cluster)
	// beforeList says that a list has begun since the read.
	beforeList bool
}

// versionOf returns zero if the server's versions are not numbers. Direct reads are then ignored, and only the watch counts.
func versionOf(text string) uint64 {
	version, _ := strconv.ParseUint(text, 10, 64)
	return version
}

// advance records the watch's version, and forgets the direct reads that the watch has caught up with.
func (p *progress) advance(version uint64) {
	p.seen = version
	maps.DeleteFunc(p.ahead, func(_ string, r directRead) bool { return r.version <= version })
}

// acceptsEvent advances to an event's version, and reports whether the event is newer than any direct read of its key.
func (p *progress) acceptsEvent(key string, version uint64) bool {
	r, overtaken := p.ahead[key]
	p.advance(version)
	return !overtaken || version > r.version
}

// versions are the newest that the watch and the direct reads have brought for one key.
type versions struct{ seen, read uint64 }

func (p *progress) versions(key string) versions { return versions{p.seen, p.ahead[key].version} }

// acceptsRead reports whether a direct read is newer than the events and the other reads, and if so keeps it.
// What was known before the read began never counts as newer, because the versions of a restored server go back.
func (p *progress) acceptsRead(key string, r directRead, before versions) bool {
	now := p.versions(key)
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

// endList applies again the direct reads that are newer than the list, which may come from a cache that lags.
// A list that is older than the events so far comes from a restored server, and replaces all that was read before it began.
func (p *progress) endList(c *policy.Cluster, version uint64) {
	newer, restored := map[string]directRead{}, version < p.seen
	for key, r := range p.ahead {
		if r.version > version && (!restored || !r.beforeList) {
			newer[key] = r
			r.apply(c)
		}
	}
	*p = progress{listed: true, seen: version, ahead: newer}
}
