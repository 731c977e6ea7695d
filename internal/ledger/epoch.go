package ledger

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/cleatnet/cleat/internal/base/filelock"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Epoch is one life of RunDir, which is usually one boot. The kernel's boot ID
// will not do: a caller in a container can see another one.
type Epoch struct {
	ID   string          `json:"id"`
	Host kernel.Identity `json:"host"`
	// Boot is the kernel's boot ID. Between two epochs, it tells a reboot from a wiped RunDir.
	Boot string `json:"boot,omitempty"`
	// Initial says that Host is the machine's own namespace, which only a reboot ends.
	Initial bool `json:"initial,omitempty"`
}

// RebootedSince reports whether the host of an earlier epoch has ended.
func (e Epoch) RebootedSince(earlier Epoch) bool {
	return e.ID != earlier.ID && (e.Boot != earlier.Boot || !e.Host.Matches(earlier.Host))
}

// NewEpoch returns an epoch that would begin now.
func NewEpoch(host kernel.Identity) Epoch {
	boot, _ := kernel.Sysctl("kernel/random/boot_id").Get()
	return Epoch{ID: rand.Text(), Host: host, Boot: boot, Initial: kernel.InInitialNamespace()}
}

func (l *Ledger) epochPath() string { return filepath.Join(l.RunDir, "epoch") }

// Epoch returns the current epoch, if one has begun.
func (l *Ledger) Epoch() (epoch Epoch, begun bool) {
	data, err := os.ReadFile(l.epochPath())
	if err != nil || json.Unmarshal(data, &epoch) != nil || epoch.ID == "" {
		return Epoch{}, false
	}
	return epoch, true
}

// BeginEpoch returns the current epoch, after beginning one for host if there
// is none. Of concurrent callers, exactly one is told that it came first.
func (l *Ledger) BeginEpoch(host kernel.Identity) (epoch Epoch, first bool, err error) {
	if epoch, begun := l.Epoch(); begun {
		return epoch, false, nil
	}
	defer func() {
		if err != nil {
			err = cni.IOFailure.Errorf("begin an epoch (%s must be writable; CLEAT_RUN_DIR moves it): %w", l.RunDir, err)
		}
	}()
	path := l.epochPath()
	if err := os.MkdirAll(l.RunDir, 0o700); err != nil {
		return Epoch{}, false, err
	}
	lock, err := filelock.Whole(path, 0o600)
	if err != nil {
		return Epoch{}, false, err
	}
	defer lock.Release()
	if epoch, begun := l.Epoch(); begun {
		return epoch, false, nil
	}
	epoch = NewEpoch(host)
	data, err := json.Marshal(epoch)
	if err != nil {
		return Epoch{}, false, err
	}
	return epoch, true, os.WriteFile(path, data, 0o600)
}

// AllocateNamespaceID returns a namespace ID that no other call of this epoch has been given.
func (l *Ledger) AllocateNamespaceID() kernel.NamespaceID {
	const cache = "last-namespace-id"
	last := kernel.NoID
	lock, err := filelock.Whole(l.cachePath(cache), 0o600)
	if err != nil {
		return last.Next()
	}
	defer lock.Release()
	l.LoadCache(cache, &last)
	next := last.Next()
	l.StoreCache(cache, next)
	// A count that cannot be stored, as on a read-only disk, would give the same ID for ever.
	if l.LoadCache(cache, &last); last != next {
		return kernel.NoID.Next()
	}
	return next
}

// NextFew returns the next count attachments in a rotation through the ledger, but never except.
func (l *Ledger) NextFew(count int, except Tag) ([]Tag, error) {
	tags, err := l.Tags()
	tags = slices.DeleteFunc(tags, func(tag Tag) bool { return tag == except })
	if err != nil || len(tags) <= count {
		return tags, err
	}
	// The cursor is only a hint: losing it, or racing for it, repeats some work.
	var next Tag
	l.LoadCache("cursor", &next)
	start, _ := slices.BinarySearch(tags, next)
	tags = append(tags, tags[:count+1]...)[start:]
	l.StoreCache("cursor", tags[count])
	return tags[:count], nil
}
