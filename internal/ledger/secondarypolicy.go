package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni"
)

const noSecondaryPolicyFile, podTablePrefix = "no-secondary-policy", "policy.pod-"

// PolicesSecondary reports whether a pod may get a secondary network only once the agent has put its policies in force. That is
// so on a Policed host, unless the agent last found the cluster to have no MultiNetworkPolicy. A new node has yet to find out.
func (l *Ledger) PolicesSecondary() bool {
	return l.Policed() && !exists(l.path(noSecondaryPolicyFile))
}

// SetNoSecondaryPolicy records whether the cluster is known to have no MultiNetworkPolicy.
func (l *Ledger) SetNoSecondaryPolicy(known bool) error {
	if exists(l.path(noSecondaryPolicyFile)) == known {
		return nil
	}
	return l.setFlag(noSecondaryPolicyFile, known)
}

// Secondary reports whether MultiNetworkPolicy can apply to the member at an index. It must come from a
// NetworkAttachmentDefinition, and not be the cluster's default network.
func (g *Group) Secondary(index int) bool {
	member := g.Members[index]
	return strings.Contains(member.Name, "/") && (index > 0 || member.Selection != nil)
}

// PodTable says that a container's namespace may have a table of policies.
type PodTable struct {
	ContainerID string  `json:"containerID"`
	Sandbox     Sandbox `json:"sandbox"`
}

func (l *Ledger) podTablePath(containerID string) string {
	return filepath.Join(l.RunDir, podTablePrefix+string(Key{ContainerID: containerID}.Tag()))
}

// NotePodTable records a table before it is made.
func (l *Ledger) NotePodTable(table PodTable) error {
	if known, found := l.PodTable(table.ContainerID); found && known == table {
		return nil
	}
	return replaceFile(l.podTablePath(table.ContainerID), cni.JSON(table),
		atomicfile.Options{Temp: filepath.Join(l.RunDir, podTablePrefix+"draft")})
}

// PodTable returns the note for a container, if it has one.
func (l *Ledger) PodTable(containerID string) (PodTable, bool) {
	return readPodTable(l.podTablePath(containerID))
}

func readPodTable(path string) (table PodTable, found bool) {
	data, err := os.ReadFile(path)
	return table, err == nil && json.Unmarshal(data, &table) == nil
}

// PodTables returns all the notes.
func (l *Ledger) PodTables() (all []PodTable) {
	names, _ := list(l.RunDir)
	for _, name := range names {
		if !strings.HasPrefix(name, podTablePrefix) {
			continue
		} else if table, found := readPodTable(filepath.Join(l.RunDir, name)); found {
			all = append(all, table)
		}
	}
	return all
}

// ForgetPodTable removes a container's note.
func (l *Ledger) ForgetPodTable(containerID string) error { return remove(l.podTablePath(containerID)) }
