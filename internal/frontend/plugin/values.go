package plugin

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
)

// invalid is the error for a key's bad value.
func invalid(key, format string, args ...any) error {
	code := cni.InvalidConfig
	if strings.HasPrefix(key, "CNI_ARGS") {
		code = cni.InvalidEnvironment
	}
	return code.Errorf("%s: %w", key, fmt.Errorf(format, args...))
}

// setting is a value with the key that it came from.
type setting struct{ key, value string }

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Slice:
		return "a list"
	case reflect.Int:
		return "a whole number"
	case reflect.Uint64, reflect.Uint32:
		return "a whole number that is not negative"
	default:
		return "an object"
	}
}

func alphanumeric(r rune) bool {
	return r < unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r))
}

func validName(name string, limit int) bool {
	return name != "" && len(name) <= limit && alphanumeric(rune(name[0])) &&
		!strings.ContainsFunc(name, func(r rune) bool { return !alphanumeric(r) && !strings.ContainsRune("_.-", r) })
}

func nameRule(limit int) string {
	return fmt.Sprintf("must be 1 to %d letters, digits, '_', '.' or '-', and start with a letter or digit", limit)
}

func commaList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

// validateBridgeName also refuses what iptables or nft would take for a wildcard or a quote.
func validateBridgeName(key, name string) error {
	if !cni.ValidLinkName(name) || strings.ContainsAny(name, `+*"\`) || name[0] == '-' || name[0] == '!' {
		return invalid(key, `%.80q %s, none of + * " \, and no leading - or !`, name, cni.LinkNameRule)
	}
	return nil
}

func validateChainName(key, name string) error {
	if !validName(name, 28) || model.Own(name) {
		return invalid(key, "%.80q %s, but not with %s", name, nameRule(28), model.OwnPrefix)
	}
	if slices.Contains([]string{model.Accept, model.Drop, model.Return, "REJECT", "INPUT", "FORWARD", "OUTPUT"}, name) {
		return invalid(key, "%s is built into iptables; name a chain of your own", name)
	}
	return nil
}

// maxUint32 is the largest metric or table, as far as an int can hold it.
const maxUint32 = min(math.MaxUint32, math.MaxInt)

func validateRange(key string, value, least, most int) error {
	if value < least || value > most {
		return invalid(key, "%d is not between %d and %d", value, least, most)
	}
	return nil
}

func validateMTU(key string, mtu int) error {
	if mtu == 0 {
		return nil
	}
	return validateRange(key, mtu, 68, 65535)
}

// validateMTUFor refuses an MTU at which the kernel would take IPv6 off a link with these addresses.
func validateMTUFor(key string, mtu int, addresses []netip.Prefix) error {
	const leastForIPv6 = 1280
	if mtu != 0 && mtu < leastForIPv6 && slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		return invalid(key, "%d is less than the %d that IPv6 needs", mtu, leastForIPv6)
	}
	return validateMTU(key, mtu)
}

// parseAddr gives the zero Addr for an empty value.
func parseAddr(key, text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if text != "" && (err != nil || addr.Zone() != "") {
		return netip.Addr{}, invalid(key, "%.80q is not an IP address", text)
	}
	return addr.Unmap(), nil
}

func parsePrefix(key, text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if text == "" {
		return netip.Prefix{}, invalid(key, "it is missing; give a subnet such as 10.88.0.0/16 or fd00::/64")
	} else if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, invalid(key, "%.80q is not a subnet such as 10.88.0.0/16 or fd00::/64", text)
	}
	return prefix, nil
}

// parseMAC returns the last of the settings that has a value, if any.
func parseMAC(settings ...setting) (string, error) {
	for _, s := range slices.Backward(settings) {
		if s.value == "" {
			continue
		}
		mac, err := net.ParseMAC(s.value)
		if err != nil || len(mac) != 6 || mac[0]&1 != 0 || slices.Max(mac) == 0 {
			return "", invalid(s.key, "%.80q is not a unicast MAC address such as 02:42:0a:58:00:02", s.value)
		}
		return mac.String(), nil
	}
	return "", nil
}

func parseBackend(key, text string) (firewall.Preference, error) {
	preference := firewall.Preference(strings.ToLower(text))
	if text != "" && preference != firewall.UseIPTables && preference != firewall.UseNFTables {
		return "", invalid(key, "%.40q is neither iptables nor nftables; leave it out to follow the host", text)
	}
	return preference, nil
}
