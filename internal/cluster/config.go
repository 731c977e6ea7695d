package cluster

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// MaxConfigBytes is far above any real net-conf.json.
const MaxConfigBytes = 64 << 10

// Config is net-conf.json.
type Config struct {
	// Networks has one network for each enabled family. If it is empty, the networks follow the subnets that Kubernetes
	// assigns.
	Networks []netip.Prefix
	NFTables bool
	// BackendType is in lower case, and Backend is that back end's object.
	BackendType string
	Backend     json.RawMessage

	pools kernel.PerFamily[poolKeys]
}

// Equal reports whether the two make the same overlay.
func (c Config) Equal(other Config) bool {
	own, _ := json.Marshal(c) // Backend was read as JSON.
	theirs, _ := json.Marshal(other)
	return bytes.Equal(own, theirs)
}

// Errorf returns the error for a key's bad value.
func Errorf(key, format string, args ...any) error {
	return Invalid{fmt.Errorf("%s: %w", key, fmt.Errorf(format, args...))}
}

// Decode fills in the keys that into knows, in any letter case. at is the path of the object, with its dot.
func Decode(at string, data []byte, into any) error {
	err := json.Unmarshal(data, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Errorf(cmp.Or(strings.TrimSuffix(at+wrong.Field, "."), "the configuration"),
			"got a JSON %s, want %s", wrong.Value, describe(wrong))
	} else if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:max(syntax.Offset-1, 0)], []byte("\n")) // The offset counts the byte at fault.
		return Invalid{fmt.Errorf("the configuration is not valid JSON in UTF-8: line %d: %w", line, err)}
	} else if err != nil {
		return Invalid{fmt.Errorf("read the configuration: %w", err)}
	}
	return nil
}

func describe(wrong *json.UnmarshalTypeError) string {
	switch kind := wrong.Type.Kind().String(); {
	case kind == "bool":
		return "true or false"
	case kind == "string":
		return "a string"
	case strings.HasPrefix(kind, "uint"):
		return fmt.Sprintf("a whole number from 0 to %d", ^uint64(0)>>(64-wrong.Type.Bits()))
	case strings.HasPrefix(kind, "int"):
		return "a whole number"
	}
	return "an object"
}

// keyOf returns the name that a key of IPv4 has in a family.
func keyOf(family kernel.Family, key string) string { return kernel.Pick(family, "", "IPv6") + key }

// ParseConfig reads net-conf.json, which may start with a byte-order mark.
func ParseConfig(data []byte) (Config, error) {
	if len(data) > MaxConfigBytes {
		return Config{}, Invalid{fmt.Errorf("the configuration is larger than the limit of %d KiB", MaxConfigBytes>>10)}
	}
	var keys struct {
		Network, IPv6Network                               string
		EnableIPv4, EnableIPv6                             *bool
		EnableNFTables                                     bool
		SubnetLen, IPv6SubnetLen                           int
		SubnetMin, SubnetMax, IPv6SubnetMin, IPv6SubnetMax string
		Backend                                            json.RawMessage
	}
	if err := Decode("", bom.Trim(data), &keys); err != nil {
		return Config{}, err
	}
	config := Config{NFTables: keys.EnableNFTables, BackendType: "udp", Backend: json.RawMessage("{}")}
	config.pools.V4 = poolKeys{keys.SubnetLen, keys.SubnetMin, keys.SubnetMax}
	config.pools.V6 = poolKeys{keys.IPv6SubnetLen, keys.IPv6SubnetMin, keys.IPv6SubnetMax}
	if len(keys.Backend) > 0 && string(keys.Backend) != "null" {
		var backend struct{ Type string }
		if err := Decode("Backend.", keys.Backend, &backend); err != nil {
			return Config{}, err
		}
		config.BackendType, config.Backend = strings.ToLower(backend.Type), keys.Backend
	}
	if keys.Network+keys.IPv6Network == "" && keys.EnableIPv4 == nil && keys.EnableIPv6 == nil {
		return config, nil
	}
	for _, family := range kernel.Families {
		if !*cmp.Or(kernel.Pick(family, keys.EnableIPv4, keys.EnableIPv6), new(family == kernel.IPv4)) {
			continue
		}
		network, err := parseNetwork(family, kernel.Pick(family, keys.Network, keys.IPv6Network))
		if err != nil {
			return Config{}, err
		}
		config.Networks = append(config.Networks, network)
	}
	if len(config.Networks) == 0 {
		return Config{}, Errorf("EnableIPv4", "it is false, and EnableIPv6 is not true; turn one on")
	}
	return config, nil
}

func parseNetwork(family kernel.Family, text string) (netip.Prefix, error) {
	key, example := keyOf(family, "Network"), kernel.Pick(family, "10.244.0.0/16", "fd00:10:244::/56")
	network, err := netip.ParsePrefix(text)
	switch {
	case text == "":
		return network, Errorf(key, "it is missing; give the pods' network, such as %s, or set Enable%s to false", example, family)
	case err != nil || kernel.FamilyOf(network.Addr()) != family || network.Addr().Is4In6():
		return network, Errorf(key, "%.80q is not an %s network such as %s", text, family, example)
	case !network.Masked().Addr().IsGlobalUnicast():
		return network, Errorf(key, "%s does not start at a unicast address; give the pods' network, such as %s", network, example)
	}
	return network.Masked(), nil
}

// Cover returns the smallest network that holds both. The zero Prefix holds nothing.
func Cover(a, b netip.Prefix) netip.Prefix {
	if !a.IsValid() {
		return b
	}
	for bits := min(a.Bits(), b.Bits()); ; bits-- {
		if network := netip.PrefixFrom(a.Addr(), bits).Masked(); bits <= 0 || network.Contains(b.Addr()) {
			return network
		}
	}
}
