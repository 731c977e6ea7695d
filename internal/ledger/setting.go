package ledger

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// Setting is a change to a link that Cleat did not make. It is recorded before it is made, and uninstalling puts it back.
type Setting struct {
	// Link and Index identify the link. The index is 0 for the settings that new links start with.
	Link  string `json:"link"`
	Index int    `json:"index"`
	Name  string `json:"name"`
	// Was is the value before Cleat's first change, and Set the value after its last.
	Was string `json:"was"`
	Set string `json:"set"`
	// Addresses are those that Cleat deleted, and Routes those that the kernel deleted with them.
	Addresses []Address `json:"addresses,omitempty"`
	Routes    []Route   `json:"routes,omitempty"`
	// Ports are those that a bridge had before Cleat first used it.
	Ports []string `json:"ports,omitempty"`
	// Epoch is when it was made. No setting outlasts a reboot.
	Epoch Epoch `json:"epoch"`
}

// Address is one of a link's addresses, as the kernel had it.
type Address struct {
	Prefix    netip.Prefix `json:"prefix"`
	Broadcast netip.Addr   `json:"broadcast,omitzero"`
	Label     string       `json:"label,omitempty"`
	Flags     int          `json:"flags,omitempty"`
	Scope     int          `json:"scope,omitempty"`
	// Expires is set for an address from a DHCP server or a router.
	Expires time.Time `json:"expires,omitzero"`
}

const settingSuffix = ".setting"

func (l *Ledger) settingPath(link, name string) string {
	sum := sha256.Sum256([]byte(link + "\x00" + name))
	return l.path(sharedDir, fmt.Sprintf("%x%s", sum[:tagBytes], settingSuffix))
}

// now returns the current epoch, or one that would begin now.
func (l *Ledger) now() Epoch {
	if epoch, begun := l.Epoch(); begun {
		return epoch
	}
	host, _ := kernel.OwnIdentity() // Without it, the boot's ID still tells a reboot.
	return NewEpoch(host)
}

// SaveSetting records a change in place of any earlier one to that setting. The caller holds LockSettings.
func (l *Ledger) SaveSetting(setting Setting) error {
	setting.Epoch = l.now()
	data, _ := json.Marshal(setting) // Nothing in it can fail to encode.
	options := atomicfile.Options{Temp: l.path(sharedDir, "draft"), Exchange: true}
	if err := replaceFile(l.settingPath(setting.Link, setting.Name), data, options); err != nil {
		return cni.IOFailure.Errorf("record %s of %s before changing it: %w", setting.Name, setting.Link, err)
	}
	return nil
}

func (l *Ledger) readSetting(path string) (setting Setting, current bool) {
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &setting) != nil || l.now().RebootedSince(setting.Epoch) {
		return Setting{}, false
	}
	return setting, true
}

// Setting returns this boot's change to a setting of the link with that name and index.
func (l *Ledger) Setting(link string, index int, name string) (Setting, bool) {
	if setting, current := l.LastSetting(link, name); current && setting.Index == index {
		return setting, true
	}
	return Setting{}, false
}

// LastSetting is Setting for the last link of that name, which may be gone.
func (l *Ledger) LastSetting(link, name string) (Setting, bool) {
	return l.readSetting(l.settingPath(link, name))
}

// Settings returns this boot's changes, by link and name.
func (l *Ledger) Settings() (all []Setting, _ error) {
	err := l.eachSetting(func(path string) error {
		if setting, current := l.readSetting(path); current {
			all = append(all, setting)
		}
		return nil
	})
	slices.SortFunc(all, func(a, b Setting) int { return cmp.Or(cmp.Compare(a.Link, b.Link), cmp.Compare(a.Name, b.Name)) })
	return all, err
}

// PruneSettings forgets the changes of earlier boots. The caller holds LockSettings.
func (l *Ledger) PruneSettings() error {
	return l.eachSetting(func(path string) error {
		if _, current := l.readSetting(path); current {
			return nil
		}
		return remove(path)
	})
}

func (l *Ledger) eachSetting(visit func(path string) error) error {
	names, err := list(l.path(sharedDir))
	for _, name := range names {
		if err == nil && strings.HasSuffix(name, settingSuffix) {
			err = visit(l.path(sharedDir, name))
		}
	}
	return err
}

// ForgetSetting drops the record of a change, once the setting has been put back or left to another program.
func (l *Ledger) ForgetSetting(setting Setting) error {
	return remove(l.settingPath(setting.Link, setting.Name))
}
