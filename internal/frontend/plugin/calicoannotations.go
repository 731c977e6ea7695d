package plugin

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cni"
)

// calicoAnnotations are those of a pod.
type calicoAnnotations map[string]string

// list decodes an annotation that holds a list.
func (a calicoAnnotations) list(name string) (values []string, _ error) {
	if text := a[calicoPrefix+name]; text != "" && json.Unmarshal([]byte(text), &values) != nil {
		return nil, invalid("annotation "+calicoPrefix+name, `%.80q is not a JSON list of strings, such as ["10.0.0.5"]`, text)
	}
	return values, nil
}

func (a calicoAnnotations) addresses(name string) (addresses []netip.Prefix, _ error) {
	values, err := a.list(name)
	for _, text := range values {
		addr, addrErr := parseAddr("annotation "+calicoPrefix+name, cmp.Or(text, " "))
		if addrErr == nil && len(kernel.OfFamily(addresses, kernel.FamilyOf(addr))) > 0 {
			addrErr = invalid("annotation "+calicoPrefix+name, "it has two %s addresses; keep one", kernel.FamilyOf(addr))
		}
		addresses, err = append(addresses, kernel.SingleIP(addr)), cmp.Or(err, addrErr)
	}
	return addresses, err
}

// addressWishes is what a pod's annotations ask of IPAM.
type addressWishes struct {
	// families is nil if the pod leaves them to the network.
	families []kernel.Family
	pools    kernel.PerFamily[[]string]
	required []setting
}

func (a calicoAnnotations) wishes() (w addressWishes, _ error) {
	for _, name := range []string{"floatingIPs", "allowedSourcePrefixes"} {
		if values, err := a.list(name); err != nil || len(values) > 0 {
			return w, cmp.Or(err, cni.UnsupportedField.Errorf("annotation %s%s is not supported; remove it, or %s",
				calicoPrefix, name, keepCalico))
		}
	}
	fixed, fixedErr := a.addresses("ipAddrs")
	families, familiesErr := a.list("ipFamilies")
	if err := cmp.Or(fixedErr, familiesErr); err != nil {
		return w, err
	}
	for _, address := range fixed {
		w.required = append(w.required, setting{"annotation " + calicoPrefix + "ipAddrs", address.Addr().String()})
	}
	for _, family := range kernel.Families {
		name := strings.ToLower(family.String())
		if slices.ContainsFunc(families, func(text string) bool { return strings.EqualFold(text, name) }) ||
			len(kernel.OfFamily(fixed, family)) > 0 {
			w.families = append(w.families, family)
		}
		var err error
		if *w.pools.Of(family), err = a.list(name + "pools"); err != nil {
			return w, err
		}
	}
	if len(families) > 0 && len(w.families) == 0 {
		return w, invalid("annotation "+calicoPrefix+"ipFamilies", "%.80q has neither IPv4 nor IPv6", families)
	}
	return w, nil
}
