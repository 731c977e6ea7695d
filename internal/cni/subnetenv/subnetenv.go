// Package subnetenv is the format of subnet.env, by which flanneld tells its CNI plugin the node's subnet.
package subnetenv

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/base/kernel"
)

// DefaultPath is where flanneld writes the file.
const DefaultPath = "/run/flannel/subnet.env"

const maxBytes = 64 << 10

// File is the content of subnet.env.
type File struct {
	// Networks are the cluster's pod networks. Subnets are the node's, and there is at most one for each family.
	Networks, Subnets []netip.Prefix
	MTU               int
	// Masquerade is true if the agent masquerades pods' traffic, so that the plugin need not.
	Masquerade bool
}

func key(family kernel.Family, name string) string {
	return "FLANNEL_" + kernel.Pick(family, "", "IPV6_") + name
}

// Bytes returns the file's text.
func (f File) Bytes() (text []byte) {
	for _, subnet := range f.Subnets {
		family := kernel.FamilyOf(subnet.Addr())
		var networks []string
		for _, network := range kernel.OfFamily(f.Networks, family) {
			networks = append(networks, network.String())
		}
		text = fmt.Appendf(text, "%s=%s\n", key(family, "NETWORK"), strings.Join(networks, ","))
		text = fmt.Appendf(text, "%s=%s/%d\n", key(family, "SUBNET"), subnet.Addr().Next(), subnet.Bits())
	}
	return fmt.Appendf(text, "FLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n", f.MTU, f.Masquerade)
}

// Read reads the file at path.
func Read(path string) (File, error) {
	file, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	if err != nil {
		return File{}, err
	}
	parsed, err := Parse(string(data))
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", path, err)
	}
	return parsed, nil
}

// Parse reads the file's text. It accepts what editors add, such as a byte-order mark, CRLF line ends and quotes.
func Parse(text string) (f File, err error) {
	if len(text) > maxBytes {
		return File{}, fmt.Errorf("it is larger than the limit of %d KiB", maxBytes>>10)
	}
	values := map[string]string{}
	for line := range strings.Lines(bom.Trim(text)) {
		name, value, _ := strings.Cut(line, "=")
		values[strings.ToUpper(strings.TrimSpace(name))] = strings.Trim(strings.TrimSpace(value), `"'`)
	}
	for _, family := range kernel.Families {
		networks, networksErr := prefixes(family, "NETWORK", values)
		subnets, subnetsErr := prefixes(family, "SUBNET", values)
		switch err := errors.Join(networksErr, subnetsErr); {
		case err != nil:
			return File{}, err
		case len(subnets) > 1:
			return File{}, fmt.Errorf("%s lists several subnets; keep one", key(family, "SUBNET"))
		case len(subnets) == 1 && subnets[0].IsSingleIP():
			return File{}, fmt.Errorf("%s is one address, with no room for a pod; give the node a larger subnet",
				key(family, "SUBNET"))
		case len(subnets) == 1 && len(networks) == 0:
			return File{}, fmt.Errorf("%s is missing", key(family, "NETWORK"))
		case len(subnets) == 1:
			f.Networks, f.Subnets = append(f.Networks, networks...), append(f.Subnets, subnets...)
		}
	}
	if len(f.Subnets) == 0 {
		return File{}, errors.New("it has neither FLANNEL_SUBNET nor FLANNEL_IPV6_SUBNET; it must be UTF-8 text, as the agent writes it")
	}
	if f.MTU, err = strconv.Atoi(values["FLANNEL_MTU"]); err != nil || f.MTU < 68 || f.MTU > 65535 {
		return File{}, fmt.Errorf("FLANNEL_MTU is %.40q, not a number from 68 to 65535", values["FLANNEL_MTU"])
	}
	if f.Masquerade, err = strconv.ParseBool(strings.ToLower(values["FLANNEL_IPMASQ"])); err != nil {
		return File{}, fmt.Errorf("FLANNEL_IPMASQ is %.40q, not true or false", values["FLANNEL_IPMASQ"])
	}
	return f, nil
}

func prefixes(family kernel.Family, name string, values map[string]string) (all []netip.Prefix, _ error) {
	for text := range strings.FieldsFuncSeq(values[key(family, name)], func(r rune) bool { return r == ',' || r == ' ' }) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil || kernel.FamilyOf(prefix.Addr()) != family || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("%s has %.80q, which is not an %s network", key(family, name), text, family)
		}
		all = append(all, prefix.Masked())
	}
	return all, nil
}
