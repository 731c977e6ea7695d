package doctor

import (
	"fmt"
	"strconv"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// conntrack reports a conntrack table that is nearly full. Every masqueraded connection and every connection to a
// published port needs an entry in it.
func (d *doctor) conntrack() {
	const topic, limit = "conntrack", kernel.Sysctl("net/netfilter/nf_conntrack_max")
	read := func(sysctl kernel.Sysctl) int {
		text, _ := sysctl.Get() // It is missing until the module is loaded.
		value, _ := strconv.Atoi(text)
		return value
	}
	used, size := read("net/netfilter/nf_conntrack_count"), read(limit)
	fix := fmt.Sprintf("run `sysctl -w %s=%d`, and keep that in /etc/sysctl.d; `conntrack -L` shows what fills it",
		limit, 2*max(used, size))
	switch {
	case size == 0:
	// Entries expire all the time, so a table that drops packets is seldom seen at its very limit.
	case 100*used >= 95*size:
		d.add(Problem, topic, fix,
			"the conntrack table is full, with %d of %d entries, so the kernel drops new connections", used, size)
	case 100*used >= nearlyFull*size:
		d.add(Note, topic, fix, "the conntrack table is nearly full, with %d of %d entries", used, size)
	}
}
