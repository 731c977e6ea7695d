package wireguard

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

var _ mesh.PeerRouter = (*backend)(nil)

func TestMain(m *testing.M) { proptest.Main(m, 500) }

func TestBadKeysAreNamed(t *testing.T) {
	const v4, dual = `"Network":"10.0.0.0/16"`, `"Network":"10.0.0.0/16","EnableIPv6":true,"IPv6Network":"fd00::/48"`
	for _, test := range []struct{ networks, keys, key string }{
		{v4, `"Mode":"both"`, "Mode"},
		{v4, `"Mode":"IPv6"`, "Mode"},
		{v4, `"PSK":"hunter2"`, "PSK"},
		{v4, `"ListenPort":70000`, "ListenPort"},
		{v4, `"PersistentKeepaliveInterval":-1`, "PersistentKeepaliveInterval"},
		{dual, `"ListenPort":51821`, "ListenPortV6"},
	} {
		config, err := cluster.ParseConfig([]byte(`{` + test.networks + `,"Backend":{` + test.keys + `}}`))
		if err != nil {
			t.Fatal(err)
		}
		_, err = New(config)
		if _, ok := errors.AsType[cluster.Invalid](err); !ok || !strings.HasPrefix(err.Error(), "Backend."+test.key+": ") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v", test.keys, err)
		}
	}
}

func TestKeyFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "flannel", "wgkey")
	made, saved, err := ensureKey(path, wgtypes.Key{})
	if err != nil || !saved {
		t.Fatalf("saved = %t, %v", saved, err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode() != keyMode {
		t.Errorf("got %v, %v", info, err)
	}
	if key, saved, err := ensureKey(path, wgtypes.Key{1}); key != made || saved || err != nil {
		t.Errorf("the file was not adopted: %v", err)
	}
	if key, _, err := ensureKey(path+".lost", made); key != made || err != nil {
		t.Errorf("the key in use was not kept: %v", err)
	}
	secret := made.String()[:40]
	if err := os.WriteFile(path+".cut", []byte(secret), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, _, err := ensureKey(path+".cut", made); err == nil || strings.Contains(err.Error(), secret) {
		t.Errorf("a damaged file gave %v", err)
	}
}

// node has a subnet in each family in which it has an address, and publishes what Flannel does.
func node(key wgtypes.Key, addresses string) (n cluster.Node) {
	for text := range strings.FieldsSeq(addresses) {
		addr := netip.MustParseAddr(text)
		family := kernel.FamilyOf(addr)
		*n.Ends.Of(family) = cluster.End{Subnet: kernel.SingleIP(addr), Address: addr, Data: advert{key, kernel.Pick[uint16](family, 51820, 51821)}.String()}
	}
	return n
}

func TestEndpoints(t *testing.T) {
	const private, public = "10.0.0.2 2001:db8::2", "192.0.2.2 2001:db8::2"
	for _, test := range []struct{ mode, own, peer, want string }{
		{"", public, public, "[2001:db8::2]:51821"},
		{"IPv4", public, public, "192.0.2.2:51820"},
		{"ipv6", public, public, "[2001:db8::2]:51820"},
		{"auto", public, public, "192.0.2.2:51820"},
		{"auto", public, private, "[2001:db8::2]:51820"},
		{"auto", "10.0.0.1 fd00::1", private, "10.0.0.2:51820"},
		{"auto", public, "10.0.0.2 fd00::2", "10.0.0.2:51820"},
		{"auto", "fd00::1", "fd00::2", "[fd00::2]:51820"},
	} {
		s, err := parseSettings([]byte(`{"mode":"` + test.mode + `"}`))
		if err != nil {
			t.Fatal(err)
		}
		own := node(wgtypes.Key{}, test.own).Ends
		key, got, err := s.locate(node(wgtypes.Key{1}, test.peer), kernel.IPv6, kernel.PerFamily[netip.Addr]{V4: own.V4.Address, V6: own.V6.Address})
		if err != nil || key != (wgtypes.Key{1}) || got.String() != test.want {
			t.Errorf("%+v: got %s, %v", test, got, err)
		}
	}
}

func TestPeersWithNoUsableKeyAreRefused(t *testing.T) {
	b := backend{settings: settings{mode: separate}, public: wgtypes.Key{1}, byFamily: kernel.PerFamily[*device]{V4: new(device)}}
	for _, data := range []string{"", "null", "[", `{"PublicKey":"AA=="}`, advert{}.String(), advert{key: b.public}.String()} {
		peer := node(wgtypes.Key{}, "192.0.2.2")
		peer.Ends.V4.Data = data
		if _, err := b.Entries(peer, kernel.IPv4); err == nil {
			t.Errorf("%q was accepted", data)
		}
	}
}
