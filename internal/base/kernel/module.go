package kernel

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
)

// ModuleLoaded is false only where a question about a module's objects would make the kernel load it.
func ModuleLoaded(name string) bool {
	if _, err := os.Stat("/sys/module/" + name); !errors.Is(err, fs.ErrNotExist) {
		return true
	}
	if _, err := os.Stat("/sys/module"); err != nil {
		return true
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	builtin, err := os.ReadFile("/lib/modules/" + string(bytes.TrimSpace(release)) + "/modules.builtin")
	return err != nil || bytes.Contains(builtin, []byte("/"+name+".ko"))
}
