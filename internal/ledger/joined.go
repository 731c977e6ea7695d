package ledger

import (
	"encoding/json"
	"os"

	"github.com/cleatnet/cleat/internal/kernel"
)

const joinedFile = "joined"

// Joined reports whether an agent has put a cluster's rules in force since the host
// booted. Unlike the Node that describes them, this outlasts a deleted RunDir.
func (l *Ledger) Joined() bool {
	var then Epoch
	if data, err := os.ReadFile(l.path(joinedFile)); err != nil || json.Unmarshal(data, &then) != nil {
		return false
	}
	host, err := kernel.OwnIdentity()
	return err == nil && !NewEpoch(host).RebootedSince(then)
}

// SetJoined changes that, if it can. The caller holds the firewall's lock.
func (l *Ledger) SetJoined(joined bool) {
	path := l.path(joinedFile)
	if !joined {
		_ = remove(path)
	} else if host, err := kernel.OwnIdentity(); err == nil && !l.Joined() {
		data, _ := json.Marshal(NewEpoch(host)) // Nothing in it can fail to encode.
		_ = inDirectory(path, func() error { return os.WriteFile(path, data, 0o600) })
	}
}
