package plugin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"math"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/ledger"
)

const allowlistPath = "/etc/cni/tuning/allowlist.conf"

type tuning struct {
	tuningKeys
	// DataDir is accepted and unused: the earlier values are in the record.
	DataDir string `json:"dataDir"`
	// Args is read only here, since another plugin of the chain may mean something else by these keys.
	Args struct {
		CNI tuningKeys `json:"cni"`
	} `json:"args"`

	wanted ledger.Tuning
}

// tuningKeys may stand at the top of the configuration, and in args.cni.
type tuningKeys struct {
	Sysctl   json.RawMessage `json:"sysctl"`
	MAC      string          `json:"mac"`
	Promisc  *bool           `json:"promisc"`
	MTU      *int            `json:"mtu"`
	Allmulti *bool           `json:"allmulti"`
	TxQLen   *int            `json:"txQLen"`
}

func (t *tuning) prepare(c *call) (err error) {
	args, settings := t.Args.CNI, &t.wanted.Wanted
	settings.MAC, err = parseMAC(setting{"mac", t.MAC}, setting{"CNI_ARGS MAC", c.arg("MAC")},
		setting{"runtimeConfig.mac", c.RuntimeConfig.MAC}, setting{"args.cni.mac", args.MAC})
	settings.MTU = *cmp.Or(args.MTU, t.MTU, new(0))
	settings.Allmulti, settings.TxQLen = cmp.Or(args.Allmulti, t.Allmulti), cmp.Or(args.TxQLen, t.TxQLen)
	if *cmp.Or(args.Promisc, t.Promisc, new(false)) {
		settings.Promisc = new(true)
	}
	var addresses []netip.Prefix
	if c.prev != nil {
		addresses = c.prev.Addresses(c.key.IfName)
	}
	t.wanted.Sysctls = map[kernel.Sysctl]string{}
	return cmp.Or(err, validateMTUFor(keyOf("mtu", args.MTU), settings.MTU, addresses),
		validateRange(keyOf("txQLen", args.TxQLen), *cmp.Or(settings.TxQLen, new(0)), 0, math.MaxInt32),
		t.prepareSysctls(c, "sysctl", t.Sysctl), t.prepareSysctls(c, "args.cni.sysctl", args.Sysctl), c.refuseUnknownArgs(), c.needPrev())
}

// keyOf names the key that a value came from. override is what args.cni has for it.
func keyOf(key string, override *int) string {
	if override != nil {
		return "args.cni." + key
	}
	return key
}

// prepareSysctls adds one object's sysctls to the wanted ones, in place of any that an earlier object set.
func (t *tuning) prepareSysctls(c *call, at string, object json.RawMessage) error {
	values, err := decodeSysctls(at, object)
	if err != nil || len(values) == 0 {
		return err
	}
	allowed, err := readAllowlist()
	if err != nil {
		return err
	}
	sysctls := map[kernel.Sysctl]string{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		name := strings.Replace(strings.ReplaceAll(key, ".", "/"), "IFNAME", cmp.Or(c.key.IfName, "IFNAME"), 1)
		sysctl := kernel.Sysctl(path.Clean("/" + name)[1:])
		if earlier, repeated := sysctls[sysctl]; repeated && earlier != values[key] {
			return invalid(at, "%.200q is set twice, under two spellings; keep one", key)
		} else if !strings.HasPrefix(string(sysctl), "net/") {
			return invalid(at, "%.200q is not under net, so it does not belong to the container", key)
		} else if !allowed(key) {
			return invalid(at, "%.200q is not allowed by %s", key, allowlistPath)
		}
		sysctls[sysctl] = values[key]
	}
	maps.Copy(t.wanted.Sysctls, sysctls)
	return nil
}

// decodeSysctls refuses a repeated key, which decoding into a map would hide.
func decodeSysctls(key string, object json.RawMessage) (map[string]string, error) {
	values := map[string]string{}
	if len(object) == 0 || string(object) == "null" {
		return values, nil
	}
	if err := json.Unmarshal(object, new(map[string]string)); err != nil {
		return values, cni.DecodingFailure.Errorf("%s: want an object whose values are strings: %w", key, err)
	}
	decoder := json.NewDecoder(bytes.NewReader(object))
	for _, _ = decoder.Token(); decoder.More(); {
		token, _ := decoder.Token()
		name, value := token.(string), ""
		if _, repeated := values[name]; repeated || decoder.Decode(&value) != nil {
			return values, invalid(key, "%.200q is set twice; keep one", name)
		}
		values[name] = value
	}
	return values, nil
}

func readAllowlist() (allowed func(key string) bool, err error) {
	text, err := readTextFile(allowlistPath)
	if errors.Is(err, fs.ErrNotExist) {
		return func(string) bool { return true }, nil
	} else if err != nil {
		return nil, cni.IOFailure.Errorf("read the sysctl allowlist: %w", err)
	}
	var patterns []*regexp.Regexp
	for i, line := range strings.Split(text, "\n") {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		pattern, err := regexp.Compile(line)
		if err != nil {
			return nil, cni.InvalidConfig.Errorf("%s, line %d: %w", allowlistPath, i+1, err)
		}
		patterns = append(patterns, pattern)
	}
	return func(key string) bool {
		return slices.ContainsFunc(patterns, func(pattern *regexp.Regexp) bool { return pattern.MatchString(key) })
	}, nil
}

func (t *tuning) add(c *call, a *attach.Attachment) (cni.Result, error) {
	result, settings := *c.prev, t.wanted.Wanted
	if len(t.wanted.Sysctls) == 0 && settings == (ledger.LinkSettings{}) {
		return result, nil
	}
	plan, err := link.PlanTuning(a.Namespace, c.key.IfName, t.wanted)
	if err != nil {
		return result, err
	}
	for i := range result.Interfaces {
		if own := &result.Interfaces[i]; own.Name == c.key.IfName && own.Sandbox != "" {
			if own.MAC = cmp.Or(settings.MAC, own.MAC); own.MTU != 0 {
				own.MTU = cmp.Or(settings.MTU, own.MTU)
			}
		}
	}
	return result, a.Make(ledger.Parts{Tuning: &plan})
}

// check only logs a changed setting: a container may change its own, and its runtime applies the pod's sysctls after these.
func (t *tuning) check(c *call, ns *kernel.Namespace, _ bool) error {
	return c.unlessIntact(ns, c.key.IfName, nil, link.CheckTuning(ns, c.key.IfName, t.wanted))
}

func (*tuning) status(*call, *attach.Engine) error { return nil }
