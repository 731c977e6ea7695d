package udp

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/agent/mesh"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/cluster"
)

var _ mesh.PeerRouter = (*backend)(nil)

func wantInvalid(t *testing.T, err error, key string) {
	t.Helper()
	if _, ok := errors.AsType[cluster.Invalid](err); !ok || !strings.HasPrefix(err.Error(), key+": ") {
		t.Errorf("got %v, want an error about %s", err, key)
	}
}

func TestBadKeysAreNamed(t *testing.T) {
	for keys, key := range map[string]string{`{"Port":65536}`: "Backend.Port", `{"Port":"8285"}`: "Backend.Port", `{"MTU":-1}`: "Backend.MTU"} {
		_, err := New(cluster.Config{Backend: []byte(keys)})
		wantInvalid(t, err, key)
	}
}

func TestIPv6IsRefused(t *testing.T) {
	_, err := New(cluster.Config{Backend: []byte("{}"), Networks: []netip.Prefix{netip.MustParsePrefix("fd00::/48")}})
	wantInvalid(t, err, "EnableIPv6")
	_, err = new(backend).EnsureDevices(mesh.Host{Families: kernel.Families})
	wantInvalid(t, err, "Backend.Type")
}
