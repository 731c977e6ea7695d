package adopt

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Pod returns what the runtime's own cache says of a container, if anything.
func Pod(containerID string) (pod ledger.Pod) {
	const cache = "/var/lib/cni/results"
	files, _ := os.ReadDir(cache)
	for _, file := range files {
		if containerID == "" || !strings.Contains(file.Name(), "-"+containerID+"-") {
			continue
		}
		var entry struct {
			ContainerID string
			CNIArgs     [][2]string
		}
		data, _ := os.ReadFile(filepath.Join(cache, file.Name()))
		if json.Unmarshal(data, &entry) != nil || entry.ContainerID != containerID {
			continue
		}
		fields := map[string]*string{"K8S_POD_NAMESPACE": &pod.Namespace, "K8S_POD_NAME": &pod.Name, "K8S_POD_UID": &pod.UID}
		for _, arg := range entry.CNIArgs {
			if field := fields[arg[0]]; field != nil {
				*field = arg[1]
			}
		}
	}
	return pod
}

// Adding lists the containers that some plugin is running ADD for. complete is
// false where this process cannot see all others.
func Adding() (containerIDs []string, complete bool) {
	// The first PID namespace has a fixed inode.
	const hostPIDs = 0xeffffffc
	var stat unix.Stat_t
	complete = unix.Stat("/proc/self/ns/pid", &stat) == nil && stat.Ino == hostPIDs
	paths, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if complete = complete && !os.IsPermission(err); !bytes.Contains(data, []byte("CNI_COMMAND=ADD\x00")) {
			continue
		}
		variables := strings.Split(string(data), "\x00")
		if i := slices.IndexFunc(variables, func(v string) bool { return strings.HasPrefix(v, "CNI_CONTAINERID=") }); i >= 0 {
			containerIDs = append(containerIDs, strings.TrimPrefix(variables[i], "CNI_CONTAINERID="))
		}
	}
	return containerIDs, complete
}
