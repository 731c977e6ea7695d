package multinet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/cni/resultcache"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Cache is the directory in which Multus notes the networks of the pods that it has attached.
type Cache string

const (
	// DefaultCache is its usual directory, unless cniDir names another.
	DefaultCache Cache = "/var/lib/cni/multus"
	// PodInterface is what every runtime of pods calls the default interface.
	PodInterface = "eth0"
)

func (c Cache) resultPath(key ledger.Key) string {
	return filepath.Join(string(c), "results", resultcache.FileName(key.Network, key.ContainerID, key.IfName))
}

// Members returns a container's networks. ifName is the default network's interface. If a crash has left the container's file
// corrupt, the cached results are used, which name the networks too.
func (c Cache) Members(containerID, ifName string) (members []ledger.Member) {
	var entries []struct {
		Bytes         []byte
		Name          string
		IfnameRequest string
	}
	if text, _ := os.ReadFile(filepath.Join(string(c), containerID)); json.Unmarshal(text, &entries) != nil {
		entries = nil
	}
	known := map[string]bool{}
	for i, entry := range entries {
		list, err := conflist.ParseNamed(entry.Bytes, filepath.Base(entry.Name))
		if err != nil {
			continue
		}
		member := ledger.Member{Key: ledger.Key{Network: list.Name, ContainerID: containerID,
			IfName: cmp.Or(entry.IfnameRequest, fmt.Sprint("net", i))}, Name: entry.Name, List: cni.JSON(list)}
		if i == 0 {
			member.IfName = cmp.Or(entry.IfnameRequest, ifName)
		}
		if cni.ValidLinkName(member.IfName) {
			member.DeviceInfo = filepath.Join(deviceInfoDir, "cni", flat(entry.Name+"-"+containerID+"_"+member.IfName))
			known[c.resultPath(member.Key)] = true
			members = append(members, withResult(member, c.resultPath(member.Key)))
		}
	}
	paths, _ := filepath.Glob(filepath.Join(string(c), "results", "*-"+containerID+"-*"))
	for _, path := range paths {
		if member := withResult(ledger.Member{}, path); !known[path] && member.List != nil &&
			member.ContainerID == containerID && c.resultPath(member.Key) == path {
			at := len(members)
			if member.IfName == ifName {
				at = 0
			}
			members = slices.Insert(members, at, member)
		}
	}
	return members
}

// Attachments returns the attachments of every container that has a file.
func (c Cache) Attachments() (keys []ledger.Key) {
	for _, id := range c.Containers() {
		for _, member := range c.Members(id, PodInterface) {
			keys = append(keys, member.Key)
		}
	}
	return keys
}

// Containers returns the IDs of those that may have a file.
func (c Cache) Containers() (ids []string) {
	entries, _ := os.ReadDir(string(c))
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	return ids
}

// Has reports whether Multus has a file for a container, even a corrupt one.
func (c Cache) Has(containerID string) bool {
	info, err := os.Stat(filepath.Join(string(c), containerID))
	return err == nil && info.Mode().IsRegular()
}

// Unpinned returns the addresses of each container whose namespace is no longer where libcni noted it. That alone does not
// prove it dead.
func (c Cache) Unpinned() map[string][]netip.Addr {
	addresses := map[string][]netip.Addr{}
	for path, entry := range resultcache.All(filepath.Join(string(c), "results")) {
		if entry.Netns == "" || entry.ContainerID == "" || !strings.Contains(filepath.Base(path), "-"+entry.ContainerID+"-") {
			continue
		} else if _, err := os.Stat(entry.Netns); errors.Is(err, fs.ErrNotExist) {
			result, _ := entry.DecodeResult() // An invalid one has no addresses.
			for _, ip := range result.IPs {
				addresses[entry.ContainerID] = append(addresses[entry.ContainerID], ip.Address.Addr())
			}
		}
	}
	return addresses
}

// withResult completes a member from libcni's file, which has what Multus's own lacks, such as an annotation's host ports.
func withResult(member ledger.Member, path string) ledger.Member {
	entry, ok := resultcache.Read(path)
	if !ok {
		return member
	}
	member.Args = entry.Args
	_ = json.Unmarshal(cni.JSON(entry.Capabilities), &member.Capabilities) // It has just been decoded from JSON.
	if member.List == nil {
		member.Key = ledger.Key{Network: entry.Network, ContainerID: entry.ContainerID, IfName: entry.IfName}
		member.List = entry.Config
	}
	if result, err := entry.DecodeResult(); err == nil {
		member.Result = &result
	}
	return member
}

// Forget removes a container's files.
func (c Cache) Forget(containerID string, members []ledger.Member) (err error) {
	paths := []string{filepath.Join(string(c), containerID)}
	for _, member := range members {
		paths = append(paths, c.resultPath(member.Key), member.DeviceInfo)
	}
	for _, path := range paths {
		if info, _ := os.Lstat(path); info == nil || info.IsDir() {
			continue
		} else if removeErr := os.Remove(path); !errors.Is(removeErr, fs.ErrNotExist) {
			err = errors.Join(err, removeErr)
		}
	}
	return err
}
