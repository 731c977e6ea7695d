package migrate

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/host/firewall"
	"github.com/cleatnet/cleat/internal/host/firewall/firewalld"
	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/link"
	"github.com/cleatnet/cleat/internal/host/shape"
	"github.com/cleatnet/cleat/internal/ledger"
)

func ifbName(key ledger.Key) string { return "bwp" + hash(key.Network+key.ContainerID, ownerDigits) }

func findIFBs(query Query) (found []Leftover, err error) {
	if !query.wants(IFB) || query.Key != nil && !link.Exists(ifbName(*query.Key)) {
		return nil, nil
	}
	ifbs, err := shape.IFBs()
	for _, ifb := range ifbs {
		if digits, ok := strings.CutPrefix(ifb.Name, "bwp"); ok && !ifb.Own &&
			len(digits) == ownerDigits && strings.Trim(digits, "0123456789abcdef") == "" {
			found = append(found, Leftover{
				Kind: IFB, Where: "links", Name: ifb.Name, Things: []string{"link " + ifb.Name}, Link: ifb.FedBy,
				Owner: digits, removal: removal{alone: func() error { return link.Delete(ifb.HostLink) }},
			})
		}
	}
	return found, err
}

func findBackups(query Query) (found []Leftover) {
	if !query.wants(Backup) {
		return nil
	}
	paths, _ := filepath.Glob("/run/cni/tuning/*_*.json")
	for _, path := range paths {
		owner := strings.TrimSuffix(filepath.Base(path), ".json")
		cut := strings.LastIndexByte(owner, '_')
		found = append(found, Leftover{
			Kind: Backup, Where: filepath.Dir(path), Name: filepath.Base(path), Things: []string{"file " + path},
			ContainerID: owner[:cut], Owner: interfaceName(owner[:cut], owner[cut+1:]),
			removal: removal{alone: func() error {
				if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
					return err
				}
				return nil
			}},
		})
	}
	return found
}

// findInFirewalld looks only for the query's addresses, since any other source in a zone may be the administrator's.
func findInFirewalld(view firewall.View, query Query) (found []Leftover, err error) {
	if !view.Firewalld || !query.wants(Forwarding) {
		return nil, nil
	}
	service := &firewalld.Backend{Owner: func(addr netip.Addr) ledger.Tag {
		if slices.Contains(query.Addresses, addr) {
			return ledger.Tag(addr.String())
		}
		return ""
	}}
	defer service.Close()
	service.Blocks = len(query.Addresses) > 0 && service.Running()
	sources, err := service.Foreign()
	for _, source := range sources {
		found = append(found, Leftover{
			Kind: Forwarding, Where: "firewalld", Name: model.Describe(source), Things: []string{model.Describe(source)},
			Addresses: []netip.Addr{netip.MustParseAddr(string(source.Label().Owner))},
			removal: removal{alone: func() error {
				var service firewalld.Backend
				defer service.Close()
				if !service.Running() {
					return nil
				}
				return service.Write(model.Change{Remove: []model.Item{source}})
			}},
		})
	}
	return found, err
}
