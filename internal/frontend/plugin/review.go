package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/multinet"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/ledger"
)

// commonKeys may be in any plugin's configuration.
type commonKeys struct {
	Version       json.RawMessage `json:"cniVersion"`
	Name          json.RawMessage `json:"name"`
	Type          json.RawMessage `json:"type"`
	Args          json.RawMessage `json:"args"`
	RuntimeConfig json.RawMessage `json:"runtimeConfig"`
	IPAM          json.RawMessage `json:"ipam"`
	DNS           json.RawMessage `json:"dns"`
	Capabilities  struct {
		PortMappings   bool `json:"portMappings"`
		Bandwidth      bool `json:"bandwidth"`
		IPRanges       bool `json:"ipRanges"`
		IPs            bool `json:"ips"`
		MAC            bool `json:"mac"`
		DNS            bool `json:"dns"`
		Aliases        bool `json:"aliases"`
		DeviceID       bool `json:"deviceID"`
		InfinibandGUID bool `json:"infinibandGUID"`
		CgroupPath     bool `json:"cgroupPath"`
		Annotations    bool `json:"io.kubernetes.cri.pod-annotations"`
	} `json:"capabilities"`
}

// Examine reviews a plugin's object of a list. Of a type that Cleat lacks, it
// reviews only a host-local ipam.
func Examine(object json.RawMessage, network, version, cniPath string) (review cniconf.Review) {
	c := &call{
		stdin: object, key: ledger.Key{Network: network},
		version: cni.Version(cmp.Or(version, "0.1.0")), cniPath: cniPath, getenv: os.Getenv,
	}
	var header struct {
		Type                        string
		IPAM                        struct{ Type string }
		IsGateway, IsDefaultGateway bool
	}
	_ = c.decode(&header) // What is wrong with it comes up below.
	c.plugin = header.Type
	review.Opens = c.plugin == "firewall" || c.plugin == "cleat"
	review.Routes = c.plugin == "cleat" || c.plugin == "ptp" || c.plugin == "bridge" && (header.IsGateway || header.IsDefaultGateway)

	// Calico's plugin fills in the subnets, whoever made it.
	if header.IPAM.Type == "host-local" && c.plugin != "calico" {
		local := new(hostLocal)
		review.Err = cmp.Or(c.decode(local), local.prepare(c))
		review.Store, review.Sets = storeSource(c).Store, local.request.Sets
		review.Unknown = slices.DeleteFunc(unknownKeys("", object, fieldsOf(reflect.TypeFor[hostLocal]())),
			func(key cniconf.UnknownKey) bool {
				return !strings.HasPrefix(strings.ToLower(key.Path), "ipam.")
			})
		if review.Err == nil && local.hasIgnoredRangeKeys() {
			review.Unknown = append(review.Unknown, cniconf.UnknownKey{Path: "ipam.gateway, rangeStart or rangeEnd without ipam.subnet"})
		}
	}
	kind, known := typeNamed(c.plugin)
	if !known {
		return review
	}
	p := kind.new()
	if !slices.Contains(cni.Versions, c.version) {
		review.Err = errors.Join(review.Err, invalid("cniVersion", "%.40q is not one of %s", c.version, versionList()))
	}
	review.Err = cmp.Or(review.Err, c.prepare(p))
	fields := fieldsOf(reflect.TypeOf(p).Elem())
	maps.Copy(fields, fieldsOf(reflect.TypeFor[commonKeys]()))
	review.Unknown = append(unknownKeys("", object, fields), review.Unknown...)
	if with, ok := p.(usesIPAM); ok && with.source().local() != nil {
		review.Request = with.source().local().request
	} else if ok && with.source().untyped && review.Err == nil {
		review.Unknown = append(review.Unknown, cniconf.UnknownKey{Path: "ipam without ipam.type"})
	}
	review.Store = cmp.Or(kind.source(c).Store, review.Store)
	if m, ok := p.(*multus); ok && review.Err == nil {
		review.BinDirs = m.binDirs(cniPath)
		review.Behind, review.Err = m.delegateLists()
	}
	return review
}

// delegateLists returns the networks that multus gives every pod. It passes over a name that is not in confDir, since
// the cluster may define that.
func (m *multus) delegateLists() (lists []*conflist.List, _ error) {
	config := m.Config
	config.DefaultNetworks = slices.DeleteFunc(slices.Clone(m.DefaultNetworks), func(name string) bool {
		return !strings.Contains(name, "/")
	})
	networks, err := multinet.Resolver{Config: config}.Standard("")
	if errors.Is(err, multinet.ErrNoNetwork) && !strings.Contains(m.ClusterNetwork, "/") {
		return nil, nil
	} else if err != nil {
		return nil, cni.InvalidConfig.Errorf("%w", err)
	}
	for _, network := range networks {
		lists = append(lists, network.List)
	}
	return lists, nil
}

// fieldsOf returns a struct's keys with their types.
func fieldsOf(t reflect.Type) map[string]reflect.Type {
	fields := map[string]reflect.Type{}
	for _, field := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
			fields[name] = field.Type
		}
	}
	return fields
}

func unknownKeys(at string, object json.RawMessage, fields map[string]reflect.Type) (unknown []cniconf.UnknownKey) {
	var values map[string]json.RawMessage
	_ = json.Unmarshal(object, &values)
	names := slices.Sorted(maps.Keys(fields))
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, key) }); i >= 0 {
			unknown = append(unknown, unknownWithin(at+key, values[key], fields[names[i]])...)
		} else {
			unknown = append(unknown, cniconf.UnknownKey{Path: at + key, Meant: Nearest(key, names)})
		}
	}
	return unknown
}

func unknownWithin(at string, value json.RawMessage, t reflect.Type) (unknown []cniconf.UnknownKey) {
	var list []json.RawMessage
	if t.Kind() == reflect.Struct {
		return unknownKeys(at+".", value, fieldsOf(t))
	} else if t.Kind() == reflect.Slice && json.Unmarshal(value, &list) == nil {
		for i, element := range list {
			unknown = append(unknown, unknownWithin(fmt.Sprintf("%s[%d]", at, i), element, t.Elem())...)
		}
	}
	return unknown
}

// Nearest returns the name that key is most likely a misspelling of, if any.
func Nearest(key string, names []string) (nearest string) {
	best := 2 + min(len(key)/6, 1)
	for _, name := range names {
		if d := distance(strings.ToLower(key), strings.ToLower(name)); d < best {
			nearest, best = name, d
		}
	}
	return nearest
}

// distance counts the letters to add, drop, change or swap to turn a into b.
func distance(a, b string) int {
	var older, previous, row []int
	for i := range len(a) + 1 {
		older, previous, row = previous, row, make([]int, len(b)+1)
		for j := range row {
			switch {
			case i == 0 || j == 0:
				row[j] = i + j
			case a[i-1] == b[j-1]:
				row[j] = previous[j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				row[j] = 1 + min(older[j-2], previous[j], row[j-1])
			default:
				row[j] = 1 + min(previous[j-1], previous[j], row[j-1])
			}
		}
	}
	return row[len(b)]
}

// KnownKeys returns, in lower case, every key that one of Cleat's plugins reads.
func KnownKeys() map[string]bool {
	keys := map[string]bool{}
	var walk func(reflect.Type)
	walk = func(t reflect.Type) {
		if t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer {
			walk(t.Elem())
		} else if t.Kind() == reflect.Struct {
			for name, field := range fieldsOf(t) {
				keys[strings.ToLower(name)] = true
				walk(field)
			}
		}
	}
	walk(reflect.TypeFor[commonKeys]())
	walk(reflect.TypeFor[requested]())
	for _, kind := range types() {
		walk(reflect.TypeOf(kind.new()))
	}
	return keys
}
