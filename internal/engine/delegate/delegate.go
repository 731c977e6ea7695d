// Package delegate calls third-party CNI plugins.
package delegate

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// ErrNotFound means that CNI_PATH has no such plugin.
var ErrNotFound = errors.New("no such plugin")

// Find returns the file of a plugin on a CNI_PATH.
func Find(plugin, cniPath string) (string, error) {
	path, found := program.Find(plugin, filepath.SplitList(cniPath)...)
	if !found {
		return "", fmt.Errorf("%w: %q is not in CNI_PATH %q; install it there", ErrNotFound, plugin, cniPath)
	}
	return path, nil
}

// IsSelf reports whether path holds the running program, or a copy of it.
func IsSelf(path string) bool {
	own, ownSize, ownErr := firstPage("/proc/self/exe")
	other, otherSize, otherErr := firstPage(path)
	return ownErr == nil && otherErr == nil && ownSize == otherSize && bytes.Equal(own, other)
}

// IsCleat reports whether path is one of Cleat's plugins. During an upgrade that may be another release than the running one.
func IsCleat(path string) bool {
	target, _ := os.Readlink(path)
	return target == "cleat" || IsSelf(path)
}

// firstPage is enough to tell Go programs apart: it holds the build ID, a hash of the whole.
func firstPage(path string) (page []byte, size int64, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	page = make([]byte, 4096)
	if _, err := io.ReadFull(file, page); err != nil {
		return nil, 0, err
	}
	size, err = file.Seek(0, io.SeekEnd)
	return page, size, err
}

// Replug is a verb of Cleat's own. The agent repeats a recorded ADD with it when the pod's annotation has changed.
const Replug = "CLEAT_REPLUG"

// Call is one verb for a third-party plugin.
type Call struct {
	ledger.Delegate
	Verb    string
	Key     ledger.Key
	Netns   string
	Timeout time.Duration
	// Unlocked says that the caller does not hold the attachment.
	Unlocked bool
}

// withinVariable tells a plugin of Cleat's that a third party has run it on behalf of another, which holds the attachment's lock.
const withinVariable = "CLEAT_WITHIN"

func (c Call) within() string {
	if c.Unlocked {
		return ""
	}
	return string(c.Key.Tag())
}

// Within reports whether this process runs below a call about the attachment.
func Within(tag ledger.Tag) bool { return os.Getenv(withinVariable) == string(tag) }

// Quote comes before a plugin's own words in an error.
const Quote = ", failed with: "

// RefusedError is a plugin's own answer that it failed, as opposed to its death.
type RefusedError struct{ Answer types.Error }

func (e *RefusedError) Error() string { return e.Answer.Error() }

// SameRefusal reports whether a plugin has refused two calls in the same words.
func SameRefusal(first, second error) bool {
	a, _ := errors.AsType[*RefusedError](first)
	b, _ := errors.AsType[*RefusedError](second)
	return a != nil && b != nil && a.Answer == b.Answer
}

// Run makes the call and returns the plugin's output. An error keeps the plugin's code.
func (c Call) Run() ([]byte, error) {
	path, err := Find(c.Type, c.Path)
	if err != nil {
		return nil, err
	}
	out, err := program.Command{
		Path:  path,
		Stdin: c.Config,
		Env: []string{
			"CNI_COMMAND=" + c.Verb, "CNI_CONTAINERID=" + c.Key.ContainerID, "CNI_IFNAME=" + c.Key.IfName,
			"CNI_NETNS=" + c.Netns, "CNI_ARGS=" + c.Args, "CNI_PATH=" + c.Path, withinVariable + "=" + c.within(),
		},
		Timeout: c.Timeout,
	}.Run()
	if err == nil {
		return out, nil
	}
	code := cni.Internal
	if refusal := new(RefusedError); json.Unmarshal(out, &refusal.Answer) == nil && refusal.Answer.Msg != "" {
		err = refusal
		if refusal.Answer.Code != 0 {
			code = cni.Code(refusal.Answer.Code)
		}
	}
	return nil, code.Errorf("plugin %s, on %s%s%w", c.Type, c.Verb, Quote, err)
}
