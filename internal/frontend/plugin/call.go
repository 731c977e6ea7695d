package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/host/ipam"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Limits on input, far above real use.
const (
	maxConfigBytes = 4 << 20
	maxNameBytes   = 255
	maxIDBytes     = 1024
	maxMappings    = 16384
	maxRanges      = 1024
)

// call is one run of a plugin: its environment and its input.
type call struct {
	plugin, verb string
	getenv       func(name string) string
	// parent is set where the plugin runs for a member of a network group.
	parent  *ledger.Key
	key     ledger.Key
	netns   string
	cniPath string
	args    string
	stdin   []byte
	version cni.Version
	started time.Time

	// These are set for the verbs that depend on the configuration.
	requested
	// prev is nil for the first plugin of a chain.
	prev *cni.Result
	// required are addresses that a pod's annotations ask for.
	required []setting
}

// with returns the call with another configuration.
func (c *call) with(config []byte) *call {
	other := *c
	other.stdin = config
	return &other
}

func (c *call) target() attach.Target {
	override := c.getenv("CNI_NETNS_OVERRIDE")
	return attach.Target{
		Key: c.key, Pod: c.pod(), Netns: c.netns, Parent: c.parent, AllowHost: override == "1" || strings.EqualFold(override, "true"),
	}
}

// requested is what the runtime asks for one container.
type requested struct {
	RuntimeConfig struct {
		PortMappings []portMapping `json:"portMappings"`
		Bandwidth    rateKeys      `json:"bandwidth"`
		IPRanges     [][]rangeKeys `json:"ipRanges"`
		IPs          []string      `json:"ips"`
		MAC          string        `json:"mac"`
		DeviceID     string        `json:"deviceID"`
	} `json:"runtimeConfig"`
	Args struct {
		CNI struct {
			IPs []string `json:"ips"`
			MAC string   `json:"mac"`
		} `json:"cni"`
	} `json:"args"`
	PrevResult json.RawMessage `json:"prevResult"`
}

// verbs has each verb's first version and the variables that it needs.
var verbs = map[string]struct {
	since cni.Version
	needs []string
}{
	"ADD":           {"0.1.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"}},
	"DEL":           {"0.1.0", []string{"CNI_CONTAINERID", "CNI_IFNAME"}},
	"CHECK":         {"0.4.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"}},
	delegate.Replug: {"0.1.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"}},
	"GC":            {"1.1.0", nil},
	"STATUS":        {"1.1.0", nil},
}

// read reads and validates the environment and the keys that every verb needs.
func (c *call) read(stdin io.Reader) (err error) {
	c.started, c.cniPath, c.args, c.netns = time.Now(), c.getenv("CNI_PATH"), c.getenv("CNI_ARGS"), c.getenv("CNI_NETNS")
	verb, known := verbs[c.verb]
	if !known && c.verb != "VERSION" {
		return cni.InvalidEnvironment.Errorf("CNI_COMMAND %.40q is unknown; use ADD, DEL, CHECK, GC, STATUS or VERSION", c.verb)
	}
	if len(verb.needs) > 0 {
		c.key.ContainerID, c.key.IfName = c.getenv("CNI_CONTAINERID"), c.getenv("CNI_IFNAME")
	}
	var header struct {
		Version cni.Version `json:"cniVersion"`
		Name    string      `json:"name"`
	}
	if c.stdin, err = readText(stdin, "the configuration"); err == nil {
		err = c.decode(&header)
	}
	if c.version, c.key.Network = header.Version, header.Name; !known {
		return nil // Callers send VERSION anything, or nothing.
	}
	if envErr := c.validateEnvironment(verb.needs); envErr != nil || err != nil {
		return cmp.Or(envErr, err)
	}
	switch c.version = cmp.Or(c.version, "0.1.0"); {
	case !slices.Contains(cni.Versions, c.version):
		return cni.IncompatibleVersion.Errorf("cniVersion %.40q is not supported; use one of %s", c.version, versionList())
	case c.version.Before(verb.since):
		return cni.IncompatibleVersion.Errorf("cniVersion %s has no %s; use %s or later", c.version, c.verb, verb.since)
	case !validName(c.key.Network, maxNameBytes):
		return invalid("name", "%.80q %s", c.key.Network, nameRule(maxNameBytes))
	}
	return nil
}

func (c *call) validateEnvironment(needs []string) error {
	if missing := slices.DeleteFunc(slices.Clone(needs), func(name string) bool { return c.getenv(name) != "" }); len(missing) > 0 {
		return cni.InvalidEnvironment.Errorf("%s needs %s to be set", c.verb, strings.Join(missing, " and "))
	}
	switch {
	case len(needs) == 0:
	case !validName(c.key.ContainerID, maxIDBytes):
		return cni.InvalidEnvironment.Errorf("CNI_CONTAINERID %.80q %s", c.key.ContainerID, nameRule(maxIDBytes))
	case !cni.ValidLinkName(c.key.IfName):
		return cni.InvalidEnvironment.Errorf("CNI_IFNAME %.80q %s", c.key.IfName, cni.LinkNameRule)
	}
	return nil
}

// readText reads a file as a user may have saved it.
func readText(file io.Reader, what string) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(file, maxConfigBytes+1))
	if err != nil {
		return nil, cni.IOFailure.Errorf("read %s: %w", what, err)
	} else if len(data) > maxConfigBytes {
		return nil, cni.InvalidConfig.Errorf("%s is larger than the limit of %d MiB", what, maxConfigBytes>>20)
	}
	return bom.Trim(data), nil
}

func readTextFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := readText(file, path)
	return string(data), err
}

func (c *call) answerVersion() cni.Version {
	if slices.Contains(cni.Versions, c.version) {
		return c.version
	}
	return cni.Newest
}

// decode fills in the keys that into knows, in any letter case.
func (c *call) decode(into any) error {
	err := json.Unmarshal(c.stdin, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		// The path has the Go name of each embedded struct on the way.
		path := slices.DeleteFunc(strings.Split(wrong.Field, "."), func(name string) bool {
			return strings.HasSuffix(name, "Keys") || name == "Config"
		})
		return cni.DecodingFailure.Errorf("%s: got %s, want %s",
			cmp.Or(strings.Join(path, "."), "the configuration"), wrong.Value, describeType(wrong.Type))
	} else if err != nil {
		return cni.DecodingFailure.Errorf("the configuration is not valid JSON in UTF-8: %w", err)
	}
	return nil
}

// prepare decodes and validates all the input of ADD, CHECK or STATUS.
func (c *call) prepare(p configured) error {
	if err := cmp.Or(c.decode(&c.requested), c.decode(p)); err != nil {
		return err
	}
	if len(c.PrevResult) > 0 && string(c.PrevResult) != "null" {
		prev, err := cni.DecodeResult(c.PrevResult, c.version)
		if err != nil {
			return cni.DecodingFailure.Errorf("prevResult: %w", err)
		}
		c.prev = &prev
	}
	return p.prepare(c)
}

// hints returns what the call says besides its key. It ignores a prevResult that cannot be read, since DEL must not
// need one.
func (c *call) hints(source attach.Source) attach.Hints {
	var keys struct{ PrevResult json.RawMessage }
	_ = c.decode(&keys)
	prev, _ := cni.DecodeResult(keys.PrevResult, c.version)
	return attach.Hints{Source: source, Netns: c.netns, Pod: c.pod(), Prev: prev}
}

// forContainer is false for STATUS, which has no container and no runtimeConfig.
func (c *call) forContainer() bool { return c.key.ContainerID != "" }

func (c *call) needPrev() error {
	if c.prev == nil && c.forContainer() {
		return invalid("prevResult",
			"it is missing; %s must follow the plugin that makes the interface, in a configuration list", c.plugin)
	}
	return nil
}

// keepList returns GC's list of valid attachments. It is nil if the call has no list, while a list that is null keeps
// nothing.
func (c *call) keepList() (*attach.KeepList, error) {
	var lists struct {
		Valid json.RawMessage `json:"cni.dev/valid-attachments"`
		Older json.RawMessage `json:"cni.dev/attachments"`
		// Cleat's ocicni sends this too, since it may not know all of a pod's interfaces.
		Containers []string `json:"cleat/valid-containers"`
	}
	if err := c.decode(&lists); err != nil || lists.Valid == nil && lists.Older == nil {
		return nil, err
	}
	keep := &attach.KeepList{AsOf: c.started, Containers: lists.Containers}
	for _, list := range []json.RawMessage{lists.Valid, lists.Older} {
		var owners []ipam.Owner
		if err := json.Unmarshal(list, &owners); list != nil && err != nil {
			return nil, cni.DecodingFailure.Errorf("cni.dev/valid-attachments: %w", err)
		}
		keep.Owners = append(keep.Owners, slices.DeleteFunc(owners, func(owner ipam.Owner) bool {
			return slices.Contains(keep.Owners, owner)
		})...)
	}
	// A list that is misread would have living containers removed.
	if slices.ContainsFunc(keep.Owners, func(owner ipam.Owner) bool { return owner.ContainerID == "" || owner.IfName == "" }) {
		return nil, invalid("cni.dev/valid-attachments", "each entry needs containerID and ifname")
	}
	return keep, nil
}

func (c *call) runtimeConfig() cni.Object {
	var keys cni.Object
	_ = c.decode(&keys) // It has been decoded before.
	return keys.Child("runtimeConfig")
}
